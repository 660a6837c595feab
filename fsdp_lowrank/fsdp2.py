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
from lowrank_core.collectives import world_size
from lowrank_core.collector import Collector
from lowrank_core.errors import on_every_rank
from lowrank_core.selection import Describer, distinct_parameters
from lowrank_core.shard import Layout, Shard, persistent_buffers
from lowrank_core.spans import Span, even_share
from lowrank_core.topology import from_node_size, from_sharding, spanning_warning, subgroup
from lowrank_core.unsharded import take_gradients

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
    names: dict[Any, list[str]] = {param: names for names, param in distinct_parameters(model)}
    with on_every_rank():
        for param, (name, *_) in names.items():
            _check(name, param, param in trained, hybrid=_torch.fsdp2_replicates(groups[0]))
        names = {param: aliases for param, aliases in names.items() if isinstance(param, DTensor)}
        mesh = next(iter(names)).device_mesh
        if any(not torch.equal(param.device_mesh.mesh, mesh.mesh) for param in names):
            raise LowRankError(
                "The model's parameters lie on several meshes. Pass every fully_shard call the same one."
            )
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    params = [param for param in names if param in trained]
    collector = None
    if mesh.ndim == 2:
        topology = from_sharding(mesh.mesh.tolist(), node_size, HYBRID_FIX)
        alone = subgroup([[rank] for rank in range(world_size())])
        for group in groups:
            _torch.fsdp2_stop_at_node(group, alone)
        # An offloaded gradient is still on its way to the host when FSDP calls the hooks, so it is left in `.grad`.
        if all(param.device.type == device.type for param in params):
            collector = Collector([p.numel() for p in params], [p.dtype for p in params], None, device)
    else:
        if message := spanning_warning(HYBRID_FIX):
            warnings.warn(message, stacklevel=3)
        topology = from_node_size(node_size)
        collector = Collector(
            [p.numel() for p in params], [reduce_dtype or p.dtype for p in params], topology.fast, device
        )

    describe, indices, shards = Describer(model), {param: index for index, param in enumerate(params)}, []
    for param in names:
        rows, width = even_share(len(param), mesh.shape[-1], mesh.get_coordinate()[-1]), prod(param.shape[1:])
        span, info = Span(rows.start * width, rows.stop * width), describe(names[param], param.shape)
        if collector is None:
            shards.append(Shard(info, param, span, partial(_flat, param), span, partial(_reduced_gradient, param)))
        elif mesh.ndim == 2:
            taken = partial(collector.gradient, indices.get(param, -1))
            shards.append(Shard(info, param, span, partial(_flat, param), span, taken))
        else:
            taken = partial(_taken_gradient, param, info.name, collector, indices.get(param, -1))
            shards.append(Shard(info, param, span, partial(_flat, param), topology.share(param.numel()), taken))
    element_size = (reduce_dtype or (params or list(names))[0].dtype).itemsize
    layout = Layout(
        shards, topology, device, element_size, partial(persistent_buffers, model), mesh.ndim == 2, collector
    )
    if collector is not None and mesh.ndim == 2:
        for param, index in indices.items():
            take_gradients(param, collector, index, _torch.local_shard)
    elif collector is not None:
        _take_before_reduce_scatter(model, indices, collector)
        for group in groups if topology.nodes > 1 else ():
            _torch.fsdp2_on_gather(group, layout.count_gather)
    return layout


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
