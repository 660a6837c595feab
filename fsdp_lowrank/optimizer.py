"""`wrap`, and the optimizer that it returns."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lowrank_core import LowRankError
from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import from_node_size
from lowrank_core.engine.engine import is_finite
from lowrank_core.errors import on_every_rank, require_agreement
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.optimizer import LowRankOptimizer

from . import _huggingface, _torch
from .fsdp1 import FlatModel
from .fsdp2 import fsdp2_layout, reshard

_wrapped: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_optimizers: "weakref.WeakSet[WrappedOptimizer]" = weakref.WeakSet()


def wrap(
    model: nn.Module, params: Iterable[Any] | None = None, *, register_hook: bool = True, **settings: Any
) -> "WrappedOptimizer":
    """Take over the gradient traffic of `model`, and return its optimizer. Every rank calls this.

    Call it once, after sharding and initializing the model, and before the first backward pass. `params` are
    parameters or parameter groups, as for AdamW; all of the model's by default. `settings` are in docs/settings.md.
    With FSDP1, `register_hook=False` leaves it to you to register `comm_hook`.
    """
    reshard(model)
    with on_every_rank():
        optimizer = WrappedOptimizer(model.parameters() if params is None else params, **settings)
    optimizer.attach(model, register_hook)
    return optimizer


class WrappedOptimizer(LowRankOptimizer):
    flat_model: FlatModel | None = None

    def attach(self, model: nn.Module, register_hook: bool = True) -> None:
        with on_every_rank():
            kind = _kind(model)
            _check_timing(model, kind)
            self._ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
            if self._ddp is not None:
                _silence(self._ddp)
        require_agreement({"the way that the model is sharded": kind})
        self.require_same_settings()
        node_size = self.settings.node_size
        if kind == "fsdp2":
            layout = fsdp2_layout(model, self.trained, node_size)
        elif kind == "fsdp1":
            self.flat_model = FlatModel(model, self.trained, node_size)
            layout = self.flat_model.layout
            if register_hook:
                self.flat_model.register(self)
            model.clip_grad_norm_ = self.clip_grad_norm_  # type: ignore[assignment]
        else:
            model = model if self._ddp is None else self._ddp.module
            layout = unsharded_layout(model, self.trained, from_node_size(node_size))
        self.bind(layout)
        self._model, self._kind = model, kind
        _wrapped.update(model.modules())
        _optimizers.add(self)
        _torch.redirect_clipping(_owns_gradient, _clip)
        _torch.redirect_unscaling(_unscale)
        _huggingface.redirect(_clip)
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        for module in filter(None, (model, self._ddp)):
            module.zero_grad = self._zero_both(module.zero_grad)  # type: ignore[method-assign, assignment]

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the coming step, and return the averaged gradient's norm. Collective; call it after backward."""
        if norm_type != 2:
            raise LowRankError(f"Gradients can be clipped by their 2-norm only, not by norm_type={norm_type}.")
        self._max_norm = min(float(max_norm), self._max_norm or float("inf"))
        return torch.tensor(self._average().norm / self._loss_scale)

    def unscale(self, inverse_scale: float) -> bool:
        """For a GradScaler. Returns whether any rank's gradient overflowed."""
        self._loss_scale = 1 / inverse_scale
        overflowed = not is_finite(self._average().norm * inverse_scale)
        if overflowed:
            self._apply()  # Counts the skip, since the scaler will not call step.
        return overflowed

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad()
        if self.flat_model is not None:
            self.flat_model.zero_grad()

    def _zero_both(self, zero_model: Callable[..., None]) -> Callable[..., None]:
        def zero_grad(set_to_none: bool = True) -> None:
            zero_model(set_to_none)
            self.zero_grad()

        return zero_grad

    @torch.compiler.disable
    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if model is not self._model or not torch.is_grad_enabled():
            return
        if self.stats.steps == 0 and (
            _kind(model) != self._kind or _torch.inside_ddp_forward() not in (None, self._ddp)
        ):
            raise LowRankError("The model was sharded, or put in DDP, after fsdp_lowrank.wrap. Call wrap last.")
        if self.flat_model is not None:
            self.flat_model.require_hook()
        if collector := self.engine.layout.collector:
            collector.end_pass()
        self._averages = None


def is_deepspeed_engine(model: nn.Module) -> bool:
    return type(model).__module__.startswith(("deepspeed", "ds_lowrank"))


def _kind(model: nn.Module) -> str:
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return "fsdp2"
    return "fsdp1" if FullyShardedDataParallel.fsdp_modules(model) else "unsharded"


def _check_timing(model: nn.Module, kind: str) -> None:
    if any(module in _wrapped for module in model.modules()):
        raise LowRankError("This model, or a part of it, is already wrapped. Call wrap once, and keep its optimizer.")
    for name, param in model.named_parameters():
        if param.grad is not None:
            raise LowRankError(f"{name} already has a gradient. Call wrap before the first backward pass.")
        if kind == "unsharded" and isinstance(param, DTensor):
            raise LowRankError(f"{name} is a DTensor. Tensor parallelism is not supported: shard with fully_shard.")
        if hasattr(param, "ds_id") or is_deepspeed_engine(model):
            raise LowRankError(
                "DeepSpeed manages this model. Import ds_lowrank and name LowRankAdam in its config instead."
            )


def _silence(ddp: DistributedDataParallel) -> None:
    """Keep DDP in no_sync for good. The hook is a second lock, for libraries that switch syncing back on."""
    if dist.get_world_size(ddp.process_group) != world_size():
        raise LowRankError("DDP covers only some of the ranks. Tensor and pipeline parallelism are not supported.")
    try:
        ddp.register_comm_hook(None, noop_hook)
    except RuntimeError:
        raise LowRankError(
            "The model already has a communication hook. Remove it: lowrank does the communication."
        ) from None
    ddp.require_backward_grad_sync = False


def _owns_gradient(gradient: Tensor) -> bool:
    return any(param.grad is gradient for optimizer in _optimizers for param in optimizer.trained)


def _clip(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor | None:
    given = {param for param in parameters if param.requires_grad}
    for optimizer in _optimizers:
        if given & optimizer.trained.keys():
            if given != optimizer.trained.keys():
                raise LowRankError(
                    "clip_grad_norm_ was given other parameters than lowrank's optimizer has, and only the norm of all "
                    "of those is known. Pass exactly those, or call optimizer.clip_grad_norm_(max_norm)."
                )
            return optimizer.clip_grad_norm_(max_norm, norm_type)
    return None


def _unscale(optimizer: torch.optim.Optimizer, inverse_scale: Tensor) -> bool | None:
    inner = getattr(optimizer, "optimizer", optimizer)
    return inner.unscale(float(inverse_scale)) if isinstance(inner, WrappedOptimizer) else None
