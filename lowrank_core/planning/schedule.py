"""Which bases are refreshed at each step. Plain Python on numbers that all ranks share, so all decide alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .budget import MatrixPlan

FIRST_STEPS = 2
"""These replace the random bases: every matrix refreshes one side in each."""
PEAK = 1.8
"""An adaptive refresh waits for a later step rather than take this one above PEAK times the average."""


@dataclass
class Clock:
    """One batch's place in the schedule."""

    credit: float
    side: int
    rate: float
    """Refreshes a step, of either side."""
    refreshed_at: list[int] = field(default_factory=lambda: [0, 0])
    refreshes: list[int] = field(default_factory=lambda: [0, 0])


class Schedule:
    def __init__(self, batches: Sequence[tuple[MatrixPlan, int]], fixed_bytes: int) -> None:
        """`batches` are (plan, number of matrices). Their clocks start apart, to spread the sketches over the steps."""
        self._batches = batches
        self._quiet_bytes = fixed_bytes + sum(plan.core_bytes * count for plan, count in batches)
        self._average_bytes = fixed_bytes + sum(plan.average_bytes * count for plan, count in batches)
        self.clocks = [
            Clock(index / len(batches), index % 2, 2 / plan.refresh_every) for index, (plan, _) in enumerate(batches)
        ]

    def sides(self, step: int) -> list[int | None]:
        """For each batch, the side to refresh at this step (counted from 1), if any. Changes nothing."""
        if step <= FIRST_STEPS:
            return [clock.side for clock in self.clocks]
        sides: list[int | None] = [None] * len(self.clocks)
        total = self._quiet_bytes
        for index in sorted(range(len(sides)), key=lambda i: (self._batches[i][0].adaptive, -self.clocks[i].credit)):
            clock, (plan, count) = self.clocks[index], self._batches[index]
            extra = (plan.sketch_bytes[clock.side] - plan.core_bytes) * count
            fits = total + extra <= PEAK * self._average_bytes
            if clock.credit + clock.rate >= 1 - 1e-9 and (fits or not plan.adaptive or clock.credit >= 3):
                sides[index] = clock.side
                total += extra
        return sides

    def advance(self, step: int, sides: Sequence[int | None]) -> None:
        for clock, side in zip(self.clocks, sides):
            if step > FIRST_STEPS:
                clock.credit += clock.rate - (side is not None)
            if side is not None:
                clock.side, clock.refreshed_at[side] = 1 - side, step
                clock.refreshes[side] += 1

    def adapt(self, captured: Sequence[float]) -> None:
        """Give more refreshes to the batches whose bases miss more, for the same bytes in all."""
        chosen = [index for index, (plan, _) in enumerate(self._batches) if plan.adaptive]
        costs, missed = {}, {}
        for index in chosen:
            plan, count = self._batches[index]
            costs[index] = max(1.0, (sum(plan.sketch_bytes) / 2 - plan.core_bytes) * count)
            missed[index] = max(1 - captured[index], 0.1)
        allowance = sum(costs[index] * 2 / self._batches[index][0].refresh_every for index in chosen)
        demand = sum(costs[index] * missed[index] for index in chosen)
        for index in chosen:
            self.clocks[index].rate = min(1.0, missed[index] * allowance / demand)
