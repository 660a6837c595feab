"""The layout of a model that FSDP2, and perhaps tensor or expert parallelism, shards inside each node.

FSDP reduces the gradients there.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core._torch import local_part
from lowrank_core.comm.agreement import gather_json, gather_json_in, on_every_rank
from lowrank_core.comm.collectives import Group, position, size, world_size
from lowrank_core.comm.groups import group_of_one
from lowrank_core.comm.topology import from_sharding, machines
from lowrank_core.layout.builder import build_layout
from lowrank_core.layout.gradients import after_each_gradient
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.layout.visible import VisibleGradients
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Parameter
from lowrank_core.spans import Span

from . import _torch
from .pipeline import topology_of_stage
from .tiles import Tiling

HYBRID_FIX = (
    'Pass fully_shard a 2-D mesh: init_device_mesh("cuda", (nodes, ranks_per_node), '
    'mesh_dim_names=("replicate", "shard")).'
)
EXPERTS_FIX = (
    "Keep expert parallelism inside each node: make a second mesh of (nodes, ranks_per_node // degree, degree), and "
    "pass its first two dimensions to the experts' fully_shard. In torchtitan, set data_parallel_replicate_degree to "
    "the number of nodes."
)


def hybrid_layout(
    model: nn.Module,
    groups: list[Any],
    infos: dict[Any, Parameter],
    trained: Collection[Tensor],
    node_size: int | None,
    stages: Group,
    **options: Any,
) -> Layout:
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    widest = max(groups, key=lambda group: _torch.fsdp2_mesh(group).size())
    has_experts = any(_torch.fsdp2_mesh(group).size() < _torch.fsdp2_mesh(widest).size() for group in groups)
    nodes, count = _common_nodes(groups, widest, infos, position(stages)), len(machines())
    if has_experts and stages is None and len(nodes) == 1 and node_size is None and count > 1:
        raise LowRankError(
            f"The experts are spread over {count} machines, so tokens would cross between those in every layer. "
            f"{EXPERTS_FIX} If all these machines share a fast link, set 'node_size' to the number of ranks."
        )
    topology = from_sharding(nodes, node_size, HYBRID_FIX) if stages is None else topology_of_stage(nodes, node_size)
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
            "FSDP's CPU offload cannot work with weights that are cut by columns, as under tensor parallelism. Remove "
            "offload_policy; the 'offload' setting moves lowrank's own state to the host."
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
        """Turn a tile of the node's gradient into this rank's share of its rows."""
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
    tensor_parallel = world_size() // _torch.fsdp2_mesh(widest).size()
    are_shares_tiles = all(tiling.is_shared_out for tiling in tilings.values())
    buckets = [] if are_shares_tiles else [[name] for name in reversed(trained_params)]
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
    in_use = {"tensor": tensor_parallel > size(stages), "expert": has_experts, "pipeline": stages is not None}
    kinds = " and ".join(filter(in_use.get, in_use))
    options |= {"name": f"hybrid FSDP2 with {kinds} parallelism" if kinds else "hybrid FSDP2"}
    options |= {"fetch_weights": fetch_weights, "weights_changed": weights_changed, "patches": patches}
    dtype = reduce_dtype or next(iter(trained_params.values()), params[0]).dtype
    return build_layout(model, shards, gradients, topology, device, dtype, tensor_parallel=tensor_parallel, **options)


def _common_nodes(groups: list[Any], widest: Any, infos: dict[Any, Parameter], stage: int) -> list[list[int]]:
    """Collective. A node is the ranks that hold one replica between them, and all of FSDP's groups must agree on it."""
    everyones = gather_json([stage, *map(_replica_of, groups)])
    of_stage = {rank: replicas for rank, (its_stage, *replicas) in enumerate(everyones) if its_stage == stage}
    by_group = [
        [[rank for rank, its in zip(of_stage, replicas) if its == replica] for replica in sorted(set(replicas))]
        for replicas in zip(*of_stage.values())
    ]
    nodes = by_group[groups.index(widest)]
    with on_every_rank():
        for group, its_nodes in ((group, its) for group, its in zip(groups, by_group) if its != nodes):
            name = infos[_torch.fsdp2_parameters(group)[0]].name
            raise LowRankError(
                f"One copy of {name} lies on the ranks {its_nodes[0]}, and one of the rest of the model on "
                f"{nodes[0]}, so it would cross the slow link in every pass. {EXPERTS_FIX}"
            )
    return nodes


def _replica_of(group: Any) -> int:
    replicas: Group = _torch.fsdp2_replicas(group)
    return 0 if replicas is None else replicas.rank()
