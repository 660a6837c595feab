"""What a run is, and the dense optimizers that everything is compared with. One process stands for all workers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .workload import RECIPES, Groups, Workload

LossOf = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Run:
    workload: Workload
    contestant: str
    lr: float
    embedding_lr: float
    """The rate of embeddings, head and vectors."""
    rule: str = "adam"
    bits: float | None = None
    """The budget, for each parameter and step. None is lowrank's default."""
    momentum: float | None = None
    """Adam's β1, Muon's momentum or DiLoCo's outer one. None is the recipe's or the optimizer's own."""
    outer_lr: float | None = None
    settings: str = "{}"
    """More of lowrank's settings, as JSON."""
    seed: int = 0
    bf16: bool = True
    """Whether the model runs under autocast."""


def dense_optimizers(groups: Groups, rule: str, momentum: float | None) -> list[torch.optim.Optimizer]:
    """torch's AdamW, or its Muon for the hidden matrices beside AdamW for the rest."""
    if rule == "adam":
        for group in groups:
            group["betas"] = (group["betas"][0] if momentum is None else momentum, group["betas"][1])
        return [torch.optim.AdamW(groups, fused=True)]
    hidden, *rest = groups
    own = {} if momentum is None else {"momentum": momentum}
    return [StackedMuon([hidden | own], adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, fused=True)]


class StackedMuon(torch.optim.Muon):
    """torch's Muon takes only matrices, so it gets each expert of a stack as one."""

    def __init__(self, groups: Groups, adjust_lr_fn: str) -> None:
        (group,) = groups
        self._matrices = {param: list(param.detach().view(-1, *param.shape[-2:])) for param in group["params"]}
        matrices = [matrix for stack in self._matrices.values() for matrix in stack]
        super().__init__([group | {"params": matrices}], adjust_lr_fn=adjust_lr_fn)

    def step(self) -> None:  # type: ignore[override]
        for param, matrices in self._matrices.items():
            assert param.grad is not None
            for matrix, gradient in zip(matrices, param.grad.view(-1, *param.shape[-2:])):
                matrix.grad = gradient
        super().step()


class Contestant:
    """A dense all-reduce of fp32 gradients, and the base of the others."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        self.model, self.run = model, run
        self.max_grad_norm = RECIPES[run.workload.recipe].max_grad_norm
        self.bytes_sent, self.steps = 0.0, 0
        self.optimizers = self.make_optimizers(groups)

    def make_optimizers(self, groups: Groups) -> list[torch.optim.Optimizer]:
        return dense_optimizers(groups, self.run.rule, self.run.momentum)

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.steps += 1
        loss_of(batch).backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        with torch.no_grad():
            self.exchange()
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def exchange(self) -> None:
        """Replace each gradient with what arrives of it."""
        self.bytes_sent += sum(param.nbytes for param in self.model.parameters())
