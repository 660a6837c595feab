"""What a run is, and the dense optimizers that everything is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .soap import Soap
from .workload import RECIPES, Groups, Workload

LossOf = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Run:
    workload: Workload
    contestant: str
    lr: float
    embedding_lr: float
    """The rate of embeddings, head and vectors."""
    beta1: float | None = None
    """Adam's first beta, in every group. None is the recipe's."""
    rule: str = "adam"
    bits: float | None = None
    """The budget, for each parameter and step. None is lowrank's default."""
    muon_momentum: float | None = None
    """None is the optimizer's own."""
    outer_momentum: float | None = None
    outer_lr: float | None = None
    settings: str = "{}"
    """More of lowrank's settings, as JSON."""
    seed: int = 0
    nodes: int = 4
    """Each has its own part of the batch. A dense all-reduce of their gradients is the whole batch's gradient."""
    bf16: bool = True
    """Whether the model runs under autocast."""


def dense_optimizers(groups: Groups, run: Run) -> list[torch.optim.Optimizer]:
    """Muon takes the hidden matrices, and SOAP the embeddings and the head as well. AdamW takes the rest."""
    hidden, embeddings, vectors = groups
    if run.rule == "soap":
        return [Soap([hidden, embeddings]), torch.optim.AdamW([vectors], fused=True)]
    if run.rule == "muon":
        own = {} if run.muon_momentum is None else {"momentum": run.muon_momentum}
        muon = StackedMuon([hidden | own], adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW([embeddings, vectors], fused=True)]
    return [torch.optim.AdamW(groups, fused=True)]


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
        """The bytes are those of a node's messages. An all-reduce sends 2 (nodes - 1) / nodes times as many."""
        self.optimizers = self.make_optimizers(groups)

    def make_optimizers(self, groups: Groups) -> list[Any]:
        return dense_optimizers(groups, self.run)

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.steps += 1
        self.bytes_sent += sum(param.nbytes for param in self.model.parameters())
        self.dense_step(loss_of, batch)

    def dense_step(self, loss_of: LossOf, batch: Tensor) -> None:
        loss_of(batch).backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.step_optimizers()

    def step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def gradients_by_node(self, loss_of: LossOf, batch: Tensor) -> dict[Tensor, Tensor]:
        """Return each parameter's gradients, stacked along a first axis."""
        stacks: dict[Tensor, Tensor] = {p: p.new_empty(self.run.nodes, *p.shape) for p in self.model.parameters()}
        for node, part in enumerate(batch.chunk(self.run.nodes)):
            loss_of(part).backward()
            for param, stack in stacks.items():
                stack[node] = 0 if param.grad is None else param.grad
            self.model.zero_grad()
        return stacks
