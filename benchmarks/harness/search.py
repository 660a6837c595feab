"""The search for hyperparameters that every contestant gets. A trial is a dataclass, and its knobs are fields."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

MOMENTA = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95)
LADDERS = {
    "beta1": (0.0, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95),
    "muon_momentum": MOMENTA,
    "outer_momentum": MOMENTA,
    "outer_lr": (0.4, 0.6, 0.8, 1.0),
}
"""The values that a search may give these knobs. It doubles and halves the others."""

Trial = TypeVar("Trial")


def best_trial(loss_of: Callable[[Trial], float], best: Trial, knobs: Sequence[str], trials: int) -> Trial:
    """Walk each knob in turn for as long as the loss falls. Each leaves a trial for every later one.

    `loss_of` is asked for a trial more than once, so it should remember.
    """
    tried = {best}
    for index, knob in enumerate(knobs):
        start, most = best, trials - len(knobs[index + 1 :])
        for direction in (-1, 1) if knob == "beta1" or knob.endswith("momentum") else (1, -1):
            while len(tried) < most and (candidate := _neighbour(best, knob, direction)) not in tried:
                tried.add(candidate)
                if not loss_of(best) > loss_of(candidate):  # A loss of NaN is no gain either.
                    break
                best = candidate
            if best != start:
                break
    return best


def _neighbour(trial: Any, knob: str, direction: int) -> Any:
    value = getattr(trial, knob)
    if ladder := LADDERS.get(knob):
        value = ladder[min(max(ladder.index(value) + direction, 0), len(ladder) - 1)]
    else:
        value = float(f"{value * 2.0**direction:.3g}")
    return replace(trial, **{knob: value})
