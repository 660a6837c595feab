"""The layout of a model that FSDP2, and perhaps tensor parallelism, shards inside each node. FSDP reduces there."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core._torch import local_part
from lowrank_core.comm.agreement import gather_json, gather_json_in
from lowrank_core.comm.collectives import Group
from lowrank_core.comm.groups import group_of_one
from lowrank_core.comm.topology import from_sharding
from lowrank_core.layout.builder import build_layout
from lowrank_core.layout.gradients import after_each_gradient
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.layout.visible import VisibleGradients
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
    model: nn.Module,
    groups: list[Any],
    infos: dict[Any, Parameter],
    trained: Collection[Tensor],
    node_size: int | None,
    **options: Any,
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
    node = topology.fast
    copies = {param: local_part(param).new_zeros(tilings[param].share_span.length) for param in cut_in_columns}

    def shard_of(param: Tensor) -> Shard:
        tiling, fill = tilings[param], partial(fill_like, param)
        if param in copies:
            return Shard(infos[param], param, tiling.share_span, copies[param].detach, tiling.share_span, fill=fill)
        weight = partial(_torch.flat_shard, param)
        return Shard(infos[param], param, tiling.tile_span, weight, tiling.share_span, _torch.flat_shard, fill)

    def fill_like(param: Tensor, tensor: Tensor, values: Tensor) -> None:
        if node is not None and param in copies:
            values = tilings[param].to_tile(values, node)
        _torch.flat_shard(tensor).copy_(values)

    def to_rows(bucket: Sequence[str], tiles: Sequence[Tensor | None]) -> Callable[[], list[Tensor]]:
        """With tensor parallelism, turn a tile of the node's gradient into this rank's share of its rows."""
        param, (tile,) = trained_params[bucket[0]], tiles
        like = local_part(param)
        tile = torch.zeros_like(like) if tile is None else tile.view(like.shape)
        return lambda: [tilings[param].to_rows(tile, node).reshape(-1)]

    def fetch_weights() -> None:
        for param, copy in copies.items():
            copy.copy_(tilings[param].to_rows(local_part(param), node).view(-1))

    def weights_changed(frozen_too: bool) -> None:
        for param, copy in copies.items():
            if node is not None and (frozen_too or param in trained):
                _torch.flat_shard(param).copy_(tilings[param].to_tile(copy, node))

    shards = [shard_of(param) for param in params]
    trained_params, patches = {shard.name: shard.param for shard in shards if shard.param in trained}, Patches()
    tensor_parallel = max(param.device_mesh.size() for param in params) // _torch.fsdp2_mesh(groups[0]).size()
    buckets = [[name] for name in reversed(trained_params)] if tensor_parallel > 1 else []
    gradients = VisibleGradients(trained_params, device, buckets, to_rows)
    gradients.lockstep = gradients.are_read_in_background = True
    # An offloaded gradient is still on its way to the host in backward, and a hook would make FSDP wait for each.
    gradients.are_readable_in_backward = not is_offloaded
    for group in groups:
        if _torch.fsdp2_replicas(group):
            _torch.fsdp2_stop_at_node(group, group_of_one(), topology.nodes, patches)
        after = partial(gradients.arrived, "") if is_offloaded else lambda: None
        _torch.fsdp2_around_reduction(group, gradients.drop_spent, after, patches)
    for name, param in () if is_offloaded else trained_params.items():
        patches.keep(after_each_gradient(param, gradients.arrived, name))
    options |= {"name": "hybrid FSDP2 with tensor parallelism" if tensor_parallel > 1 else "hybrid FSDP2"}
    options |= {"fetch_weights": fetch_weights, "weights_changed": weights_changed, "patches": patches}
    dtype = reduce_dtype or next(iter(trained_params.values()), params[0]).dtype
    return build_layout(model, shards, gradients, topology, device, dtype, tensor_parallel=tensor_parallel, **options)


def _nodes(group: Any) -> list[list[int]]:
    """Collective. A node is the ranks that hold one replica between them."""
    replicas: Group = _torch.fsdp2_replicas(group)
    replica_of = gather_json(0 if replicas is None else replicas.rank())
    return [[rank for rank, its in enumerate(replica_of) if its == replica] for replica in sorted(set(replica_of))]
