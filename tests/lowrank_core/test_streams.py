"""The order of work on an accelerator's streams, on stand-ins that run it as late as they are allowed to."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowrank_core import devices
from lowrank_core.comm import background
from lowrank_core.engine import offload
from lowrank_core.layout import taken

CPU = torch.device("cpu")


class Stream:
    def __init__(self, device=None):
        self.queue, self.done = [], 0

    def record_event(self):
        return Event(self, len(self.queue))

    def wait_event(self, event):
        self.queue.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def run_until(self, position):
        while self.done < position:
            self.done += 1
            self.queue[self.done - 1]()


class Event:
    def __init__(self, stream, position):
        self.synchronize = lambda: stream.run_until(position)


class LazyStreams(TorchDispatchMode):
    """Stands for `torch.cuda`. An in-place operator is only queued, and runs when something waits for it."""

    def __init__(self):
        super().__init__()
        self.current, self.all = Stream(), []

    def Stream(self, device):
        self.all.append(Stream())
        return self.all[-1]

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.overloadpacket.__name__.endswith("_"):
            return operator(*args, **kwargs or {})
        self.current.queue.append(lambda: operator(*args, **kwargs or {}))
        return args[0]


@pytest.mark.parametrize("seed", range(8))
def test_offloaded_tensors_get_every_change_however_the_streams_race(seed):
    streams, chance = LazyStreams(), random.Random(seed)
    with mock.patch.object(offload, "stream_api", lambda device: streams):
        mover = offload.Offload(CPU, enabled=True)
    mover.is_elsewhere = lambda tensor: True
    tensors = [torch.zeros(chance.randrange(1, 9)) for _ in range(chance.randrange(1, 8))]
    for _ in range(3):
        for index, tensor in enumerate(tensors):
            with streams, mover.on_device(tensor) as copy:
                copy.add_(index + 1)
            eager = chance.choice(streams.all)
            if chance.random() < 0.5:
                eager.run_until(len(eager.queue))
        mover.end_pass()
    mover.wait()
    assert all((tensor == 3 * (index + 1)).all() for index, tensor in enumerate(tensors))


def test_a_background_job_sees_every_stream_that_made_its_inputs_and_is_waited_for():
    streams, value = LazyStreams(), torch.zeros(1)
    with mock.patch.object(background, "stream_api", lambda device: streams):
        jobs = background.Background(CPU, threads=0)
    with streams:
        with streams.stream(Stream()):
            value.add_(1)
            jobs.follow_current_stream()
        jobs.submit(lambda: value.mul_(10))
        jobs.wait()
        value.add_(2)
    streams.current.record_event().synchronize()
    assert value == 12


def test_a_gradient_that_is_handed_over_is_kept_from_the_allocator():
    source = taken.TakenGradients()
    with (
        mock.patch.multiple(devices, has_streams=lambda device: True, stream_api=lambda device: torch.cpu),
        mock.patch.object(torch.Tensor, "record_stream", autospec=False) as recorded,
    ):
        for _ in range(2):
            source.add("weight", torch.ones(3, dtype=torch.bfloat16))
    assert recorded.call_count == 3 and source.share("weight").tolist() == [2, 2, 2]
