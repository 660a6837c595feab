"""The panel, and which runs each table of the quality benchmark is made of."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.harness.ledger import Ledger

from .contestant import Run
from .workload import Workload

TIGHT_BITS = 0.32
SEEDS = (0, 1, 2)
ADAMW_TRIALS, MUON_TRIALS, RIVAL_TRIALS = 6, 3, 5
MOMENTA = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95)
OUTER_RATES = (0.4, 0.6, 0.8, 1.0)
SHORTER = 0.7
"""AdamW also trains for this share of the steps, which tells what a difference in loss is worth in tokens."""
RANK_FRACTION = 1 / 8
"""Of the width: what a 7B model gets by default."""


def _start(workload: Workload, lr: float, embedding_lr: float) -> Run:
    return Run(workload, "dense", lr, embedding_lr)


TUNING = {
    "Llama": _start(Workload("llama", 96, "prose", 1024, 400, 2048), 6e-3, 2.4e-2),
    "Wide GPT-2": _start(Workload("gpt2", 256, "code", 1024, 200, 1024, "torch's"), 4e-4, 2.4e-2),
    "Large vocabulary": _start(Workload("llama", 64, "prose", 32000, 200, 512), 3e-3, 9.6e-2),
    "Large batch": _start(Workload("llama", 64, "code", 1024, 200, 8192), 8e-3, 3.2e-2),
    "Long run": _start(Workload("llama", 64, "prose", 1024, 2300, 2048), 4e-3, 1.6e-2),
}
HELD_OUT = {
    "Experts": _start(Workload("mixtral", 64, "code", 1024, 300, 2048), 4e-3, 2.4e-2),
    "GPT-2, large vocabulary": _start(Workload("gpt2", 96, "prose", 32000, 200, 512, "torch's"), 2e-3, 1.2e-2),
}
PANEL = TUNING | HELD_OUT
"""Each workload, with the rates at which AdamW's search begins."""
WIDTHS = {
    width: _start(Workload("llama", width, "prose", 1024, 300, 1024), lr, 2.4e-2)
    for width, lr in ((64, 8e-3), (128, 3e-3), (256, 1.5e-3))
}
RIVALS_ON = "Llama"


def _neighbour(run: Run, knob: str, direction: int) -> Run:
    value = getattr(run, knob)
    if ladder := {"momentum": MOMENTA, "outer_lr": OUTER_RATES}.get(knob):
        value = ladder[min(max(ladder.index(value) + direction, 0), len(ladder) - 1)]
    else:
        value = float(f"{value * 2.0**direction:.3g}")
    return replace(run, **{knob: value})


def search(results: Ledger, best: Run, knobs: Sequence[str], trials: int) -> Run:
    """Walk each knob in turn for as long as the loss falls. Each leaves a trial for every later one."""
    tried = {best}
    for index, knob in enumerate(knobs):
        start, most = best, trials - len(knobs[index + 1 :])
        for direction in (-1, 1) if knob == "momentum" else (1, -1):
            while len(tried) < most and (candidate := _neighbour(best, knob, direction)) not in tried:
                tried.add(candidate)
                if results[candidate]["loss"] >= results[best]["loss"]:
                    break
                best = candidate
            if best != start:
                break
    return best


def tuned_adamw(results: Ledger, start: Run) -> Run:
    return search(results, start, ("lr", "embedding_lr"), ADAMW_TRIALS)


def shortened(run: Run) -> Run:
    return replace(run, workload=replace(run.workload, steps=round(SHORTER * run.workload.steps)))


def over_seeds(run: Run) -> list[Run]:
    return [replace(run, seed=seed) for seed in SEEDS]
