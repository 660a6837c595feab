"""Every private torch name that the core uses."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn


def timeout_of_default_group(device: torch.device) -> timedelta:
    assert dist.group.WORLD is not None
    return dist.group.WORLD._get_backend(device).options._timeout


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In a few kernels, however many tensors there are."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
