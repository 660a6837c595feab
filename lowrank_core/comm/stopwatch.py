"""Adds up the time for which steps were held up by other nodes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = self._began = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self.restart()
        yield
        self._seconds += time.perf_counter() - self._began

    def restart(self) -> None:
        """Leave out what has passed of the current wait. Any thread may call this."""
        self._began = time.perf_counter()

    def take(self) -> float:
        """Return the seconds since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds
