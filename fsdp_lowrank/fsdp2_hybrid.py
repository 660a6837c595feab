"""The layout of a model that FSDP2, and perhaps tensor parallelism, shards inside each node. FSDP reduces there."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, gather_json_in
from lowrank_core.comm.collectives import Group
from lowrank_core.comm.groups import group_of_one, shared_group
from lowrank_core.comm.topology import from_sharding
from lowrank_core.layout.builder import build_layout
from lowrank_core.layout.gradients import FrameworkGradients, TakenGradients
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Parameter
from lowrank_core.spans import Span

from . import _torch
from .tiles import Tiling

HYBRID_FIX = (
    'Pass fully_shard a 2-D mesh: init_device_mesh("cuda", (nodes, ranks_per_node), '
    'mesh_dim_names=("replicate", "shard")).'
)


def hybrid_layout(
    model: nn.Module, groups: list[Any], infos: dict[Any, Parameter], trained: Collection[Tensor], node_size: int | None
) -> Layout:
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    nodes = _nodes(groups[0])
    topology = from_sharding(nodes, node_size, HYBRID_FIX)
    # A group's gradients come together, and the root's last, although it usually holds the head.
    group_of = {param: group for group in groups for param in _torch.fsdp2_parameters(group)}
    params = sorted(infos, key=lambda param: groups.index(group_of[param]) if param in group_of else 0)
    by_rank = gather_json_in(topology.neighbours, [_torch.tile_of(param) for param in params])
    tilings = {
        param: Tiling(param.shape, [tuple(Span(*span) for span in tile) for tile in tiles], topology.local_rank)
        for param, *tiles in zip(params, *by_rank)
    }
    cut_in_columns = [param for param in params if not tilings[param].has_whole_rows]
    is_offloaded = any(param.device.type != device.type for param in params if param in trained)
    if is_offloaded and cut_in_columns:
        raise LowRankError(
            "FSDP's CPU offload cannot work together with tensor parallelism. Remove offload_policy; the 'offload' "
            "setting moves lowrank's own state to the host."
        )
    # Not the topology's group, whose collectives run beside the backward pass.
    node = shared_group(nodes) if cut_in_columns else None
    copies = {param: _torch.local_shard(param).new_zeros(tilings[param].share_span.length) for param in cut_in_columns}

    def shard_of(param: Tensor) -> Shard:
        tiling = tilings[param]
        if param in copies:
            return Shard(infos[param], param, tiling.share_span, copies[param].detach, tiling.share_span)
        return Shard(infos[param], param, tiling.tile_span, partial(_torch.flat_shard, param), tiling.share_span)

    def share_of(param: Tensor, gradient: Tensor) -> Tensor:
        """With a divide factor, FSDP has divided the node's sum by it. The nodes' terms are then added."""
        share = tilings[param].to_rows(_torch.local_shard(gradient), node).reshape(-1)
        return share if _torch.fsdp2_divide_factor(group_of[param]) is None else share * topology.nodes

    def fetch_weights() -> None:
        for param, copy in copies.items():
            copy.copy_(tilings[param].to_rows(_torch.local_shard(param), node).view(-1))

    def weights_changed(frozen_too: bool) -> None:
        for param, copy in copies.items():
            if node is not None and (frozen_too or param in trained):
                _torch.flat_shard(param).copy_(tilings[param].to_tile(copy, node))

    def set_grad(shard: Shard, values: Tensor) -> None:
        if node is not None and shard.param in copies:
            values = tilings[shard.param].to_tile(values, node)
        _torch.fsdp2_set_grad(shard.param, values)

    shards = [shard_of(param) for param in params]
    taken, patches = [shard for shard in shards if shard.param in trained], Patches()
    for group in filter(_torch.fsdp2_replicas, groups):
        _torch.fsdp2_stop_at_node(group, group_of_one(), patches)

    gradients: TakenGradients | FrameworkGradients
    if is_offloaded:  # A gradient is still on its way to the host when FSDP calls the hooks, so it is left in `.grad`.
        gradients = FrameworkGradients({shard.name: partial(_read, share_of, shard.param) for shard in taken})
        for group in groups:
            _torch.fsdp2_on_backward(group, gradients.changed, patches)
    else:
        gradients = TakenGradients()
        for shard in taken:
            patches.keep(gradients.take_from(shard.param, shard.info, partial(share_of, shard.param)))
    tensor_parallel = max(param.device_mesh.size() for param in params) // _torch.fsdp2_mesh(groups[0]).size()
    return build_layout(
        model,
        shards,
        gradients,
        topology,
        device,
        reduce_dtype or (taken or shards)[0].param.dtype,
        name="hybrid FSDP2 with tensor parallelism" if tensor_parallel > 1 else "hybrid FSDP2",
        tensor_parallel=tensor_parallel,
        is_current=_torch.fsdp2_is_unchanged(groups),
        fetch_weights=fetch_weights,
        weights_changed=weights_changed,
        set_grad=set_grad,
        patches=patches,
    )


def _nodes(group: Any) -> list[list[int]]:
    """Collective. A node is the ranks that hold one replica between them."""
    replicas: Group = _torch.fsdp2_replicas(group)
    replica_of = gather_json(0 if replicas is None else replicas.rank())
    return [[rank for rank, its in enumerate(replica_of) if its == replica] for replica in sorted(set(replica_of))]


def _read(share_of: Any, param: Tensor) -> Tensor | None:
    return None if param.grad is None else share_of(param, param.grad)
