"""What would make a step slow on a GPU, counted on CPU."""

from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import fsdp_lowrank
from lowrank_core import devices

READS = {"item", "tolist", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}
WIDTH = 256


class Watcher(TorchFunctionMode):
    """Counts reads by the host, and finds the largest new tensor."""

    reads = largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.reads += function.__name__ in READS
        if isinstance(result, torch.Tensor) and function.__name__ != "__get__":  # Reading `.grad` makes nothing.
            given = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
            if result.untyped_storage().data_ptr() not in given:
                self.largest = max(self.largest, result.numel())
        return result


def watch_steps(layers, rule):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, 8 * WIDTH) for _ in range(layers))).bfloat16()
    with mock.patch.object(devices, "CPU", devices.Tactics(WIDTH**2, cheap_matmuls=False)):
        optimizer, watcher = fsdp_lowrank.wrap(model, rule=rule, rank=4, max_grad_norm=0.1), Watcher()
    for _ in range(6):
        sum(layer(torch.randn(8, WIDTH).bfloat16()).sum() for layer in model).backward()
        with watcher:
            optimizer.step()
    return watcher.reads / 6, watcher.largest


def test_a_step_waits_for_the_device_once_and_copies_no_whole_matrix(ranks):
    for layers in (2, 12):
        reads, largest = ranks(2).run(watch_steps, layers, "adam")[0]
        assert reads == 1 and WIDTH**2 <= largest < 8 * WIDTH**2


def test_a_step_of_the_eigen_rule_waits_for_the_device_once(ranks):
    assert ranks(2).run(watch_steps, 2, "eigen")[0][0] == 1
