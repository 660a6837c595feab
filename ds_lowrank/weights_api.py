"""DeepSpeed's functions for reading and editing what ZeRO holds, where lowrank holds it instead."""

import weakref
from functools import partial
from typing import Any, NoReturn, cast

from torch import Tensor

from lowrank_core import LowRankError, watch
from lowrank_core.comm.groups import shared_peers
from lowrank_core.comm.topology import Topology, consecutive_nodes
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.layout.taken import TakenGradients
from lowrank_core.links.repair import reconcile
from lowrank_core.patches import LIBRARY_PATCHES

from . import _deepspeed
from .stage3 import is_partitioned_in_nodes


def redirect() -> None:
    if LIBRARY_PATCHES.is_first("DeepSpeed's functions for weights"):
        _deepspeed.around_gathered_parameters(_before_an_edit, _send_to_other_nodes, LIBRARY_PATCHES)


def _before_an_edit(params: list[Tensor], modifier_rank: int) -> int:
    """DeepSpeed takes the weights from this rank of each node."""
    for optimizer in watch.training(params):
        optimizer.engine.strategy.before_weights_are_loaded()
    in_nodes = list(filter(is_partitioned_in_nodes, params))
    return modifier_rank % _deepspeed.partition_group_of(in_nodes[0]).size() if in_nodes else modifier_rank


def _send_to_other_nodes(params: list[Tensor], modifier_rank: int) -> None:
    """Only weights whose checksums differ cross the link."""
    if in_nodes := list(filter(is_partitioned_in_nodes, params)):
        node_size = _deepspeed.partition_group_of(in_nodes[0]).size()
        topology = Topology(None, *shared_peers(consecutive_nodes(node_size)))
        partitions = [_deepspeed.partition(param)[: _deepspeed.held_length(param)] for param in in_nodes]
        purpose = "an edit under GatheredParameters"
        reconcile(partitions, topology, partitions[0].device, purpose, source=modifier_rank // node_size)


def answer_safe_functions(optimizer: Any, layout: Layout) -> None:
    """`safe_get_full_grad` gives the node's mean, and `safe_set_full_grad` replaces it. Collective in the node."""
    reference = weakref.ref(optimizer)
    in_place_of: dict[Tensor, list[Shard]] = {}
    for shard in layout.shards:
        in_place_of.setdefault(shard.param, []).append(shard)

    def get_gradient(shard: Shard) -> Tensor | None:
        """Other ranks may be asking for other experts."""
        engine = cast(Any, reference()).engine
        if shard.name not in engine.roles or engine.pending is None:
            return None
        return [engine.node_gradient(each) for each in in_place_of[shard.param]][shard.member]

    def set_gradient(shard: Shard, value: Tensor) -> None:
        if get_gradient(shard) is None:
            raise LowRankError(
                f"{shard.name} has no gradient to set. Call safe_set_full_grad between backward and step."
            )
        if isinstance(layout.gradients, TakenGradients):
            share = shard.gradient_span.of(value.detach().reshape(-1))
            layout.gradients.replace(shard.name, share.to(layout.device, layout.dtype, copy=True))
        else:
            shard.param.grad = value.detach().to(layout.device, shard.param.grad_dtype, copy=True)

    for shard in (shard for shard in layout.shards if not shard.is_elsewhere):
        get, put = partial(get_gradient, shard), partial(set_gradient, shard)
        _deepspeed.answer_safe_functions(shard.param, get, put, _refuse, layout.patches)


def _refuse(*arguments: Any) -> NoReturn:
    raise LowRankError(
        "Of DeepSpeed's safe_get_* and safe_set_*, only safe_get_full_grad and safe_set_full_grad work with "
        "LowRankAdam. Read and edit the weights themselves, under ZeRO-3 inside deepspeed.zero.GatheredParameters, and "
        "the moments in optimizer.state."
    )
