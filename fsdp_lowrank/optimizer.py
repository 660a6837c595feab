"""`wrap`, and the optimizer that it returns."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.collectives import send_from
from lowrank_core.comm.topology import from_node_size
from lowrank_core.devices import has_streams, upload
from lowrank_core.engine.engine import is_finite
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.stats import innermost

from . import _huggingface, _torch
from .ddp import SilentDDP
from .fsdp1 import FlatModel
from .fsdp2 import as_stock_norm, fsdp2_layout, reshard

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
    use_device_of(model)
    with on_every_rank():
        optimizer = WrappedOptimizer(model.parameters() if params is None else params, **settings)
    optimizer.attach(model, register_hook)
    return optimizer


class WrappedOptimizer(LowRankOptimizer):
    flat_model: FlatModel | None = None
    _overflowed = False

    def attach(self, model: nn.Module, register_hook: bool = True) -> None:
        with on_every_rank():
            kind = _kind(model)
            _check_timing(model, kind)
            self._ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
            silent = None if self._ddp is None else SilentDDP(self._ddp)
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
            layout.patches.replace(model, "clip_grad_norm_", self.clip_grad_norm_)
        elif silent is None:
            layout = unsharded_layout(model, self.trained, from_node_size(node_size))
        else:
            model = silent.ddp.module
            layout = unsharded_layout(model, self.trained, from_node_size(node_size), silent.is_syncing)
        if silent is not None:
            silent.patch(layout.patches)
        self.bind(layout)
        self._model, self._kind = model, kind
        _wrapped.update(model.modules())
        _optimizers.add(self)
        _torch.redirect_clipping(_clip)
        _torch.redirect_unscaling(_unscale)
        _huggingface.redirect(_clip)
        layout.patches.keep(model.register_forward_pre_hook(self._before_forward, prepend=True))
        for module in (model,) if self._ddp is None else (model, self._ddp):
            layout.patches.around(module, "zero_grad")(self._zero_both)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the coming step, and return the averaged gradient's norm. Collective; call it after backward."""
        if norm_type != 2:
            raise LowRankError(f"Gradients can be clipped by their 2-norm only, not by norm_type={norm_type}.")
        layout = self.engine.layout
        if self._overflowed and self.engine.pending is None:  # A GradScaler has already had this step skipped.
            return upload(self.stats.grad_norm, layout.dtype, layout.device)
        self._max_norm = min(float(max_norm), self._max_norm or float("inf"))
        return upload(self._prepare(), layout.dtype, layout.device)

    def unscale(self, inverse_scale: float) -> bool:
        """For a GradScaler. Returns whether any rank's gradient overflowed."""
        self._loss_scale = 1 / inverse_scale
        self._overflowed = not is_finite(self._prepare())
        if self._overflowed:
            self._commit()  # Counts the skip, since the scaler will not call step.
        return self._overflowed

    def _forget_step(self) -> None:
        super()._forget_step()
        if self.flat_model is not None:
            self.flat_model.zero_grad()

    def _zero_both(self, zero_model: Callable[..., None], set_to_none: bool = True) -> None:
        zero_model(set_to_none)
        self.zero_grad()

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
        self.engine.backward_ended()


def use_device_of(model: nn.Module) -> None:
    """Before the first collective."""
    if device := next((param.device for param in model.parameters() if has_streams(param.device)), None):
        send_from(device)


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


def _clip(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor | None:
    given = {param for param in parameters if param.requires_grad}
    for optimizer in _optimizers:
        if given & optimizer.trained.keys():
            if given != optimizer.trained.keys():
                raise LowRankError(
                    "clip_grad_norm_ was given other parameters than lowrank's optimizer has, and only the norm of all "
                    "of those is known. Pass exactly those, or call optimizer.clip_grad_norm_(max_norm)."
                )
            return as_stock_norm(optimizer.clip_grad_norm_(max_norm, norm_type), next(iter(given)))
    return None


def _unscale(optimizer: torch.optim.Optimizer, inverse_scale: Tensor) -> bool | None:
    if not isinstance(innermost(optimizer), WrappedOptimizer):
        return None
    layer: Any = optimizer
    while not hasattr(layer, "unscale"):
        layer = layer.optimizer
    return layer.unscale(float(inverse_scale))
