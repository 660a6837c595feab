"""Every private torch name that the core uses."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def timeout_of_default_group() -> timedelta:
    assert dist.group.WORLD is not None
    return dist.group.WORLD._get_backend(dist.group.WORLD._device_types[0]).options._timeout


def new_gloo_backend(store: dist.Store, rank: int, ranks: int, interface: Any, timeout: timedelta) -> Any:
    """Connect a Gloo group of which torch knows nothing.

    `new_group` cannot be told an address, and splits the default group's NCCL communicator on the ranks that it leaves
    out. The group is only for sends and receives, which need none of its threads.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [interface], timeout, 1
    return gloo(store, rank, ranks, options)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def without_pre_hook(module_state: dict[str, Any], hook: RemovableHandle) -> dict[str, Any]:
    hooks = module_state["_forward_pre_hooks"].copy()
    del hooks[hook.id]
    return module_state | {"_forward_pre_hooks": hooks}


def is_in_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In a few kernels, however many tensors there are."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
