"""LowRankAdam: the core's optimizer, with the loss scaling and the attributes that a DeepSpeed engine expects."""

from collections.abc import Callable, Iterable
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.optimizer import LowRankOptimizer

# Keys of DeepSpeed's Adam. Those with a value here have no other that LowRankAdam could honour.
_ADAM_KEYS = {
    "torch_adam": None,
    "fp32_optimizer_states": None,
    "adam_w_mode": True,
    "bias_correction": True,
    "amsgrad": False,
}


class LowRankAdam(LowRankOptimizer):
    """Pass it to `deepspeed.initialize(optimizer=...)`, or name it in the config. Settings: docs/settings.md."""

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        for key, only in _ADAM_KEYS.items():
            if key in settings and settings.pop(key) != only and only is not None:
                raise LowRankError(
                    f"LowRankAdam works as AdamW does with {key!r} set to {str(only).lower()}. Remove the key."
                )
        super().__init__(params, **settings)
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
        return loss
