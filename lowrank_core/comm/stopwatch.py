"""Adds up the time for which a step was held up, without itself making the host wait for the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lowrank_core.devices import stream_api


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._events: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    @contextmanager
    def on_stream(self, device: torch.device) -> Iterator[None]:
        """For a block that only makes the current stream wait."""
        streams = stream_api(device)
        stream = streams.current_stream(device)
        began = stream.record_event(streams.Event(enable_timing=True))
        yield
        self._events.append((began, stream.record_event(streams.Event(enable_timing=True))))

    def take(self) -> float:
        """The seconds since the last call. A wait that the device has not come to yet counts in a later one."""
        while self._events and self._events[0][1].query():
            began, ended = self._events.popleft()
            self._seconds += began.elapsed_time(ended) / 1000
        seconds, self._seconds = self._seconds, 0.0
        return seconds
