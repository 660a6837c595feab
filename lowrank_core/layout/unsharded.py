"""The layout of a model that every rank holds whole: a single process, DDP, and ZeRO stages 0 to 2."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from lowrank_core._torch import copy_each
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.buckets import share_weights
from lowrank_core.comm.collectives import can_carry
from lowrank_core.comm.replicas import reconcile_in_node
from lowrank_core.comm.topology import Topology
from lowrank_core.errors import LowRankError
from lowrank_core.links.repair import reconcile_buffers
from lowrank_core.planning.selection import Describer, distinct_parameters
from lowrank_core.spans import Span

from .builder import build_layout, persistent_buffers, whole_gradients
from .shard import Layout, Shard


def unsharded_layout(
    model: nn.Module,
    trained: Collection[Tensor],
    topology: Topology,
    name: str,
    syncing: Callable[[], bool],
    passes: int = 1,
) -> Layout:
    """The ranks of a node each update an even share of every weight, and then gather the rest from each other.

    `syncing` says whether the backward pass that is under way is outside `no_sync`.
    """
    names = {param: names for names, param in distinct_parameters(model)}
    with on_every_rank():
        for param, (path, *_) in names.items():
            if param.is_meta:
                raise LowRankError(f"{path} is on the meta device. Materialize and initialize the model first.")
            if param in trained and not can_carry(topology.fast, param.device):
                raise LowRankError(
                    f"{path} is on {param.device}, which the process group cannot send from. Move the model to this "
                    "rank's device first."
                )
    # A weight in another memory format, such as channels_last, is updated in a contiguous copy.
    strided: list[Tensor] = [param for param in names if not param.is_contiguous()]
    copies = {param: torch.empty_like(param, memory_format=torch.contiguous_format) for param in strided}
    describe, shards = Describer(model), []
    for param in names:
        span = topology.share(param.numel())
        weight = partial(_flat, copies.get(param, param), span)
        shards.append(Shard(describe(names[param], param.shape), param, span, weight, span))
    require_agreement({f"parameter {s.name}": [s.info.shape, str(s.param.dtype), s.param in trained] for s in shards})

    taken = [shard for shard in shards if shard.param in trained]
    largest = max((shard.param for shard in taken or shards), key=Tensor.numel)
    reconcile_in_node(list(names), topology, largest.device)  # Between nodes, the engine compares each rank's share.
    reconcile_buffers(list(persistent_buffers(model).values()), topology, largest.device)
    gradients = whole_gradients(taken, {shard.name: shard.param.dtype for shard in taken}, topology, largest.device)
    gradients.follow_no_sync(lambda name: syncing())

    def fetch_weights() -> None:
        copy_each(list(copies.values()), [param.detach() for param in copies])

    def weights_changed(frozen_too: bool) -> None:
        changed = [shard.param for shard in (shards if frozen_too else taken)]
        share_weights([_flat(copies.get(param, param)) for param in changed], topology.fast)
        copy_each([param.detach() for param in copies], list(copies.values()))

    def set_grad(shard: Shard, values: Tensor) -> None:
        whole = shard.param.new_empty(shard.info.numel)
        shard.weight_span.of(whole).copy_(values)
        share_weights([whole], topology.fast)
        shard.param.grad = whole.view_as(shard.param)

    laid_out = _signature(model)
    layout = build_layout(
        model,
        shards,
        gradients,
        topology,
        largest.device,
        largest.dtype,
        passes=passes,
        name=name,
        is_current=lambda: _signature(model) == laid_out,
        fetch_weights=fetch_weights,
        weights_changed=weights_changed,
        set_grad=set_grad,
    )
    for shard in taken:
        layout.patches.keep(gradients.take_from(shard.param, shard.info))
    return layout


def _signature(model: nn.Module) -> list[tuple[object, ...]]:
    return [(id(param), param.shape, param.stride(), param.dtype, param.device) for param in model.parameters()]


def _flat(param: Tensor, span: Span | None = None) -> Tensor:
    flat = param.detach().view(-1)
    return flat if span is None else span.of(flat)
