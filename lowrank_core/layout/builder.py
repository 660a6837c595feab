"""The parts of a layout that are the same for every back end."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core._torch import is_persistent
from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.topology import Topology
from lowrank_core.planning.selection import clean_name
from lowrank_core.spans import Span

from .gradients import Gradients, TakenGradients, WholeGradients
from .shard import Layout, NodeSpans, Shard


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


def whole_gradients(
    trained: Sequence[Shard],
    dtypes: Mapping[str, torch.dtype],
    topology: Topology,
    device: torch.device,
    lockstep: bool = False,
) -> TakenGradients:
    """For a back end whose backward pass gives every rank whole gradients. `dtypes` are those of the reduction."""
    if topology.fast is None:
        return TakenGradients()
    numels = {shard.name: shard.info.numel for shard in trained}
    return WholeGradients(numels, dtypes, topology.fast, device, lockstep)


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        clean_name(f"{path}.{name}"): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    }
