"""The layout under ZeRO-3. DeepSpeed gathers and releases the weights; lowrank takes the gradients."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core.comm.collectives import world, world_rank, world_size
from lowrank_core.comm.replicas import reconcile
from lowrank_core.comm.topology import Topology, spanning_warning
from lowrank_core.errors import require_agreement
from lowrank_core.layout.gradients import Collector
from lowrank_core.layout.shard import Layout, Shard, persistent_buffers
from lowrank_core.layout.unsharded import take_gradients
from lowrank_core.planning.selection import Describer, distinct_parameters
from lowrank_core.spans import Span, even_share

from . import _deepspeed

FIX = (
    'Set "node_size" among the optimizer\'s params to the number of devices on a node, or leave it out. With one '
    'device a node, use "stage": 2.'
)


def stage3_layout(
    model: nn.Module, trained: Collection[Tensor], topology: Topology, config: dict[str, Any], device: torch.device
) -> Layout:
    """Weights are partitioned inside each node; if a node is a single rank, over all ranks."""
    hybrid = topology.fast is not None
    if not hybrid and (message := spanning_warning(FIX)):
        warnings.warn(message, stacklevel=1)
    names, describe = {param: names for names, param in distinct_parameters(model)}, Describer(model)
    infos = {
        p: describe(names[p], _deepspeed.full_shape(p) if _deepspeed.is_partitioned(p) else p.shape) for p in names
    }
    require_agreement({f"parameter {info.name}": info.shape for info in infos.values()})
    _deepspeed.partition_over(model, topology.fast or dist.group.WORLD, config)
    reconcile(list(persistent_buffers(model).values()), world())

    params = [param for param in names if param in trained]
    collector = Collector([infos[p].numel for p in params], [p.dtype for p in params], topology.fast, device)
    hooks = [take_gradients(param, collector, index) for index, param in enumerate(params)]
    indices, shards = {param: index for index, param in enumerate(params)}, []
    for param, info in infos.items():
        span = topology.share(info.numel) if hybrid else even_share(info.numel, world_size(), world_rank())
        gradient = partial(collector.gradient, indices.get(param, -1))
        shards.append(Shard(info, param, span, partial(_weight, param, span), topology.share(info.numel), gradient))
    element_size = max(params or names, key=lambda param: infos[param].numel).element_size()
    layout = Layout(
        shards, topology, device, element_size, partial(persistent_buffers, model), hybrid, collector, hooks=hooks
    )
    if not hybrid:
        _deepspeed.on_gather(model, layout.count_gather)
    return layout


def _weight(param: Tensor, span: Span) -> Tensor:
    return _deepspeed.partition(param)[: span.length]
