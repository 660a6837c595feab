"""The quality benchmark's rivals, each for one process that stands for all workers.

They send through the same codec as lowrank, with the same number of bits, so that rounding favours nobody.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core.comm import codec
from lowrank_core.comm.codec import wire_bytes
from lowrank_core.method.equalize import equalizer, track_energy
from lowrank_core.method.refresh import orthonormalize
from lowrank_core.method.rules import adam_direction
from lowrank_core.planning.budget import TIGHT_BITS_PER_PARAMETER
from lowrank_core.spans import ceil_div, pad_to

Groups = list[dict[str, Any]]


class Peer:
    """Dense AdamW, and the base of the others."""

    def __init__(self, model: nn.Module, groups: Groups, budget: float) -> None:
        self.model, self.groups, self.budget = model, groups, budget
        self.adam: torch.optim.Optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        self.bits = 2 if 32 / budget < TIGHT_BITS_PER_PARAMETER else 4
        self.dense_bytes = 4 * sum(param.numel() for param in model.parameters())
        self.vector_bytes = sum(wire_bytes(param.numel(), 16) for param in model.parameters() if param.ndim < 2)
        self.bytes_sent, self.steps = 0.0, 0
        self.state: dict[Tensor, dict[str, Any]] = {}
        self.matrices = [(param, group) for group in groups for param in group["params"] if param.ndim == 2]

    def train_step(self, loss_of: Callable[[Tensor], Tensor], batch: Tensor) -> None:
        self.steps += 1
        loss_of(batch).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        with torch.no_grad():
            self.before_adam()
        self.adam.step()
        self.model.zero_grad()

    def before_adam(self) -> None:
        self.bytes_sent += self.dense_bytes

    def send(self, values: Tensor, bits: int | None = None) -> Tensor:
        bits = bits or self.bits
        self.bytes_sent += wire_bytes(values.numel(), bits)
        blocks = pad_to(values.flatten(), ceil_div(values.numel(), codec.BLOCK) * codec.BLOCK).view(-1, codec.BLOCK)
        return codec.decode(codec.encode(blocks, bits), bits, values.dtype).flatten()[: values.numel()].view_as(values)

    def ranks(self, cost: Callable[[int, int, int], float]) -> dict[Tensor, int]:
        """The largest ranks, at one compression for all matrices, whose `cost(rows, columns, rank)` fits the budget."""
        for percent in range(200, 0, -1):
            ranks = {}
            for param, _ in self.matrices:
                allowance = 4 * param.numel() / self.budget * percent / 100
                fitting = [
                    r for r in range(1, min(param.shape) + 1) if cost(len(param), param.shape[1], r) <= allowance
                ]
                ranks[param] = max(fitting, default=1)
            total = sum(cost(len(param), param.shape[1], rank) for param, rank in ranks.items())
            if total + self.vector_bytes <= self.dense_bytes / self.budget:
                break
        return ranks


class Muon(Peer):
    """torch's Muon for the hidden matrices, AdamW for the rest. It keeps its own momentum of 0.95."""

    def before_adam(self) -> None:
        super().before_adam()
        hidden = self.groups[0]
        if self.steps == 1:
            self.muon = torch.optim.Muon(hidden["params"], weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
        self.muon.param_groups[0]["lr"] = hidden["lr"]
        self.muon.step()
        self.muon.zero_grad()


class PowerSGD(Peer):
    """Warm-started, with error feedback and lowrank's equalizing, in front of dense AdamW."""

    def before_adam(self) -> None:
        if self.steps == 1:
            for param, rank in self.ranks(
                lambda m, n, r: wire_bytes(m * r, self.bits) + wire_bytes(n * r, self.bits)
            ).items():
                energies = [torch.zeros(1, length) for length in param.shape]
                right = torch.randn(param.shape[1], rank)
                self.state[param] = {"residual": torch.zeros_like(param), "right": right, "energies": energies}
        self.bytes_sent += self.vector_bytes
        for param, state in self.state.items():
            assert param.grad is not None
            rows, columns = map(equalizer, state["energies"])
            total = state["residual"].addcmul_(param.grad * rows.T, columns)
            sketch = self.send(total @ orthonormalize(state["right"]))
            left = orthonormalize(sketch)
            state["right"] = self.send(total.T @ left)
            param.grad = left @ state["right"].T
            total -= param.grad
            for energy, sample in zip(state["energies"], (sketch, state["right"])):
                track_energy(energy, sample[None], self.steps)


class GaLore(Peer):
    """One-sided cores, with the basis from an SVD of the dense gradient. Embeddings too, or no budget could be met."""

    EVERY = 200

    def before_adam(self) -> None:
        if self.steps == 1:
            ranks = self.ranks(lambda m, n, r: wire_bytes(max(m, n) * r, self.bits) + wire_bytes(m * n, 8) / self.EVERY)
            for param, rank in ranks.items():
                self.state[param] = {name: torch.zeros(max(param.shape), rank) for name in ("first", "second")}
        self.bytes_sent += self.vector_bytes
        for param, group in self.matrices:
            assert param.grad is not None
            state, tall = self.state[param], len(param) >= param.shape[1]
            weight, gradient = (param, param.grad) if tall else (param.T, param.grad.T)
            rank = state["first"].shape[1]
            if (self.steps - 1) % self.EVERY == 0:
                state["basis"] = torch.linalg.svd(self.send(gradient, 8), full_matrices=False).Vh[:rank]
            core = self.send(gradient @ state["basis"].T)
            direction = adam_direction(core, state["first"], state["second"], self.steps, group["betas"], 1e-8, False)
            weight.sub_(direction @ state["basis"], alpha=group["lr"])
            param.grad = None


class DiLoCo(Peer):
    """Two workers with their own AdamW, each on half of the batch; 16-bit deltas go to Nesterov (0.7, 0.9)."""

    def __init__(self, model: nn.Module, groups: Groups, budget: float) -> None:
        super().__init__(model, groups, budget)
        self.params = [param for group in groups for param in group["params"]]
        self.anchor = [param.detach().clone() for param in self.params]
        self.outer = torch.optim.SGD(self.anchor, lr=0.7, momentum=0.9, nesterov=True)
        self.workers = [(copy.deepcopy(self.anchor), copy.deepcopy(self.adam.state)) for _ in range(2)]

    def train_step(self, loss_of: Callable[[Tensor], Tensor], batch: Tensor) -> None:
        self.steps += 1
        for (weights, moments), half in zip(self.workers, batch.chunk(2)):
            self._use(weights)
            self.adam.state = moments
            loss_of(half).backward()
            nn.utils.clip_grad_norm_(self.params, 1.0)
            self.adam.step()
            self.model.zero_grad()
        if self.steps % round(self.budget / 2) == 0:
            for anchor, first, second in zip(self.anchor, self.workers[0][0], self.workers[1][0]):
                anchor.grad = self.send(anchor - (first + second) / 2, 16)
            self.outer.step()
            for weights, _ in self.workers:
                for weight, anchor in zip(weights, self.anchor):
                    weight.copy_(anchor)

    def _use(self, weights: list[Tensor]) -> None:
        for param, weight in zip(self.params, weights):
            param.data = weight
