"""Keeps `DistributedDataParallel` from communicating, while its `no_sync` keeps its meaning."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowrank_core import LowRankError, watch
from lowrank_core.comm.collectives import world_size
from lowrank_core.layout.shard import Layout
from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.planning.selection import clean_name

from . import _torch


class Silence:
    """It covers every DDP around one optimizer's parameters: those that are there, and those that come later."""

    def __init__(self, model: nn.Module, params: Collection[Tensor]) -> None:
        ours = set(params)
        wrappers = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
        self.ddps = [ddp for ddp in wrappers if not ours.isdisjoint(ddp.parameters())]
        self.is_syncing = not self.ddps
        """As for DDP, that is decided by its forward pass. A pass that goes around DDP is not one of the step's."""
        for ddp in self.ddps:
            _check(ddp)

    def inner_module(self, model: nn.Module) -> nn.Module:
        """Checkpoints name parameters without DDP's "module."."""
        inside = [module for module in model.modules() if module in self.ddps]
        return inside[0].module if len(inside) == 1 else model

    def ignored_names(self, model: nn.Module) -> set[str]:
        """Return the names in `model` of the parameters and buffers that DDP was told to leave alone."""
        paths = {module: path for path, module in model.named_modules()}
        inside = [ddp for ddp in self.ddps if ddp.module in paths]
        return {clean_name(f"{paths[ddp.module]}.{name}") for ddp in inside for name in ddp.parameters_to_ignore}

    def patch(self, layout: Layout) -> None:
        layout.gradients.is_syncing = lambda name: self.is_syncing
        for ddp in self.ddps:
            _torch.ddp_stop_reducing(ddp, layout.patches)

    def add(self, ddp: DistributedDataParallel, layout: Layout) -> None:
        _check(ddp)
        if {param for param in ddp.parameters() if param.requires_grad} - {shard.param for shard in layout.shards}:
            raise LowRankError(
                "lowrank's model is only a part of the one that is in DDP, and cannot silence DDP for that part alone. "
                "Pass wrap the DDP module."
            )
        if ddp.parameters_to_ignore:
            raise LowRankError("This DDP ignores some parameters or buffers, and came after wrap. Call wrap last.")
        self.ddps.append(ddp)
        _torch.ddp_stop_reducing(ddp, layout.patches)

    def step_ended(self) -> None:
        self.is_syncing = not self.ddps


def redirect() -> None:
    """The class is patched and not its objects, so that a copy of one is an ordinary DDP."""
    if LIBRARY_PATCHES.is_first("DDP"):
        _torch.ddp_before_forward(_before_forward, LIBRARY_PATCHES)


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
    if torch.is_grad_enabled() and _silencer(ddp) is None:
        for each in watch.training(ddp.parameters()):
            if getattr(each, "silence", None):
                each.silence.add(ddp, each.engine.layout)
    optimizer = _silencer(ddp)
    if optimizer is None:
        return stock(ddp, *args, **kwargs)
    if _torch.ddp_is_joining(ddp):
        _torch.ddp_leave_join(ddp)
        raise LowRankError(
            "lowrank cannot work with DDP's join(): a rank that has run out of data would miss the others' steps. Call "
            "optimizer.step() equally often on every rank. A rank with no data left may call it with no backward pass."
        )
    if torch.is_grad_enabled():
        optimizer.before_forward()
        optimizer.silence.is_syncing = ddp.require_backward_grad_sync
    ddp.require_forward_param_sync = False  # The engine sends the buffers.
    with ddp.no_sync():
        return stock(ddp, *args, **kwargs)
