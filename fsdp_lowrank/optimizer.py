"""`wrap`, and the optimizer that it returns."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lowrank_core import LowRankError
from lowrank_core._torch import scale_each
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.collectives import Group
from lowrank_core.comm.topology import from_node_size
from lowrank_core.devices import has_streams, make_current, upload
from lowrank_core.engine.engine import is_finite
from lowrank_core.layout.shard import Layout
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.watch import parameters_of

from . import _torch, ddp, distributed_checkpoint, gradient_tools, pipeline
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
    stages: Group = None
    """If the model is a stage of a pipeline, a rank of each stage."""
    _overflowed = _is_unscaled = False
    _unscaled_for: Sequence[torch.optim.Optimizer] = ()
    _unscaled_at = -1

    def attach(self, model: nn.Module, register_hook: bool = True) -> None:
        with on_every_rank():
            _check_timing(model)
        self._model, self._registers_hook = model, register_hook
        self.bind(model, self._lay_out)
        self._registers_hook = True

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip `.grad` by the averaged gradient's norm, and return that norm. Collective; call it after backward."""
        if norm_type != 2:
            raise LowRankError(f"The averaged gradient has only its 2-norm, and none for norm_type={norm_type}.")
        layout, norm = self.engine.layout, self.stats.grad_norm
        if not self._drops.has_ended_step(self.engine) and not (self._overflowed and self.engine.pending is None):
            self._max_norm = float(max_norm) if 0 < max_norm < math.inf else None
            averages = self._prepare()
            norm, self._max_norm = averages.norm, None
            self.engine.clip(averages)
        return upload(norm, layout.dtype, layout.device)

    def unscale(self, asker: torch.optim.Optimizer, inverse_scale: float) -> bool:
        """For a GradScaler, which asks once for each of the script's optimizers. Return whether any rank overflowed."""
        if asker in self._unscaled_for or self._unscaled_at != self.engine.arrivals:
            self._unscaled_for, self._unscaled_at = [], self.engine.arrivals
            self._is_unscaled = self._overflowed = False
        self._unscaled_for = [*self._unscaled_for, asker]
        self._unscale_once(inverse_scale)
        return self._overflowed

    def _unscale_once(self, inverse_scale: float) -> None:
        """For a fused optimizer, a GradScaler only looks for an overflow, with a scale of 1."""
        if self._is_unscaled or self._overflowed:
            return
        self._loss_scale, self._is_unscaled = 1 / inverse_scale, inverse_scale != 1
        averages = self._prepare()
        self._overflowed = not is_finite(averages.norm)
        if self._overflowed:
            self._commit()  # It counts the skip, since the scaler will not call step.
        elif not averages.vote.intent.commits:
            self.engine.unscale(averages)
            scale_each([param.grad for param in self.binding.own.names if param.grad is not None], inverse_scale)
            self._loss_scale = None

    def _lay_out(self, trained: Collection[Tensor]) -> Layout:
        model, node_size = self._model, self.settings.node_size
        self._kind = kind = _kind(model)
        require_agreement({"the way that the model is sharded": kind})
        if self.stages is not None and (kind != "fsdp2" or self.settings.store):
            raise LowRankError(f"{pipeline.FIX} It cannot work at a site.")
        if kind == "fsdp2":
            reshard(model)
            layout = fsdp2_layout(model, trained, node_size, self.stages)
        elif kind == "fsdp1":
            self.flat_model = FlatModel(model, trained, node_size, self.flat_model)
            layout = self.flat_model.layout
            if self._registers_hook:
                self.flat_model.register(self)
            layout.patches.around(model, "clip_grad_norm_")(self._clip_for_fsdp1)
        else:
            with on_every_rank():
                _refuse_tensor_parallelism_alone(model)
                self.silence = silence = self.silence or ddp.Silence(model, parameters_of(self))
            model, topology = silence.inner_module(model), from_node_size(node_size)
            layout = unsharded_layout(
                model,
                trained,
                topology,
                ignored=silence.ignored_names(model),
                broadcasts_buffers=any(each.broadcast_buffers for each in silence.ddps),
                name="DDP" if silence.ddps else "a plain module",
                is_saved_by_one_rank=topology.node_size > 1,
            )
            silence.patch(layout)
        layout.patches.before_forward(model, self._before_forward)
        return layout

    def _clip_for_fsdp1(self, stock: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return self.clip_grad_norm_(max_norm) if float(norm_type) == 2 else stock(max_norm, norm_type)

    def _patch_libraries(self) -> None:
        super()._patch_libraries()
        gradient_tools.redirect()
        ddp.redirect()
        distributed_checkpoint.redirect()

    def _forget_step(self) -> None:
        super()._forget_step()
        if self.silence is not None:
            self.silence.step_ended()

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        """Nothing depends on it, so it stays out of a compiled graph: the step sees where a pass ends too, if later."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self.stats.steps == 0 and _kind(self._model) != self._kind:
            raise LowRankError("The model was sharded after fsdp_lowrank.wrap. Call wrap last.")
        if self.flat_model is not None:
            self.flat_model.require_hook()
        self.before_forward()
        if self.flat_model is not None:
            self.flat_model.gradients.follow_edits()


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
