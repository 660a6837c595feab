"""The layout of a model that every rank holds whole: a single process, DDP, and ZeRO stages 0 to 2."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from lowrank_core.comm.collectives import world
from lowrank_core.comm.replicas import reconcile
from lowrank_core.comm.topology import Topology
from lowrank_core.errors import LowRankError, on_every_rank, require_agreement
from lowrank_core.planning.selection import Describer, distinct_parameters
from lowrank_core.spans import Span

from .gradients import Collector, share_weights
from .shard import Layout, Shard, persistent_buffers


def take_gradients(
    param: Tensor, collector: Collector, index: int, local: Callable[[Tensor], Tensor] = Tensor.detach
) -> torch.utils.hooks.RemovableHandle:
    """Hand each gradient to the collector as soon as it is ready. The framework then has nothing to reduce."""

    def take(param: Tensor) -> None:
        if param.grad is not None:
            gradient, param.grad = param.grad, None
            collector.add(index, local(gradient))

    return param.register_post_accumulate_grad_hook(take)


def _flat(param: Tensor, span: Span | None = None) -> Tensor:
    flat = param.detach().view(-1)
    return flat if span is None else span.of(flat)


def unsharded_layout(model: nn.Module, trained: Collection[Tensor], topology: Topology) -> Layout:
    """The ranks of a node each update an even share of every weight, and then gather the rest from each other."""
    names = {param: names for names, param in distinct_parameters(model)}
    with on_every_rank():
        for param, (name, *_) in names.items():
            if param.is_meta:
                raise LowRankError(f"{name} is on the meta device. Materialize and initialize the model first.")
            if not param.is_contiguous():
                param.data = param.data.contiguous()
    describe = Describer(model)
    infos = {param: describe(names[param], param.shape) for param in names}
    require_agreement({f"parameter {info.name}": [info.shape, str(p.dtype), p in trained] for p, info in infos.items()})
    reconcile([*map(_flat, names), *persistent_buffers(model).values()], world())

    params = [param for param in names if param in trained]
    device = (params or list(names))[0].device
    collector = Collector([p.numel() for p in params], [p.dtype for p in params], topology.fast, device)
    hooks = [take_gradients(param, collector, index) for index, param in enumerate(params)]
    indices, shards = {param: index for index, param in enumerate(params)}, []
    for param, info in infos.items():
        span = topology.share(param.numel())
        gradient = partial(collector.gradient, indices.get(param, -1))
        shards.append(Shard(info, param, span, partial(_flat, param, span), span, gradient))
    return Layout(
        shards,
        topology,
        device,
        element_size=max(params or names, key=Tensor.numel).element_size(),
        buffers=partial(persistent_buffers, model),
        collector=collector,
        weights_changed=lambda frozen_too: share_weights([*map(_flat, names if frozen_too else params)], topology.fast),
        hooks=hooks,
    )
