"""The layout under ZeRO-3. DeepSpeed gathers and releases the weights; lowrank takes the gradients."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core.comm.agreement import require_agreement
from lowrank_core.comm.collectives import Group, world_rank, world_size
from lowrank_core.comm.groups import group_of_one, shared_group
from lowrank_core.comm.topology import Topology, consecutive_nodes, spanning_warning
from lowrank_core.layout.builder import build_layout, persistent_buffers, reduction_in_node
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.layout.taken import TakenGradients
from lowrank_core.links.repair import reconcile_buffers
from lowrank_core.planning.selection import Describer, distinct_parameters
from lowrank_core.settings import Settings
from lowrank_core.spans import Span, even_share

from . import _deepspeed

FIX = (
    'Set "node_size" among the optimizer\'s params to the number of devices on a node, or leave it out. With one '
    'device a node, use "stage": 2.'
)
_node_groups: set[dist.ProcessGroup] = set()


def stage3_layout(
    model: nn.Module,
    trained: Collection[Tensor],
    topology: Topology,
    config: dict[str, Any],
    device: torch.device,
    settings: Settings,
) -> Layout:
    """Weights are partitioned inside each node; if a node is a single rank with no local steps, over all ranks."""
    hybrid = topology.fast is not None or settings.local_steps is not None
    if not hybrid and (message := spanning_warning(FIX)):
        warnings.warn(message, stacklevel=1)
    describe = Describer(model)
    infos = {param: describe(names, _deepspeed.full_shape(param)) for names, param in distinct_parameters(model)}
    require_agreement({f"parameter {info.name}": info.shape for info in infos.values()}, among=topology.holders)
    _deepspeed.partition_over(model, partition_group(topology, settings), config)
    reconcile_buffers(list(persistent_buffers(model).values()), topology, device)

    shards = []
    for param, info in infos.items():
        span = topology.share(info.numel) if hybrid else even_share(info.numel, world_size(), world_rank())
        shards.append(Shard(info, param, span, partial(_weight, param, span), topology.share(info.numel)))
    taken = [shard for shard in shards if shard.param in trained]
    gradients = TakenGradients(*reduction_in_node(taken, topology, device))
    gradients.lockstep = True
    dtype = max(taken or shards, key=lambda shard: shard.info.numel).param.dtype
    identities = list(map(id, infos))
    layout = build_layout(
        model,
        shards,
        gradients,
        topology,
        device,
        dtype,
        name="DeepSpeed ZeRO-3",
        replicated=hybrid,
        is_current=lambda: list(map(id, model.parameters())) == identities,
    )
    for shard in taken:
        layout.patches.keep(gradients.take_from(shard.param, shard.info))
    if not hybrid:
        _deepspeed.on_gather(model, layout.gathers.add, layout.patches)
    return layout


def partition_group(topology: Topology, settings: Settings) -> Group:
    """Collective. Not the topology's own group, whose collectives run beside DeepSpeed's gathers."""
    if topology.fast is None and settings.local_steps is None:
        return dist.group.WORLD
    group = group_of_one() if topology.fast is None else shared_group(consecutive_nodes(topology.node_size))
    _node_groups.add(group)
    return group


def is_partitioned_in_nodes(param: Tensor) -> bool:
    """Return whether lowrank has partitioned the parameter, and over fewer than all ranks."""
    group = _deepspeed.partition_group_of(param) if _deepspeed.is_partitioned(param) else None
    return group is not None and group in _node_groups and group.size() < world_size()


def _weight(param: Tensor, span: Span) -> Tensor:
    return _deepspeed.partition(param)[: span.length]
