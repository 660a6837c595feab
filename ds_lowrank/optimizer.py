"""LowRankAdam: the core's optimizer, with the loss scaling and the attributes that a DeepSpeed engine expects."""

from collections.abc import Callable, Iterable
from typing import Any

from lowrank_core.deepspeed_params import without_adam_keys
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.patches import LIBRARY_PATCHES

from . import _huggingface, weights_api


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
        self.engine.expect_loss_scale(self.cur_scale)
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        self._loss_scale = self.cur_scale
        loss = super().step(closure)
        if self.loss_scaler:
            self.loss_scaler.update_scale(self.step_was_skipped)
            self.engine.expect_loss_scale(self.cur_scale)
        return loss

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
