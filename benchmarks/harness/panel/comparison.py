"""How runs compare with AdamW's on the same seeds. Gaps are shares of AdamW's loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from benchmarks.harness.ledger import Ledger

from .contestant import Run
from .studies import SHORTER, shortened

T_95 = {3: 4.303}
"""Student's t, by the number of seeds."""


@dataclass(frozen=True)
class Comparison:
    gaps: list[float]
    """For each seed."""
    lag: float
    """The largest gap at any tenth of the run, in the mean over seeds."""
    bits: float

    @property
    def gap(self) -> float:
        return fmean(self.gaps)

    def __str__(self) -> str:
        if len(self.gaps) == 1:
            return f"{self.gap:+.2%}"
        return f"{self.gap:+.2%} ± {100 * T_95[len(self.gaps)] * stdev(self.gaps) / len(self.gaps) ** 0.5:.2f}"


def compare(results: Ledger, run: Run, adamw: Run, seeds: Sequence[int] = (0,)) -> Comparison:
    pairs = [(results[replace(run, seed=seed)], results[replace(adamw, seed=seed)]) for seed in seeds]
    curves = [[loss / base - 1 for loss, base in zip(own["curve"], dense["curve"])] for own, dense in pairs]
    return Comparison(
        gaps=[own["loss"] / dense["loss"] - 1 for own, dense in pairs],
        lag=max(map(fmean, zip(*curves))),
        bits=fmean(own["bits"] for own, _ in pairs),
    )


def mean_of(comparisons: Sequence[Comparison]) -> Comparison:
    """Over workloads, seed by seed. A single seed stands for all. The lag is the worst workload's."""
    seeds = range(max(len(each.gaps) for each in comparisons))
    gaps = [fmean(each.gaps[seed % len(each.gaps)] for each in comparisons) for seed in seeds]
    return Comparison(gaps, max(each.lag for each in comparisons), fmean(each.bits for each in comparisons))


def extra_tokens(results: Ledger, adamw: Run, gap: float) -> float:
    """The share of more tokens that would close a gap, if the loss falls with them by AdamW's own power law."""
    exponent = math.log(results[shortened(adamw)]["loss"] / results[adamw]["loss"]) / -math.log(SHORTER)
    return (1 + gap) ** (1 / exponent) - 1
