"""The layout of a model sharded with `fully_shard`."""

import warnings
from collections.abc import Callable, Collection
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import from_node_size, spanning_warning
from lowrank_core.layout.builder import build_layout, whole_gradients
from lowrank_core.layout.gradients import TakenGradients
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Describer, Parameter, distinct_parameters
from lowrank_core.spans import Span, even_share

from . import _torch
from .fsdp2_hybrid import HYBRID_FIX, hybrid_layout


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, the root still shows its unsharded weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def fsdp2_layout(model: nn.Module, trained: Collection[Tensor], node_size: int | None) -> Layout:
    groups, describe = list(_torch.fsdp2_groups(model)), Describer(model)
    names: dict[Any, list[str]] = {param: names for names, param in distinct_parameters(model)}
    with on_every_rank():
        for param, (name, *_) in names.items():
            _check(name, param, param in trained)
        infos = {param: describe(names[param], param.shape) for param in names if isinstance(param, DTensor)}
        _check_meshes(groups, infos)
    is_flat = not _torch.fsdp2_replicas(groups[0]) and all(param.placements == (ShardPlacement(0),) for param in infos)
    return (_flat_layout if is_flat else hybrid_layout)(model, groups, infos, trained, node_size)


def _flat_layout(
    model: nn.Module, groups: list[Any], infos: dict[Any, Parameter], trained: Collection[Tensor], node_size: int | None
) -> Layout:
    """FSDP would reduce over all ranks, so the gradients are taken before it can."""
    if message := spanning_warning(HYBRID_FIX):
        warnings.warn(message, stacklevel=1)
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    topology = from_node_size(node_size)
    shards = [
        Shard(info, param, _span(param), partial(_torch.flat_shard, param), topology.share(info.numel))
        for param, info in infos.items()
    ]
    taken = [shard for shard in shards if shard.param in trained]
    dtypes = {shard.name: reduce_dtype or shard.param.dtype for shard in shards}
    gradients = whole_gradients(taken, dtypes, topology, device, lockstep=True)
    group_of = {infos[param].name: group for group in groups for param in _torch.fsdp2_parameters(group)}
    gradients.follow_no_sync(lambda name: _torch.fsdp2_reduces(group_of[name]))

    def as_a_term_of_the_mean(name: str, gradient: Tensor) -> Tensor:
        factor = _torch.fsdp2_divide_factor(group_of[name])
        return gradient if factor is None else gradient.mul_(world_size() / factor)

    layout = build_layout(
        model,
        shards,
        gradients,
        topology,
        device,
        dtypes[(taken or shards)[0].name],
        name="fully sharded FSDP2",
        replicated=False,
        is_current=_torch.fsdp2_is_unchanged(groups),
        check=_collect_once(taken, gradients),
        set_grad=lambda shard, values: _torch.fsdp2_set_grad(shard.param, values),
    )
    _take_before_reduce_scatter(model, taken, gradients, as_a_term_of_the_mean, layout.patches)
    if topology.nodes > 1:
        for group in groups:
            _torch.fsdp2_on_gather(group, layout.gathers.add, layout.patches)
    return layout


class _PrintableNorm(DTensor):
    """Scripts print the norm with a format such as `.3f`, which only a plain tensor would take."""

    __slots__ = ()

    def __format__(self, specification: str) -> str:
        return format(self.to_local(), specification)


def as_stock_norm(norm: Tensor, param: Tensor) -> Tensor:
    """Stock `clip_grad_norm_` gives a DTensor for parameters that are."""
    if not isinstance(param, DTensor):
        return norm
    replicated = DTensor.from_local(norm, param.device_mesh, [Replicate()] * param.device_mesh.ndim, run_check=False)
    replicated.__class__ = _PrintableNorm
    return replicated


def _span(param: Any) -> Span:
    mesh, width = param.device_mesh, prod(param.shape[1:])
    rows = even_share(len(param), mesh.shape[-1], mesh.get_coordinate()[-1])
    return Span(rows.start * width, rows.stop * width)


def _check(name: str, param: Any, trained: bool) -> None:
    if param.is_meta:
        raise LowRankError(f"{name} is on the meta device. Call to_empty and initialize the weights before wrap.")
    if trained and not isinstance(param, DTensor):
        raise LowRankError(
            f"{name} is not sharded. Call fully_shard on the root module too, and call wrap before the first forward."
        )


def _check_meshes(groups: list[Any], infos: dict[Any, Parameter]) -> None:
    meshes = [_torch.fsdp2_mesh(group) for group in groups]
    has_experts = any("ep" in (param.device_mesh.mesh_dim_names or ()) for param in infos)
    if has_experts or any(not torch.equal(mesh.mesh, meshes[0].mesh) for mesh in meshes):
        raise LowRankError(
            "The model's parameters lie on several meshes. Expert parallelism is not supported: pass every fully_shard "
            "call the same mesh."
        )
    if (ranks := max(param.device_mesh.size() for param in infos)) != world_size():
        raise LowRankError(
            f"The model lies on {ranks} of the {world_size()} ranks. Pipeline parallelism is not supported. To shard "
            f"inside each node: {HYBRID_FIX}"
        )


def _collect_once(shards: list[Shard], gradients: TakenGradients) -> Callable[[], None]:
    """FSDP has itself reduced the gradient of a parameter that was frozen until this step. Later, that is an error."""
    is_first = True

    def check() -> None:
        nonlocal is_first
        for shard in shards:
            if (gradient := shard.param.grad) is None:
                continue
            if not is_first or not isinstance(gradient, DTensor):
                raise LowRankError(
                    f"{shard.name} has a gradient in .grad: it was assigned, or FSDP reduced it densely because the "
                    f"weight was used outside its module's forward. Call the module, or use a hybrid layout. "
                    f"{HYBRID_FIX}"
                )
            shard.param.grad = None
            gradients.add(shard.name, gradient.full_tensor(), in_backward=False)
        is_first = False

    return check


def _take_before_reduce_scatter(
    model: nn.Module,
    shards: list[Shard],
    gradients: TakenGradients,
    scaled: Callable[[str, Tensor], Tensor],
    patches: Patches,
) -> None:
    """Gradients go to the unsharded weights, which a module shows until its forward ends. They last for the run."""
    infos = {shard.param: shard.info for shard in shards}
    waiting = {
        (module, attribute): infos[param]
        for module in model.modules()
        for attribute, param in module.named_parameters(recurse=False)
        if param in infos
    }
    hooked: set[Tensor] = set()

    @torch.compiler.disable
    def hook_unsharded(module: nn.Module, args: Any, output: Any) -> None:
        for owner, attribute in list(waiting):
            if not isinstance(param := getattr(owner, attribute), DTensor):
                info = waiting.pop((owner, attribute))
                if param not in hooked:
                    hooked.add(param)
                    patches.keep(gradients.take_from(param, info, partial(scaled, info.name)))

    for module in model.modules():
        if isinstance(module, FSDPModule):
            patches.keep(module.register_forward_hook(hook_unsharded, prepend=True))
