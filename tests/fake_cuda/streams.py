"""Streams and events as vector clocks, and the faults that they show in the use of memory.

Every operator really runs at once, on the CPU. The clocks say what a GPU would have promised about their order. Each
thread has a clock of its own, so it gets no credit for what another thread happened to wait for.
"""

import sys
import threading
from collections import Counter

WRONG_DEVICE, REUSE, RACE = "wrong device", "freed while in use", "race"
faults = Counter()
lock = threading.RLock()


class _Thread(threading.local):
    def __init__(self):
        self.device = 0
        """Every thread begins on the first device."""
        self.stream = DEFAULT_STREAM
        self.clock = {}
        """All that this thread knows to be over."""
        self.waits = []
        """Where it has waited for the device."""


def callers():
    """Name the innermost places in lowrank that are on the stack."""
    frame, places = sys._getframe(), []
    while frame and len(places) < 3:
        path = frame.f_code.co_filename
        if "lowrank_core/" in path or "fsdp_lowrank/" in path:
            places.append(f"{'/'.join(path.split('/')[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(places) or "the script"


def report(kind, what):
    faults[f"{kind}: {what}, at {callers()}"] += 1


def _merge(clock, other):
    with lock:
        for stream, time in other.items():
            clock[stream] = max(time, clock.get(stream, 0))


def wait_on_host(clock):
    thread.waits.append(callers())
    _merge(thread.clock, clock)


class Event:
    def __init__(self, blocking=False):
        self.clock = {}

    def synchronize(self):
        wait_on_host(self.clock)


class Stream:
    all = []  # noqa: RUF012

    def __init__(self, device=None):
        self.clock, self.name = {}, f"the stream of {callers().split(' <')[0]}"
        self.freed = []
        """Memory that this stream may hand out again, with the uses of it that other streams have queued."""
        Stream.all.append(self)

    def record_event(self, event=None):
        event = event or Event()
        _merge(self.clock, thread.clock)
        with lock:
            event.clock = dict(self.clock)
        return event

    def wait_event(self, event):
        _merge(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        wait_on_host(self.clock)

    def launch(self):
        _merge(self.clock, thread.clock)
        self.clock[self] = self.clock.get(self, 0) + 1


DEFAULT_STREAM = Stream()
thread = _Thread()


class Memory:
    """One allocation, on the device or pinned."""

    def __init__(self, on_device):
        self.on_device, self.stream, self.made_at = on_device, thread.stream, callers()
        self.recorded = set()
        self._uses = {}
        """The latest time of each kind of use: by stream, first byte, last byte, and whether it wrote."""
        if on_device:
            self._check_reuse()

    def use(self, start, stop, writes, stream):
        """`stream` is None for the host itself."""
        clock = thread.clock if stream is None else stream.clock
        for (other, other_start, other_stop, other_wrote), time in self._uses.items():
            overlaps = start < other_stop and other_start < stop
            if overlaps and (writes or other_wrote) and clock.get(other, 0) < time:
                report(RACE, f"{stream.name if stream else 'the host'} does not wait for {other.name}")
        if stream is not None:
            self._uses[stream, start, stop, writes] = clock[stream]

    def free(self):
        """torch's allocator gives memory back to its own stream at once, unless `record_stream` has named others."""
        others = [(s, time) for (s, *_), time in self._uses.items() if s is not self.stream and s not in self.recorded]
        if self.on_device and others:
            self.stream.freed.append((self.made_at, others))

    def _check_reuse(self):
        while self.stream.freed:
            made_at, uses = self.stream.freed.pop()
            for other, time in uses:
                if self.stream.clock.get(other, 0) < time:
                    faults[f"{REUSE}: {other.name} may still use what was made at {made_at}"] += 1
