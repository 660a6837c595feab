"""Every private torch name that this package uses. tests/test_private_names.py watches them."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad

from lowrank_core._torch import hooks_of, local_part
from lowrank_core.patches import LIBRARY_PATCHES, Patches
from lowrank_core.spans import Span


def ddp_before_forward(before: Callable[..., Any], patches: Patches) -> None:
    """Wrap what DDP does before its module's forward. A hook would miss a direct call of `forward`."""
    patches.around(DistributedDataParallel, "_pre_forward")(before)


def ddp_is_joining(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable


def ddp_leave_join(ddp: DistributedDataParallel) -> None:
    ddp._join_config = ddp._join_config.construct_disabled_join_config()


class _IdleReducer:
    """It takes the place of DDP's, and answers every call with False."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *args, **kwargs: False


def ddp_has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def ddp_stop_reducing(ddp: DistributedDataParallel, patches: Patches) -> None:
    """Take DDP's reducer away. It cannot be restarted, so DDP gets a new one when the patches end."""

    def new_reducer() -> None:
        parameters, are_sparse = ddp._build_params_for_reducer()
        if parameters:
            names = ddp._build_debug_param_to_name_mapping(parameters)
            ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
        if parameters and ddp.static_graph:
            ddp.static_graph = ddp._static_graph_delay_allreduce_enqueued = False
            ddp._set_static_graph()

    ddp._remove_autograd_hooks()
    patches.callback(new_reducer)
    patches.replace(ddp, "reducer", _IdleReducer())


@contextmanager
def changing_class(optimizer: Any) -> Iterator[None]:
    """For a block in which an optimizer gets another class, and is initialized again."""
    hooks = hooks_of(optimizer)
    yield
    vars(optimizer).update(hooks)
    vars(optimizer).pop("_step_supports_amp_scaling", None)  # A fused AdamW would skip a step by itself.
    if vars(optimizer).pop("step", None):  # An LR scheduler has wrapped the former one, to see that it is called.
        step: Any = functools.partial(type(optimizer).step)
        step._wrapped_by_lr_sched = optimizer._opt_called = True
        optimizer.step = types.MethodType(step, optimizer)


def around_distributed_load(wrapper: Callable[..., None], patches: Patches) -> None:
    patches.around(state_dict_loader, "_load_state_dict")(wrapper)


def stages_of(schedule: Any) -> list[tuple[nn.Module, Any]]:
    """Return this rank's stages of a pipeline, each with the ranks of all stages."""
    return [(stage.submod, stage.group) for stage in getattr(schedule, "_stages", None) or [schedule._stage]]


def fsdp2_groups(model: nn.Module) -> list[Any]:
    """Return each group once. Modules that were sharded in one call share theirs."""
    states: list[Any] = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    by_state = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    return list(dict.fromkeys(group for groups in by_state for group in groups if group))


def fsdp2_device_and_dtype(group: Any) -> tuple[torch.device, torch.dtype | None]:
    return group.device, group.mp_policy.reduce_dtype or group.mp_policy.param_dtype


def fsdp2_parameters(group: Any) -> list[Tensor]:
    return [member.sharded_param for member in group.fsdp_params]


def fsdp2_is_unchanged(groups: list[Any]) -> Callable[[], bool]:
    """A load with assign=True gives FSDP other parameters."""

    def identities() -> list[int]:
        return [id(param) for group in groups for param in fsdp2_parameters(group)]

    before = identities()
    return lambda: identities() == before


def fsdp2_replicas(group: Any) -> dist.ProcessGroup | None:
    return getattr(group.mesh_info, "replicate_process_group", None)


def fsdp2_mesh(group: Any) -> DeviceMesh:
    """Return the mesh without any dimension of tensor parallelism."""
    return group.mesh_info.mesh


def fsdp2_divide_factor(group: Any) -> float | None:
    """Return what the sum over ranks is divided by, if the script has chosen that."""
    return group.gradient_divide_factor


def fsdp2_stop_at_node(group: Any, alone: dist.ProcessGroup, nodes: int, patches: Patches) -> None:
    """Give the all-reduce between nodes a group of one, which leaves the node's mean in `.grad`.

    With a divide factor, FSDP expects the nodes' terms to be added, and lowrank takes their mean.
    """
    patches.replace(group.mesh_info, "replicate_process_group", alone)

    @patches.around(group, "post_backward")
    def scaling(post_backward: Any, *args: Any) -> None:
        scripts_hook = group._all_reduce_hook

        def hook(reduced: Tensor) -> None:
            reduced.mul_(nodes)
            if scripts_hook is not None:
                scripts_hook(reduced)

        group._all_reduce_hook = scripts_hook if group.gradient_divide_factor is None else hook
        try:
            post_backward(*args)
        finally:
            group._all_reduce_hook = scripts_hook


def fsdp2_on_gather(group: Any, count: Callable[[int], None], patches: Patches) -> None:
    @patches.around(group, "unshard")
    def counting(unshard: Any, *args: Any, **kwargs: Any) -> None:
        idle = group._all_gather_result is None
        unshard(*args, **kwargs)
        if idle and group._all_gather_result is not None:
            count(group._all_gather_result.all_gather_output.nbytes)


def fsdp2_around_reduction(group: Any, before: Callable[[], None], after: Callable[[], None], patches: Patches) -> None:
    @patches.around(group, "post_backward")
    def notifying(post_backward: Any, *args: Any) -> None:
        before()
        post_backward(*args)
        after()


def flat_shard(param: Tensor) -> Tensor:
    return local_part(param).view(-1)


def tile_of(param: Any) -> list[Span]:
    """Where this rank's part of a DTensor lies in each dimension, as distributed checkpoints see it."""
    (chunk,) = param.__create_chunk_list__()
    return [Span(start, start + length) for start, length in zip(chunk.offsets, chunk.sizes)]


@dataclass
class FlatMember:
    """One of the model's parameters inside an FSDP1 flat parameter."""

    param: Tensor
    """What optimizers hold: the original parameter, or the flat one."""
    number: int
    """It tells apart those that have the same `param`."""
    owners: list[tuple[nn.Module, str]]
    shape: tuple[int, ...]
    in_flat: Span
    in_shard: Span
    own: Span
    """The part of the parameter that is in this rank's shard."""


class FlatUnit:
    def __init__(self, module: Any) -> None:
        self._module, self._handle = module, module._handle
        self.flat = self._handle.flat_param
        self.group, self.device = module.process_group, module.compute_device
        self.sharded = self._handle.uses_sharded_strategy
        self.between_nodes = getattr(module, "_inter_node_pg", None)
        self.reduce_dtype = self._handle._reduce_dtype

    def shard(self) -> Tensor:
        # FSDP names the shard at the first forward. Until then the flat parameter is the shard.
        return getattr(self.flat, "_local_shard", self.flat.data) if self.sharded else self.flat.data

    def span_in(self, member: FlatMember, tensor: Tensor) -> Tensor:
        """Return this rank's part of a member, in a tensor that is shaped like what optimizers hold for it."""
        flat = tensor.detach().view(-1)
        return member.in_shard.of(flat) if member.param is self.flat else flat

    def reshard(self) -> None:
        """After a forward pass with no backward, the root keeps its gathered weights."""
        if hasattr(self.flat, "_local_shard"):
            self._handle.reshard(self.sharded)
            self._handle.post_reshard()
            self._handle._prefetched = False

    def members(self) -> Iterator[FlatMember]:
        flat, offset, starts = self.flat, 0, []
        for numel, padding in zip(flat._numels_with_padding, flat._is_padding_mask):
            starts += [] if padding else [offset]
            offset += numel
        for index, (info, shape, start) in enumerate(zip(flat._param_infos, flat._shapes, starts)):
            owners = [(info.module, info.param_name)] + [
                (shared.module, shared.param_name)
                for shared in flat._shared_param_infos
                if (shared.prim_module, shared.prim_param_name) == (info.module, info.param_name)
            ]
            held, in_shard, own = flat._shard_param_infos[index], Span(0, 0), Span(0, 0)
            if held.in_shard:
                in_shard = Span(held.offset_in_shard, held.offset_in_shard + held.numel_in_shard)
                own = Span(held.intra_param_start_idx, held.intra_param_end_idx + 1)
            param, number = (flat, index) if flat._params is None else (flat._params[index], 0)
            yield FlatMember(param, number, owners, tuple(shape), Span(start, start + shape.numel()), in_shard, own)

    @property
    def hook(self) -> Any:
        return self._module._comm_hook

    def set_hook(self, state: Any, hook: Callable[..., None] | None) -> None:
        """`register_comm_hook` refuses the hybrid strategies, although the hook works with them."""
        self._module._comm_hook, self._module._comm_hook_state = hook, state

    def on_gather(self, count: Callable[[int], None], patches: Patches) -> None:
        @patches.around(self._handle, "_all_gather_flat_param")
        def counting(gather: Any, padded: Tensor) -> Tensor:
            count(padded.nbytes)
            return gather(padded)


def fsdp1_units(model: nn.Module) -> list[FlatUnit]:
    return [FlatUnit(module) for module in FullyShardedDataParallel.fsdp_modules(model) if module._handle is not None]


def around_clipping(by_norm: Callable[..., Any], with_norm: Callable[..., None]) -> None:
    """Wrap `clip_grad_norm_` and `clip_grads_with_norm_`, however they were imported."""
    _inside_no_grad_wrapper(clip_grad.clip_grad_norm_)(by_norm)
    _inside_no_grad_wrapper(clip_grad._clip_grads_with_norm_)(with_norm)


def _inside_no_grad_wrapper(function: Any) -> Callable[[Callable[..., Any]], None]:
    """torch's decorator keeps the real function in a closure. A patch there reaches every name that it goes by."""
    (cell,) = (cell for cell in function.__closure__ if cell.cell_contents is function.__wrapped__)
    return LIBRARY_PATCHES.around(cell, "cell_contents")


def redirect_unscaling(unscale: Callable[[torch.optim.Optimizer, Tensor], bool | None]) -> None:
    """Let a GradScaler ask `unscale`, which says whether the step overflowed, or None for another optimizer."""

    def unscale_grads(
        stock: Any, scaler: Any, optimizer: Any, inverse: Tensor, found: Tensor, *args: Any
    ) -> dict[torch.device, Tensor]:
        overflowed = unscale(optimizer, inverse)
        if overflowed is None:
            return stock(scaler, optimizer, inverse, found, *args)
        return {found.device: found.fill_(overflowed)}

    LIBRARY_PATCHES.around(torch.amp.GradScaler, "_unscale_grads_")(unscale_grads)
