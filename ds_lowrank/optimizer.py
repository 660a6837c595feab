"""LowRankAdam: the core's optimizer, with the loss scaling and the attributes that a DeepSpeed engine expects."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.settings import without_adam_keys


def _keep_under_offload() -> None:
    """With offload in the config, Accelerate would swap the optimizer for DeepSpeed's dense CPU Adam."""
    module: Any = sys.modules.get("accelerate.accelerator")
    if (stock := getattr(module, "map_pytorch_optim_to_deepspeed", None)) and stock.__module__ != __name__:
        module.map_pytorch_optim_to_deepspeed = lambda given: given if isinstance(given, LowRankAdam) else stock(given)


class LowRankAdam(LowRankOptimizer):
    """Pass it to `deepspeed.initialize(optimizer=...)`, or name it in the config. Settings: docs/settings.md."""

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        super().__init__(params, **without_adam_keys(settings))
        _keep_under_offload()
        self.loss_scaler: Any = None
        """DeepSpeed's, once the engine is set up."""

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
            self.engine.expected_loss_scale = self.cur_scale
        return loss

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """The exchange finds the last micro-batch by itself."""

    def finalize_gradient_accumulation_boundary(self) -> None:
        """The step does."""
