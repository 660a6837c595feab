"""Every private torch name that the core uses."""

from datetime import timedelta

import torch.distributed as dist
from torch import nn

from lowrank_core.comm.collectives import collective_device


def timeout_of_default_group() -> timedelta:
    assert dist.group.WORLD is not None
    return dist.group.WORLD._get_backend(collective_device()).options._timeout


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set
