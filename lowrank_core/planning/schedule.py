"""Which bases are refreshed at each step. Plain Python on numbers that all ranks share, so all decide alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from lowrank_core.method.projection import LEFT, RIGHT

from .matrix_plans import MatrixPlan

FIRST_SIDES = (LEFT, RIGHT)
"""The first steps replace the random bases of every matrix. The left sketch tells which rows have a gradient."""
ADAPT_EVERY = 16
PEAK = 1.8
"""An adaptive refresh waits for a later step rather than take this one above PEAK times the average."""
MOST_REFRESHES_OWED = 3
LEAST_MISSED = LEAST_ALLOWANCE = 0.1
ROUNDING = 1e-9


@dataclass
class Clock:
    """One batch's place in the schedule."""

    credit: float
    """Refreshes that are owed."""
    side: int
    """The basis whose turn is next."""
    rate: float
    """Refreshes a step, of either side."""
    refreshed_at: list[int] = field(default_factory=lambda: [0, 0])
    refreshes: list[int] = field(default_factory=lambda: [0, 0])


class Schedule:
    def __init__(self, batches: Sequence[tuple[MatrixPlan, int]], fixed_bytes: int, missed: Sequence[int] = ()) -> None:
        """`batches` are (plan, number of matrices). Their clocks start apart, to spread the sketches over the steps.

        `missed` has, for each, the steps of the run that it was not trained in. A clock counts only the others.
        """
        self._missed = missed or [0] * len(batches)
        self._plans = [plan for plan, _ in batches]
        self._counts = [count for _, count in batches]
        self._quiet_bytes = fixed_bytes + sum(plan.core_bytes * count for plan, count in batches)
        self._average_bytes = fixed_bytes + sum(plan.average_bytes * count for plan, count in batches)
        self.clocks = [
            Clock(index / len(batches), index % 2, 2 / plan.refresh_every) for index, plan in enumerate(self._plans)
        ]

    def sides(self, step: int) -> list[int | None]:
        """For each batch, the side to refresh at this step (counted from 1), if any. Changes nothing."""
        sides: list[int | None] = [None] * len(self.clocks)
        total = self._quiet_bytes
        for index in sorted(range(len(sides)), key=self._urgency):
            clock, plan = self.clocks[index], self._plans[index]
            if (own_step := step - self._missed[index]) <= len(FIRST_SIDES):
                sides[index] = FIRST_SIDES[own_step - 1]
                continue
            extra = (plan.sketch_bytes[clock.side] - plan.core_bytes) * self._counts[index]
            fits = total + extra <= PEAK * self._average_bytes
            is_due = clock.credit + clock.rate >= 1 - ROUNDING
            may_wait = plan.adaptive and clock.credit < MOST_REFRESHES_OWED
            if is_due and (fits or not may_wait):
                sides[index] = clock.side
                total += extra
        return sides

    def advance(self, step: int, sides: Sequence[int | None]) -> None:
        for clock, side, missed in zip(self.clocks, sides, self._missed):
            if step - missed > len(FIRST_SIDES):
                clock.credit += clock.rate - (side is not None)
                clock.side = clock.side if side is None else 1 - side
            if side is not None:
                clock.refreshed_at[side] = step - missed
                clock.refreshes[side] += 1

    def adapts_at(self, step: int) -> bool:
        return bool(self.clocks) and step % ADAPT_EVERY == 0

    def adapt(self, captured: Sequence[float], other_bytes: int = 0) -> None:
        """Give more refreshes to the batches whose bases miss more. They also pay for `other_bytes` a step."""
        costs, missed = {}, {}
        for index, plan in enumerate(self._plans):
            if plan.adaptive:
                costs[index] = max(1.0, (sum(plan.sketch_bytes) / 2 - plan.core_bytes) * self._counts[index])
                missed[index] = max(1 - captured[index], LEAST_MISSED)
        allowance = sum(cost * 2 / self._plans[index].refresh_every for index, cost in costs.items())
        allowance = max(allowance - other_bytes, LEAST_ALLOWANCE * allowance)
        demand = sum(cost * missed[index] for index, cost in costs.items())
        for index in costs:
            self.clocks[index].rate = min(1.0, missed[index] * allowance / demand)

    def resume(self, saved: Sequence[Sequence[Clock]]) -> None:
        """From the clocks of each batch's matrices. They differ if the matrices were in other batches when saved."""
        for index, (plan, clocks) in enumerate(zip(self._plans, saved)):
            if not clocks:
                continue
            rates = [clock.rate for clock in clocks]
            rate = rates[0] if len(set(rates)) == 1 else fmean(rates)
            self.clocks[index] = replace(clocks[0], rate=rate if plan.adaptive else 2 / plan.refresh_every)

    def _urgency(self, index: int) -> tuple[bool, float]:
        """Fixed rates come first, and then those who are owed most."""
        return self._plans[index].adaptive, -self.clocks[index].credit


class CoresOnly(Schedule):
    """For a compressor that refreshes its bases by itself."""

    def sides(self, step: int) -> list[int | None]:
        return [None] * len(self.clocks)

    def adapts_at(self, step: int) -> bool:
        return False
