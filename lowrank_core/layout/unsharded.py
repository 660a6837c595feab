"""The layout of a model that every rank holds whole: a single process, DDP, and ZeRO stages 0 to 2."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core._torch import copy_each
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.buckets import share_weights
from lowrank_core.comm.collectives import Group, can_carry
from lowrank_core.comm.replicas import reconcile_in_node
from lowrank_core.comm.topology import Topology
from lowrank_core.errors import LowRankError
from lowrank_core.links.repair import reconcile_buffers
from lowrank_core.planning.selection import Describer, clean_name, distinct_parameters
from lowrank_core.spans import Span

from .builder import build_layout, persistent_buffers, reduction_in_node
from .experts import Expert, with_all_experts
from .gradients import after_each_gradient, before_each_gradient
from .shard import Layout, Shard
from .taken import TakenGradients
from .visible import VisibleGradients


def unsharded_layout(
    model: nn.Module,
    trained: Collection[Tensor],
    topology: Topology,
    *,
    takes_gradients: bool = False,
    ignored: Collection[str] = (),
    broadcasts_buffers: bool = False,
    experts: Mapping[Tensor, Expert] = {},
    **options: Any,
) -> Layout:
    """The ranks of a node each update an even share of every weight, and then gather the rest from each other.

    `ignored` names the parameters and buffers that are each rank's own. `options` are further fields of `Layout`.
    """
    every = {param: list(map(clean_name, names)) for names, param in distinct_parameters(model)}
    names = {param: paths for param, paths in every.items() if not set(paths).intersection(ignored)}
    _check(names, trained, topology)
    # A weight in another memory format, such as channels_last, is updated in a contiguous copy.
    strided: list[Tensor] = [param for param in names if not param.is_contiguous()]
    copies = {param: torch.empty_like(param, memory_format=torch.contiguous_format) for param in strided}
    describe, shards = Describer(model), []
    for param in names:
        holders = experts[param].copies if param in experts else topology
        span, info = holders.share(param.numel()), describe(names[param], param.shape)
        weight, fill = partial(_flat, span, copies.get(param, param)), partial(_fill, span, holders.fast)
        shards.append(Shard(info, param, span, weight, span, partial(_flat, span), fill))
    shards = with_all_experts(shards, experts)
    facts = {f"parameter {s.name}": [s.info.shape, str(s.param.dtype), s.param in trained] for s in shards}
    require_agreement(facts, among=topology.holders)

    def common_buffers() -> dict[str, Tensor]:
        return {name: buffer for name, buffer in persistent_buffers(model).items() if name not in ignored}

    def signature() -> list[tuple[object, ...]]:
        buffers = common_buffers().values() if broadcasts_buffers else ()
        of_parameters = [(id(p), p.shape, p.stride(), p.dtype, p.device) for p in model.parameters()]
        return [*of_parameters, *((buffer.shape, buffer.dtype) for buffer in buffers)]

    def by_holders(params: Iterable[Tensor]) -> list[tuple[Topology, list[Tensor]]]:
        found: dict[Group, tuple[Topology, list[Tensor]]] = {}
        for param in params:
            holders = experts[param].copies if param in experts else topology
            found.setdefault(holders.fast, (holders, []))[1].append(param)
        return list(found.values())

    taken = [shard for shard in shards if shard.param in trained]
    largest = max((shard.param for shard in taken or shards), key=Tensor.numel)
    for holders, its_params in by_holders(names):  # Between nodes, the engine compares each rank's share.
        reconcile_in_node(its_params, holders, largest.device)
    reconcile_buffers(list(common_buffers().values()), topology, largest.device)
    reduction = reduction_in_node(taken, topology, largest.device, {p: each.copies.fast for p, each in experts.items()})
    params = {shard.name: torch.empty(0) if shard.is_elsewhere else shard.param for shard in taken}
    gradients = TakenGradients(*reduction) if takes_gradients else VisibleGradients(params, largest.device, *reduction)

    def fetch_weights() -> None:
        copy_each(list(copies.values()), [param.detach() for param in copies])

    def weights_changed(frozen_too: bool) -> None:
        for holders, changed in by_holders(param for param in names if frozen_too or param in trained):
            share_weights([copies.get(param, param).detach().view(-1) for param in changed], holders.fast)
        copy_each([param.detach() for param in copies], list(copies.values()))

    def hand_back(used: Sequence[Shard]) -> None:
        if topology.fast is not None:
            means = {shard: gradients.share_or_zeros(shard, largest.device) for shard in used}
            _hand_back(means, _with_sparse_gradients(model), topology.fast)

    laid_out = signature()
    options |= {"fetch_weights": fetch_weights, "weights_changed": weights_changed, "hand_back": hand_back}
    options |= {"is_current": lambda: signature() == laid_out}
    options |= {"own_parameters": {paths[0]: param for param, paths in every.items() if param not in names}}
    options |= {"broadcast_buffers": common_buffers if broadcasts_buffers else dict}
    layout = build_layout(model, shards, gradients, topology, largest.device, largest.dtype, **options)
    for shard in (shard for shard in taken if not shard.is_elsewhere):
        if isinstance(gradients, TakenGradients):
            layout.patches.keep(gradients.take_from(shard.param, shard.info))
        else:
            layout.patches.keep(before_each_gradient(shard.param, gradients.drop_spent))
            layout.patches.keep(after_each_gradient(shard.param, gradients.arrived, shard.name))
    return layout


def _check(names: dict[Any, list[str]], trained: Collection[Tensor], topology: Topology) -> None:
    with on_every_rank():
        for param, (path, *_) in names.items():
            if param.is_meta:
                raise LowRankError(f"{path} is on the meta device. Materialize and initialize the model first.")
            if param in trained and not can_carry(topology.fast, param.device):
                raise LowRankError(
                    f"{path} is on {param.device}, which the process group cannot send from. Move the model to this "
                    "rank's device first."
                )


def _flat(span: Span, tensor: Tensor) -> Tensor:
    return span.of(tensor.detach().reshape(-1))


def _fill(span: Span, group: Group, tensor: Tensor, values: Tensor) -> None:
    whole = tensor.new_empty(tensor.numel())
    span.of(whole).copy_(values)
    share_weights([whole], group)
    tensor.copy_(whole.view(tensor.shape))


def _hand_back(means: dict[Shard, Tensor], sparse: Collection[Tensor], group: Group) -> None:
    """Gather the node's mean into each `.grad`, in place where that is dense and contiguous."""
    wholes = []
    for shard, share in means.items():
        gradient = shard.param.grad
        if gradient is None or gradient.is_sparse or not gradient.is_contiguous():
            gradient = shard.param.new_empty(shard.info.shape)
        shard.gradient_span.of(gradient.view(-1)).copy_(share)
        wholes.append(gradient)
    share_weights([whole.view(-1) for whole in wholes], group)
    for shard, whole in zip(means, wholes):
        is_sparse = shard.param in sparse or (shard.param.grad is not None and shard.param.grad.is_sparse)
        shard.param.grad = whole.to_sparse(1) if is_sparse else whole


def _with_sparse_gradients(model: nn.Module) -> set[Tensor]:
    return {each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse}
