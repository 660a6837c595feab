"""`wrap`, and the optimizer that it returns."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.topology import from_node_size
from lowrank_core.devices import has_streams, make_current, upload
from lowrank_core.engine.engine import is_finite
from lowrank_core.layout.shard import Layout
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.optimizer import LowRankOptimizer

from . import _torch, ddp, distributed_checkpoint, gradient_tools
from .fsdp1 import FlatModel
from .fsdp2 import fsdp2_layout, reshard


def wrap(
    model: nn.Module, params: Iterable[Any] | None = None, *, register_hook: bool = True, **settings: Any
) -> "WrappedOptimizer":
    """Take over the gradient traffic of `model`, and return its optimizer. Every rank calls this.

    Call it after sharding and initializing the model. An earlier optimizer of the model is detached. `params` are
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
    silence: ddp.Silence | None = None
    _overflowed = False

    def attach(self, model: nn.Module, register_hook: bool = True) -> None:
        with on_every_rank():
            _check_timing(model)
        self._model, self._registers_hook = model, register_hook
        self.bind(model, self._lay_out)
        self._registers_hook = True

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the coming step, and return the averaged gradient's norm. Collective; call it after backward."""
        if norm_type != 2:
            raise LowRankError(f"Gradients can be clipped by their 2-norm only, not by norm_type={norm_type}.")
        layout = self.engine.layout
        if self._overflowed and self.engine.pending is None:  # A GradScaler has already had this step skipped.
            return upload(self.stats.grad_norm, layout.dtype, layout.device)
        self._max_norm = min(float(max_norm), self._max_norm or float("inf"))
        return upload(self._prepare().unscaled_norm, layout.dtype, layout.device)

    def unscale(self, inverse_scale: float) -> bool:
        """For a GradScaler. Returns whether any rank's gradient overflowed."""
        self._loss_scale = 1 / inverse_scale
        self._overflowed = not is_finite(self._prepare().unscaled_norm)
        if self._overflowed:
            self._commit()  # Counts the skip, since the scaler will not call step.
        return self._overflowed

    def _lay_out(self, trained: Collection[Tensor]) -> Layout:
        model, node_size = self._model, self.settings.node_size
        self._kind = kind = _kind(model)
        require_agreement({"the way that the model is sharded": kind})
        if kind == "fsdp2":
            reshard(model)
            layout = replace(fsdp2_layout(model, trained, node_size), reshard=partial(reshard, model))
        elif kind == "fsdp1":
            self.flat_model = FlatModel(model, trained, node_size)
            layout = self.flat_model.layout
            if self._registers_hook:
                self.flat_model.register(self)
            layout.patches.replace(model, "clip_grad_norm_", self.clip_grad_norm_)
        else:
            with on_every_rank():
                _refuse_tensor_parallelism_alone(model)
                self.silence = silence = self.silence or ddp.Silence(model)
            # Checkpoints name parameters without DDP's "module.".
            model = next((module.module for module in model.modules() if module in silence.ddps), model)
            name = "DDP" if silence.ddps else "a plain module"
            layout = unsharded_layout(model, trained, from_node_size(node_size), name, lambda: silence.is_syncing)
            silence.patch(layout.patches)
        layout.patches.before_forward(model, self._before_forward)
        return layout

    def _patch_libraries(self) -> None:
        super()._patch_libraries()
        gradient_tools.redirect()
        ddp.redirect()
        distributed_checkpoint.redirect()

    def _forget_step(self) -> None:
        super()._forget_step()
        if self.flat_model is not None:
            self.flat_model.zero_grad()

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        """Nothing depends on it, so it stays out of a compiled graph: the step sees where a pass ends too, if later."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self.stats.steps == 0 and _kind(self._model) != self._kind:
            raise LowRankError("The model was sharded after fsdp_lowrank.wrap. Call wrap last.")
        if self.flat_model is not None:
            self.flat_model.require_hook()
        self.engine.before_forward()


def use_device_of(model: nn.Module) -> None:
    """Make the model's device the current one, which a script need not have done. Call it before any collective.

    FSDP knows the device also when it keeps the weights in host memory.
    """
    devices = [_torch.fsdp2_device_and_dtype(group)[0] for group in _torch.fsdp2_groups(model)]
    devices += [unit.device for unit in _torch.fsdp1_units(model)]
    devices += [param.device for param in model.parameters()]
    make_current(next(filter(has_streams, devices), torch.device("cpu")))


def is_deepspeed_engine(model: nn.Module) -> bool:
    return type(model).__module__.startswith(("deepspeed", "ds_lowrank"))


def _kind(model: nn.Module) -> str:
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return "fsdp2"
    return "fsdp1" if FullyShardedDataParallel.fsdp_modules(model) else "unsharded"


def _check_timing(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        if param.grad is not None:
            raise LowRankError(
                f"{name} already has a gradient. Call wrap before the first backward pass, or after model.zero_grad()."
            )
        if hasattr(param, "ds_id") or is_deepspeed_engine(model):
            raise LowRankError(
                "DeepSpeed manages this model. Import ds_lowrank and name LowRankAdam in its config instead."
            )


def _refuse_tensor_parallelism_alone(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        if isinstance(param, DTensor):
            raise LowRankError(
                f"{name} is a DTensor, and the model is not under FSDP2. For tensor parallelism, call fully_shard too, "
                "with a mesh of (replicate, shard); the second may have size 1."
            )
