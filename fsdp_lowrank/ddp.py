"""Keeps `DistributedDataParallel` from communicating, while its `no_sync` keeps its meaning."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from lowrank_core import LowRankError
from lowrank_core.comm.collectives import world_size
from lowrank_core.patches import Patches

from . import _torch


class SilentDDP:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        if dist.get_world_size(ddp.process_group) != world_size():
            raise LowRankError("DDP covers only some of the ranks. Tensor and pipeline parallelism are not supported.")
        try:  # A second lock, for libraries that drive DDP's reducer themselves. DDP has no way to remove it.
            ddp.register_comm_hook(None, noop_hook)
        except RuntimeError:
            raise LowRankError(
                "The model already has a communication hook. Remove it: lowrank does the communication."
            ) from None
        self.ddp = ddp
        self._syncing = True

    def is_syncing(self) -> bool:
        """As for DDP, that is decided by the forward pass."""
        return self._syncing

    def patch(self, patches: Patches) -> None:
        _torch.ddp_around_own_work(self.ddp, self._as_under_no_sync, patches)
        patches.replace(self.ddp, "require_forward_param_sync", False)
        patches.replace(self.ddp, "join_hook", _refuse_join)

    @torch.compiler.disable
    def _as_under_no_sync(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._syncing = self.ddp.require_backward_grad_sync
        with self.ddp.no_sync():
            return stock(*args, **kwargs)


def _refuse_join(**options: Any) -> NoReturn:
    raise LowRankError(
        "lowrank cannot work with DDP's join(): a rank that has run out of data would miss the others' steps. Call "
        "optimizer.step() equally often on every rank. A rank with no data left may call it with no backward pass."
    )
