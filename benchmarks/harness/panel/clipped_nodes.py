"""The step of a contestant that has no engine, and compresses each node's gradient itself."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from lowrank_core.method.clipping import clip_factor

from .contestant import Contestant, LossOf


class ClippedNodes(Contestant, ABC):
    """It is told the exact norm of the mean gradient."""

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.steps += 1
        gradients = self.gradients_by_node(loss_of, batch)
        norm = nn.utils.get_total_norm([by_node.mean(0) for by_node in gradients.values()])
        with torch.no_grad():
            self.exchange(gradients, clip_factor(float(norm), self.max_grad_norm))
        self.step_optimizers()

    @abstractmethod
    def exchange(self, gradients: dict[Tensor, Tensor], factor: float) -> None:
        """Send the gradients times `factor`. Set each parameter's `.grad` to what arrives, or step it here."""
