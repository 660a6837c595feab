"""Measures a site's steps and its link, and derives every wait from them."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from statistics import median

from lowrank_core.planning.store_traffic import REQUESTS_IN_A_ROW

from .records import Member, Report
from .store import Store

LEAST_PATIENCE = 5.0
"""The seconds that any site gets to lose, as to a collection of garbage or a hiccup of the store."""
SHORTEST_POLL, LONGEST_POLL = 0.005, 2.0
FEWEST_STEPS = 4
"""A site's pace counts as known after this many."""
CLEARLY_SLOWER = 1.03


class Pace:
    def __init__(self, store: Store, clock: Callable[[], float], timeout: float | None) -> None:
        self._store, self.clock, self._timeout = store, clock, timeout
        self._steps: deque[float] = deque(maxlen=16)
        self.uploads: deque[float] = deque(maxlen=9)
        self.downloads: deque[float] = deque(maxlen=9)
        """The seconds that the last syncs' chunks took."""
        self.waiting_for = ""
        """What the training thread waits for. It is empty while the site computes, or is idle."""
        self.since = clock()
        """When the training thread last began to wait, got on, or went back to its work."""

    def note(self, waiting_for: str) -> None:
        self.waiting_for, self.since = waiting_for, self.clock()

    def step_ended(self) -> None:
        self._steps.append(self.clock() - self.since)

    def report(self, tokens_a_step: float = 0.0, batches: tuple[int, ...] = ()) -> Report:
        latency = self._store.latency
        transfer = sum(max(0.0, median(list(each) or [0.0]) - latency) for each in (self.uploads, self.downloads))
        step, slow_step = (self._step(0.5), self._step(0.75)) if len(self._steps) >= FEWEST_STEPS else (0.0, 0.0)
        return Report(round(step, 5), round(slow_step, 5), round(transfer, 5), tokens_a_step, batches)

    def poll_seconds(self) -> float:
        """Requests are billed, so a site asks a few times a step, and ever more rarely while nothing happens."""
        seconds = max(0.0 if self.waiting_for else self._step(0.25) / 4, (self.clock() - self.since) / 10)
        return min(max(seconds, SHORTEST_POLL), LONGEST_POLL)

    async def pause(self) -> None:
        await asyncio.sleep(self.poll_seconds())

    def patience(self, member: Member, syncs: float = 1.0, steps: float = 0.0) -> float:
        """Return how long to be held up by a member that has so many steps to take, and syncs' bytes to send."""
        its_work = 2 * (syncs * member.report.transfer + steps * member.report.step)
        return self._timeout or max(LEAST_PATIENCE, self._step(0.5), its_work)

    def delay(self, members: Iterable[Member]) -> int:
        """Return the steps that a sync needs to arrive, on the slowest member's link."""
        transfer = max((member.report.transfer for member in members if member.is_present), default=0.0)
        return math.ceil(0.5 + (REQUESTS_IN_A_ROW * self._store.latency + transfer) / max(self._step(0.25), 1e-6))

    def slowness(self, others: Iterable[Member]) -> tuple[float, float]:
        """Return how many steps the fastest site takes for each of this one's, and its step. Noise counts as 1."""
        quick = self._step(0.25) / CLEARLY_SLOWER
        faster = [each.report.step for each in others if each.is_present and 0 < each.report.slow_step < quick]
        return (self._step(0.5) / min(faster), min(faster)) if faster else (1.0, self._step(0.5))

    def _step(self, quantile: float) -> float:
        steps = sorted(self._steps) or [0.0]
        return steps[int(quantile * (len(steps) - 1))]
