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
from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import from_node_size, from_sharding, spanning_warning, subgroup
from lowrank_core.errors import on_every_rank
from lowrank_core.layout.gradients import Collector
from lowrank_core.layout.shard import Layout, Shard, persistent_buffers
from lowrank_core.layout.unsharded import take_gradients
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
    alone = subgroup([[rank] for rank in range(world_size())])
    for group in groups:
        _torch.fsdp2_stop_at_node(group, alone)
    # A group's gradients come together, and the root's last, although it usually holds the head.
    place = {param: index for index, group in enumerate(groups) for param in _torch.fsdp2_parameters(group)}
    infos = dict(sorted(infos.items(), key=lambda item: place.get(item[0], 0)))
    params, collector = [param for param in infos if param in trained], None
    gradients: dict[Tensor, Callable[[], Tensor | None]] = {param: partial(_reduced_gradient, param) for param in infos}
    # An offloaded gradient is still on its way to the host when FSDP calls the hooks, so it is left in `.grad`.
    if all(param.device.type == device.type for param in params):
        collector = Collector([p.numel() for p in params], [p.dtype for p in params], None, device)
        for index, param in enumerate(params):
            take_gradients(param, collector, index, _torch.local_shard)
            gradients[param] = partial(collector.gradient, index)
    shards = [Shard(info, p, _span(p), partial(_flat, p), _span(p), gradients[p]) for p, info in infos.items()]
    element_size = (reduce_dtype or (params or list(infos))[0].dtype).itemsize
    return Layout(shards, topology, device, element_size, partial(persistent_buffers, model), True, collector)


def _flat_layout(
    model: nn.Module, groups: list[Any], infos: dict[Any, Parameter], trained: Collection[Tensor], node_size: int | None
) -> Layout:
    """FSDP would reduce over all ranks, so the gradients are taken before it can."""
    if message := spanning_warning(HYBRID_FIX):
        warnings.warn(message, stacklevel=4)
    (device, reduce_dtype), topology = _torch.fsdp2_device_and_dtype(groups[0]), from_node_size(node_size)
    params = [param for param in infos if param in trained]
    collector = Collector([p.numel() for p in params], [reduce_dtype or p.dtype for p in params], topology.fast, device)
    indices, shards = {param: index for index, param in enumerate(params)}, []
    for param, info in infos.items():
        taken = partial(_taken_gradient, param, info.name, collector, indices.get(param, -1))
        shards.append(Shard(info, param, _span(param), partial(_flat, param), topology.share(param.numel()), taken))
    element_size = (reduce_dtype or (params or list(infos))[0].dtype).itemsize
    layout = Layout(shards, topology, device, element_size, partial(persistent_buffers, model), False, collector)
    _take_before_reduce_scatter(model, indices, collector)
    for group in groups if topology.nodes > 1 else ():
        _torch.fsdp2_on_gather(group, layout.count_gather)
    return layout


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


def _taken_gradient(param: Tensor, name: str, collector: Collector, index: int) -> Tensor | None:
    if param.grad is not None:
        raise LowRankError(
            f"FSDP reduced the gradient of {name} densely, because it was used outside its module's forward. Call the "
            f"module itself, or use a hybrid layout. {HYBRID_FIX}"
        )
    return collector.gradient(index)


def _take_before_reduce_scatter(model: nn.Module, indices: dict[Tensor, int], collector: Collector) -> None:
    """Gradients go to the unsharded weights, which a module shows until its forward ends. They last for the run."""
    waiting = {
        (module, name): indices[param]
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if param in indices
    }
    hooked: set[Tensor] = set()

    @torch.compiler.disable
    def hook_unsharded(module: nn.Module, args: Any, output: Any) -> None:
        for owner, name in list(waiting):
            if not isinstance(param := getattr(owner, name), DTensor):
                index = waiting.pop((owner, name))
                if param not in hooked:
                    hooked.add(param)
                    take_gradients(param, collector, index)

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.register_forward_hook(hook_unsharded, prepend=True)
