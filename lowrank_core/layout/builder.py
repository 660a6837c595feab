"""The parts of a layout that are the same for every back end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core._torch import is_persistent
from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.buckets import buckets_of, mean_shares
from lowrank_core.comm.collectives import Group, size
from lowrank_core.comm.topology import Topology
from lowrank_core.planning.selection import clean_name
from lowrank_core.spans import Span

from .gradients import Gradients
from .shard import Layout, NodeSpans, Shard
from .visible import Reducer


def build_layout(
    model: nn.Module,
    shards: list[Shard],
    gradients: Gradients,
    topology: Topology,
    device: torch.device,
    gradient_dtype: torch.dtype,
    **options: Any,
) -> Layout:
    """Collective. `options` are further fields of `Layout`."""
    mine = [[shard.weight_span, shard.gradient_span] for shard in shards]
    node_spans = {
        shard.name: NodeSpans([Span(*weight) for weight, _ in ranks], [Span(*gradient) for _, gradient in ranks])
        for shard, *ranks in zip(shards, *gather_json_in(topology.neighbours, mine))
    }
    buffers = partial(persistent_buffers, model)
    return Layout(shards, node_spans, gradients, topology, device, gradient_dtype, buffers, **options)


def reduction_in_node(
    trained: Sequence[Shard], topology: Topology, device: torch.device, holders: Mapping[Tensor, Group] = {}
) -> tuple[list[list[str]], Reducer | None]:
    """Return the buckets and the reducer for a back end whose backward pass gives every rank whole gradients.

    `holders` has the parameters that only some of the node's ranks have, each with those ranks.
    """
    if topology.fast is None:
        return [], None
    shards = {shard.name: shard for shard in trained}
    groups = {shard.name: holders.get(shard.param, topology.fast) for shard in trained if not shard.is_elsewhere}
    in_order = sorted(dict.fromkeys(groups.values()), key=size)

    def reducer(bucket: Sequence[str], gradients: Sequence[Tensor | None]) -> Callable[[], list[Tensor]]:
        dtypes = {shards[name].param.grad_dtype or torch.float32 for name in bucket}
        like = torch.empty(0, dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32, device=device)
        reductions = []
        for group in in_order:
            if alike := {name: each for name, each in zip(bucket, gradients) if groups.get(name, ()) is group}:
                numels = [shards[name].info.numel for name in alike]
                reductions.append((list(alike), mean_shares(list(alike.values()), numels, like, group)))

        def reduce() -> list[Tensor]:
            shares = {name: share for names, collective in reductions for name, share in zip(names, collective())}
            return [shares.get(name, like) for name in bucket]

        return reduce

    buckets = buckets_of([shard.info.numel for shard in trained])
    return [[trained[index].name for index in bucket] for bucket in buckets], reducer


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        clean_name(f"{path}.{name}"): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    }
