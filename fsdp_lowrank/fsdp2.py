"""The layout of a model sharded with `fully_shard`."""

import warnings
from collections.abc import Collection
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
from lowrank_core.comm.groups import group_of_one
from lowrank_core.comm.topology import from_node_size, from_sharding, spanning_warning
from lowrank_core.layout.builder import build_layout, whole_gradients
from lowrank_core.layout.gradients import FrameworkGradients, TakenGradients
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Describer, Parameter, distinct_parameters
from lowrank_core.spans import Span, even_share

from . import _torch

HYBRID_FIX = (
    'Pass fully_shard a 2-D mesh: init_device_mesh("cuda", (nodes, ranks_per_node), '
    'mesh_dim_names=("replicate", "shard")).'
)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, the root still shows its unsharded weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def fsdp2_layout(model: nn.Module, trained: Collection[Tensor], node_size: int | None) -> Layout:
    groups = list(_torch.fsdp2_groups(model))
    hybrid, describe = _torch.fsdp2_replicates(groups[0]), Describer(model)
    names: dict[Any, list[str]] = {param: names for names, param in distinct_parameters(model)}
    with on_every_rank():
        for param, (name, *_) in names.items():
            _check(name, param, param in trained, hybrid)
        infos = {param: describe(names[param], param.shape) for param in names if isinstance(param, DTensor)}
        mesh = next(iter(infos)).device_mesh
        if any(not torch.equal(param.device_mesh.mesh, mesh.mesh) for param in infos):
            raise LowRankError(
                "The model's parameters lie on several meshes. Pass every fully_shard call the same one."
            )
    return (_hybrid_layout if hybrid else _flat_layout)(model, groups, infos, trained, node_size)


def _hybrid_layout(
    model: nn.Module, groups: list[Any], infos: dict[Any, Parameter], trained: Collection[Tensor], node_size: int | None
) -> Layout:
    """FSDP reduces each gradient inside the node, and stops there."""
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    topology = from_sharding(next(iter(infos)).device_mesh.mesh.tolist(), node_size, HYBRID_FIX)
    # A group's gradients come together, and the root's last, although it usually holds the head.
    place = {param: index for index, group in enumerate(groups) for param in _torch.fsdp2_parameters(group)}
    params = sorted(infos, key=lambda param: place.get(param, 0))
    shards = [Shard(infos[param], param, _span(param), partial(_flat, param), _span(param)) for param in params]
    taken, patches = [shard for shard in shards if shard.param in trained], Patches()
    for group in groups:
        _torch.fsdp2_stop_at_node(group, group_of_one(), patches)

    gradients: TakenGradients | FrameworkGradients
    if all(shard.param.device.type == device.type for shard in taken):
        gradients = TakenGradients()
        for shard in taken:
            patches.keep(gradients.take_from(shard.param, shard.name, _torch.local_shard))
    else:  # An offloaded gradient is still on its way to the host when FSDP calls the hooks, so it is left in `.grad`.
        gradients = FrameworkGradients({shard.name: partial(_reduced_gradient, shard.param) for shard in taken})
        for group in groups:
            _torch.fsdp2_on_backward(group, gradients.changed, patches)
    dtype = reduce_dtype or (taken or shards)[0].param.dtype
    return build_layout(model, shards, gradients, topology, device, dtype, patches=patches)


def _flat_layout(
    model: nn.Module, groups: list[Any], infos: dict[Any, Parameter], trained: Collection[Tensor], node_size: int | None
) -> Layout:
    """FSDP would reduce over all ranks, so the gradients are taken before it can."""
    if message := spanning_warning(HYBRID_FIX):
        warnings.warn(message, stacklevel=4)
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    topology = from_node_size(node_size)
    shards = [
        Shard(info, param, _span(param), partial(_flat, param), topology.share(info.numel))
        for param, info in infos.items()
    ]
    taken = [shard for shard in shards if shard.param in trained]
    dtypes = {shard.name: reduce_dtype or shard.param.dtype for shard in shards}
    gradients = whole_gradients(taken, dtypes, topology, device, lockstep=True)
    group_of = {infos[param].name: group for group in groups for param in _torch.fsdp2_parameters(group)}
    gradients.follow_no_sync(lambda name: _torch.fsdp2_reduces(group_of[name]))

    dtype, check = dtypes[(taken or shards)[0].name], partial(_require_all_taken, taken)
    layout = build_layout(model, shards, gradients, topology, device, dtype, replicated=False, check=check)
    _take_before_reduce_scatter(model, taken, gradients, layout.patches)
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


def _check(name: str, param: Any, trained: bool, hybrid: bool) -> None:
    if param.is_meta:
        raise LowRankError(f"{name} is on the meta device. Call to_empty and initialize the weights before wrap.")
    if not isinstance(param, DTensor):
        if trained:
            raise LowRankError(
                f"{name} is not sharded. Call fully_shard on the root module too, and call wrap before the first "
                "forward."
            )
    elif tuple(param.placements) != ((Replicate(), ShardPlacement(0)) if hybrid else (ShardPlacement(0),)):
        raise LowRankError(
            f"{name} is placed as {param.placements}. Tensor parallelism and sharding on other dimensions are not "
            "supported: use fully_shard alone, with its default placement."
        )
    elif param.device_mesh.size() != world_size():
        raise LowRankError(
            f"{name} lies on {param.device_mesh.size()} of the {world_size()} ranks. Pipeline parallelism is not "
            f"supported. To shard inside each node: {HYBRID_FIX}"
        )


def _flat(param: Tensor) -> Tensor:
    return _torch.local_shard(param).view(-1)


def _reduced_gradient(param: Tensor) -> Tensor | None:
    return None if param.grad is None else _torch.local_shard(param.grad).reshape(-1)


def _require_all_taken(shards: list[Shard]) -> None:
    for shard in shards:
        if shard.param.grad is not None:
            raise LowRankError(
                f"FSDP reduced the gradient of {shard.name} densely, because it was used outside its module's forward. "
                f"Call the module itself, or use a hybrid layout. {HYBRID_FIX}"
            )


def _take_before_reduce_scatter(
    model: nn.Module, shards: list[Shard], gradients: TakenGradients, patches: Patches
) -> None:
    """Gradients go to the unsharded weights, which a module shows until its forward ends. They last for the run."""
    names = {shard.param: shard.name for shard in shards}
    waiting = {
        (module, attribute): names[param]
        for module in model.modules()
        for attribute, param in module.named_parameters(recurse=False)
        if param in names
    }
    hooked: set[Tensor] = set()

    @torch.compiler.disable
    def hook_unsharded(module: nn.Module, args: Any, output: Any) -> None:
        for owner, attribute in list(waiting):
            if not isinstance(param := getattr(owner, attribute), DTensor):
                name = waiting.pop((owner, attribute))
                if param not in hooked:
                    hooked.add(param)
                    patches.keep(gradients.take_from(param, name))

    for module in model.modules():
        if isinstance(module, FSDPModule):
            patches.keep(module.register_forward_hook(hook_unsharded, prepend=True))
