"""Measures how much of the link a step takes, from the step's own messages."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

ALLOWED_WAITING = 0.08
"""The share of a step's work for which it may wait for its bytes. The last of them can hide behind nothing."""
BACKGROUND_SHARE = 0.8
"""Syncs can hide behind this much of a step. On a link that is always busy, their queue would grow."""
LEAST_TRANSFER = 0.1
"""The share of the link's busy time that counts in any case, because the latency is not known more closely."""


class Reading(NamedTuple):
    """The figures of one step, or their sum over several. The times are in seconds."""

    work: float = 0.0
    """The step's time, without its waiting."""
    sent: float = 0.0
    """The node's bytes."""
    transfer: float = 0.0
    """How long the link was busy, without its latency."""
    waiting: float = 0.0
    """How much of that the step had to wait for."""
    cover: float = 0.0
    """The work that was left when the first message could leave."""

    @property
    def rate(self) -> float:
        """Return bytes a second."""
        return self.sent / self.transfer if self.transfer else math.inf

    @property
    def headroom(self) -> float:
        """Return about how many times these bytes the link could carry, with no more than the allowed waiting."""
        if not self.transfer:
            return math.inf
        allowed = ALLOWED_WAITING * self.work
        without_a_queue = (self.cover + allowed) / self.transfer
        if without_a_queue < 1 or not self.waiting:
            return without_a_queue
        return min(without_a_queue, allowed / self.waiting)

    def as_header(self) -> list[float]:
        """Nodes get the largest of each entry, so those of which the smallest counts are negated.

        A node that is ready early also waits for the others' work. Only the last one waits for the link alone.
        """
        return [self.work, self.sent, -self.transfer, -self.waiting, -self.cover]

    @classmethod
    def from_header(cls, numbers: Sequence[float]) -> "Reading":
        return cls(*map(abs, numbers))


def total(readings: Iterable[Reading]) -> Reading:
    return Reading(*map(sum, zip(*readings)))


class Gauge:
    def __init__(self) -> None:
        self.latency = 0.0
        """The seconds that a message with no bytes takes."""
        self.own = Reading()
        """This rank's last step. It travels with the next messages."""
        self.agreed: Reading | None = None
        """The last reading that has come back. This rank's counterparts have the same."""
        self._lock, self._under_way, self._since = threading.Lock(), 0, 0.0
        self._begin_step()

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """For the threads that send messages."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def end_step(self, seconds: float, waited: float, sent: float, is_in_background: bool) -> None:
        """`is_in_background` says whether the messages travel on while the next steps are computed."""
        self._count(0)
        with self._lock:
            work, span = seconds - waited, max(0.0, self._last_end - self._first_start)
            without_latency = min(self._busy, self._message_seconds - self._messages * self.latency)
            transfer = max(without_latency, LEAST_TRANSFER * self._busy)
            self._begin_step()
        if is_in_background:
            self.own = Reading(work, sent, transfer, min(waited, transfer), BACKGROUND_SHARE * work)
        else:
            waiting = min(max(0.0, waited - self.latency), transfer)
            self.own = Reading(work, sent, transfer, waiting, max(0.0, span - waited))

    def _begin_step(self) -> None:
        self._busy = self._message_seconds = 0.0
        self._messages, self._first_start, self._last_end = 0, math.inf, 0.0

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._busy += (now - self._since) * (self._under_way > 0)
            self._message_seconds += (now - self._since) * self._under_way
            self._since, self._under_way = now, self._under_way + change
            if change > 0:
                self._messages, self._first_start = self._messages + 1, min(self._first_start, now)
            elif change < 0:
                self._last_end = now
