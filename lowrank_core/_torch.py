"""Every private torch name that the core uses."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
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


def around_new_groups(options_for: Callable[[Sequence[int], Any], Any], around: Callable[..., Any]) -> None:
    """`options_for` is told each new NCCL group's ranks and options. It returns other options, or None to keep them.

    Such a group is not bound to a device, since torch would split later groups off it, and give them its options.
    """

    @around(dist.distributed_c10d, "_new_process_group_helper")
    def new_group(stock: Any, size: int, rank: int, ranks: list[int], backend: Any, *args: Any, **kwargs: Any) -> Any:
        has_nccl = "nccl" in dist.BackendConfig(backend).get_device_backend_map().values()
        if has_nccl and (options := options_for(ranks or range(size), kwargs.get("backend_options"))) is not None:
            kwargs |= {"backend_options": options, "device_id": None}
        return stock(size, rank, ranks, backend, *args, **kwargs)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def without_hook(module_state: dict[str, Any], hook: RemovableHandle) -> dict[str, Any]:
    """Return a module's state for a copy or a pickle, less one of its hooks."""
    kinds = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_state_dict_hooks")
    kept = {kind: module_state[kind].copy() for kind in kinds}
    for hooks in kept.values():
        hooks.pop(hook.id, None)
    return module_state | kept


def is_in_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def after_this_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward pass that is under way ends without an error, or now if there is none."""
    if torch._C._current_graph_task_id() == -1:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's numbers of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def state_dict_with_hooks(optimizer: Optimizer, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    for hook in optimizer._optimizer_state_dict_pre_hooks.values():
        hook(optimizer)
    state_dict = build()
    for post_hook in optimizer._optimizer_state_dict_post_hooks.values():
        state_dict = post_hook(optimizer, state_dict) or state_dict
    return state_dict


def load_with_hooks(optimizer: Optimizer, load: Callable[[dict[str, Any]], None], state_dict: dict[str, Any]) -> None:
    state_dict = dict(state_dict)
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    load(state_dict)
    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)


def hooks_of(optimizer: Optimizer) -> dict[str, Any]:
    """Return the attributes that hold an optimizer's hooks."""
    return {name: value for name, value in vars(optimizer).items() if name.endswith("_hooks")}


def scale_each(tensors: Sequence[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy in a few kernels, however many tensors there are."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
