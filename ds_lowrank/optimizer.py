"""LowRankAdam: the core's optimizer, with the loss scaling and the attributes that a DeepSpeed engine expects."""

from collections.abc import Iterable
from typing import Any

import torch

from lowrank_core.deepspeed_params import without_adam_keys
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.patches import LIBRARY_PATCHES

from . import _huggingface, weights_api


class InnerOptimizer(torch.optim.Optimizer):
    """Another face of a LowRankAdam, with no optimizer inside it."""

    def __init__(self, outer: "LowRankAdam") -> None:
        vars(self).update(vars(outer), lowrank=outer)
        for name in ("step", "zero_grad", "state_dict", "load_state_dict", "add_param_group", "set_bits"):
            setattr(self, name, getattr(outer, name))


class LowRankAdam(LowRankOptimizer):
    """Pass it to `deepspeed.initialize(optimizer=...)`, or name it in the config. Settings: docs/settings.md."""

    loss_scaler: Any = None
    """DeepSpeed's, once the engine is set up."""
    parameter_offload: Any
    """Under ZeRO-3, the gatherer of weights, by the name under which helpers for generation look for it."""
    _keeps_micro_batches = False

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        super().__init__(params, **without_adam_keys(settings))
        self._let_go_of_accelerate = LIBRARY_PATCHES.hold(self)
        _huggingface.keep_under_offload(LowRankAdam)

    def follow(self, loss_scaler: Any, partitions_gradients: bool) -> None:
        """For the engine, once it has bound this optimizer."""
        self.loss_scaler, self._keeps_micro_batches = loss_scaler, partitions_gradients
        self.engine.expected_loss_scale = self.cur_scale
        self._let_go_of_accelerate()

    def _patch_libraries(self) -> None:
        super()._patch_libraries()
        weights_api.redirect()

    @property
    def overflow(self) -> bool:
        return self.step_was_skipped

    @property
    def cur_scale(self) -> float:
        return self.loss_scaler.loss_scale if self.loss_scaler else 1.0

    loss_scale = cur_scale

    @property
    def optimizer(self) -> "InnerOptimizer":
        """ZeRO's optimizers have the script's inside them, and scripts look for its groups and its state there."""
        return InnerOptimizer(self)

    def _begin_commit(self, skips: bool = False) -> None:
        self._loss_scale = self.cur_scale
        super()._begin_commit(skips)
        if self.loss_scaler and self._is_a_step:
            self.loss_scaler.update_scale(self.step_was_skipped)
            self.engine.expected_loss_scale = self.cur_scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Under ZeRO-2 and 3 it changes nothing, as with stock's optimizers: only a step uses gradients up."""
        if not self._keeps_micro_batches:
            super().zero_grad()

    def get_lr(self) -> float:
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def refresh_fp32_params(self) -> None:
        """Master weights follow the model's by themselves."""

    def update_lp_params(self) -> None:
        """The step writes the model's weights."""

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """The engine asks DeepSpeed's."""

    def finalize_gradient_accumulation_boundary(self) -> None:
        """The step does."""
