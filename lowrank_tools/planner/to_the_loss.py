"""The time and the money that it takes to reach one loss: with lowrank, and in the ways that AdamW has."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .choice import Choice
from .estimate import Estimate, Workload

TOKENS_A_PARAMETER = 20
CRITICAL_BATCH, AT_TOKENS, GROWTH, CRITICAL_COST = 380_000, 1.7e9, 0.47, 0.2
"""A batch of this size costs a fifth more tokens than a small one, and it grows with this power of a run's tokens.

The figures are from a summary of Zhang et al., arXiv 2410.21676. Its smallest model had 85M parameters.
"""
LARGER_BATCHES = (2, 4, 8, 16, 32, 64)
DENSE_WIRE_BYTES = 2
"""Whatever the model's dtype, AdamW's gradients are reduced in 16 bits."""


class Dense(NamedTuple):
    work: Workload
    estimate: Estimate
    is_across_nodes: bool


def best_dense(work: Workload, overlap: float) -> Dense:
    """Return the simplest AdamW that fits, if need be in smaller micro-batches: hybrid, or sharded across nodes."""
    frugal = replace(work, accumulation=work.accumulation * work.micro_batch)
    layouts = [
        Dense(each, each.dense(across, overlap, DENSE_WIRE_BYTES), across)
        for across in (False, True)
        for each in (work, frugal)
    ]
    return next((layout for layout in layouts if work.hardware.holds(layout.estimate)), layouts[-1])


def accumulating(work: Workload, times: int) -> Workload:
    return replace(work, tokens=times * work.tokens, accumulation=times * work.accumulation)


@dataclass(frozen=True)
class Goal:
    """The loss that AdamW reaches with so many tokens, in batches of this size."""

    tokens: float
    batch: int
    critical_batch: float | None
    device_price: float | None
    traffic_price: float | None

    def of_lowrank(self, choice: Choice) -> dict[str, Any]:
        return self.reached_by(choice.work, choice.estimate, choice.tokens)

    def of_best_batch(self, dense: Dense, overlap: float) -> dict[str, Any]:
        """More accumulation sends AdamW's gradients less often, and a larger batch costs tokens."""
        works = [accumulating(dense.work, times) for times in (1, *LARGER_BATCHES)]
        runs = [self.reached_by(each, each.dense(dense.is_across_nodes, overlap, DENSE_WIRE_BYTES)) for each in works]
        return min(runs, key=lambda run: run["seconds"])

    def reached_by(self, work: Workload, estimate: Estimate, more_tokens: float = 1.0) -> dict[str, Any]:
        tokens = self.tokens * more_tokens * self._cost_of(work.batch) / self._cost_of(self.batch)
        steps = tokens / work.batch
        seconds, costs = steps * estimate.seconds, []
        if self.device_price is not None:
            costs.append(self.device_price * work.hardware.devices * seconds / 3600)
        if self.traffic_price is not None:
            costs.append(self.traffic_price * steps * estimate.sent_by_all / 1e9)
        run = {"batch": work.batch, "step_seconds": estimate.seconds, "tokens": tokens, "seconds": seconds}
        return run | {"cost": sum(costs) if costs else None, "fits": work.hardware.holds(estimate)}

    def _cost_of(self, batch: int) -> float:
        return 1 + CRITICAL_COST * batch / (self.critical_batch or CRITICAL_BATCH * (self.tokens / AT_TOKENS) ** GROWTH)
