"""Parameters that DDP or FSDP was told to ignore. Each rank trains its own on its own `.grad`, and nothing is sent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .rules.adam import Adam
from .rules.rule import Hyperparameters, decay

STEP = "step"


class OwnParameters:
    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}
        self._states: dict[Tensor, dict[str, Tensor]] = {}

    def state_of(self, param: Tensor) -> dict[str, Tensor]:
        if param not in self._states:
            moments = {name: torch.zeros_like(param, memory_format=torch.contiguous_format) for name in Adam.moments}
            self._states[param] = {STEP: torch.zeros((), dtype=torch.float32, device="cpu")} | moments
        return self._states[param]

    def step(self, factor: float, groups: Sequence[Hyperparameters]) -> None:
        """Take a step of AdamW, on the gradients times `factor`."""
        for group in groups if self.names else ():
            for param in group["params"]:
                if param in self.names and param.grad is not None:
                    step, *moments = self.state_of(param).values()
                    direction = Adam().direction(param.grad * factor, moments, int(step.add_(1)), group)
                    param.mul_(decay(group)).sub_(direction, alpha=float(group["lr"]))
