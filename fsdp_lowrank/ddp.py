"""Keeps `DistributedDataParallel` from communicating, while its `no_sync` keeps its meaning."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lowrank_core import LowRankError, watch
from lowrank_core.comm.collectives import world_size
from lowrank_core.layout.shard import Layout
from lowrank_core.patches import LIBRARY_PATCHES, Patches

from . import _torch


class Silence:
    """Of every DDP around one model: one that is there, one that comes later, or the one inside torch's `replicate`."""

    def __init__(self, model: nn.Module) -> None:
        self.ddps = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self.is_syncing = True
        """As for DDP, that is decided by the forward pass."""
        for ddp in self.ddps:
            _check(ddp)

    def patch(self, patches: Patches) -> None:
        for ddp in self.ddps:
            _torch.ddp_stop_reducing(ddp, patches)

    def add(self, ddp: DistributedDataParallel, layout: Layout) -> None:
        _check(ddp)
        if {param for param in ddp.parameters() if param.requires_grad} - {shard.param for shard in layout.shards}:
            raise LowRankError(
                "lowrank's model is only a part of the one that is in DDP, and cannot silence DDP for that part alone. "
                "Pass wrap the DDP module."
            )
        self.ddps.append(ddp)
        _torch.ddp_stop_reducing(ddp, layout.patches)


def redirect() -> None:
    """The class is patched and not its objects, so that a copy of one is an ordinary DDP."""
    if LIBRARY_PATCHES.is_first("DDP"):
        _torch.ddp_around_own_work(_before_forward, _as_under_no_sync, LIBRARY_PATCHES)
        LIBRARY_PATCHES.around(DistributedDataParallel, "join_hook")(_refuse_join)


def _check(ddp: DistributedDataParallel) -> None:
    if dist.get_world_size(ddp.process_group) != world_size():
        raise LowRankError(
            "DDP covers only some of the ranks. Pipeline parallelism is not supported, and tensor parallelism needs "
            "fully_shard."
        )
    if _torch.ddp_has_comm_hook(ddp):
        raise LowRankError("The model already has a communication hook. Remove it: lowrank does the communication.")


def _silencer(ddp: DistributedDataParallel) -> Any:
    return next((each for each in watch.ATTACHED if getattr(each, "silence", None) and ddp in each.silence.ddps), None)


@torch.compiler.disable
def _before_forward(stock: Callable[..., Any], ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        for each in watch.training(ddp.parameters()) if _silencer(ddp) is None else ():
            if getattr(each, "silence", None):
                each.silence.add(ddp, each.engine.layout)
        if optimizer := _silencer(ddp):
            optimizer.silence.is_syncing = ddp.require_backward_grad_sync
            optimizer.engine.backward_ended()
    return _as_under_no_sync(stock, ddp, *args, **kwargs)


@torch.compiler.disable
def _as_under_no_sync(stock: Callable[..., Any], ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if _silencer(ddp) is None:
        return stock(ddp, *args, **kwargs)
    static_graph, ddp.static_graph, ddp.require_forward_param_sync = ddp.static_graph, False, False
    try:
        with ddp.no_sync():
            return stock(ddp, *args, **kwargs)
    finally:
        ddp.static_graph = static_graph


def _refuse_join(stock: Callable[..., Any], ddp: DistributedDataParallel, **options: Any) -> Any:
    if _silencer(ddp) is None:
        return stock(ddp, **options)
    raise LowRankError(
        "lowrank cannot work with DDP's join(): a rank that has run out of data would miss the others' steps. Call "
        "optimizer.step() equally often on every rank. A rank with no data left may call it with no backward pass."
    )
