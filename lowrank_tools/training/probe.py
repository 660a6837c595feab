"""A small, awkward model, and a comparison of any back end with the plain reference on it."""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lowrank_core.comm.collectives import collective_device, world_rank, world_size
from lowrank_core.engine.compressor import BASES
from lowrank_core.method.reference import Reference
from lowrank_core.planning.selection import clean_name

from .backends import Setup, Trainee, prepare

SETTINGS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "rank": 5, "refresh_every": 3, "wire_bits": 32}
"""The wire is exact, and eps is large enough that Adam does not blow rounding errors up."""
TOLERANCE = 2e-3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width + 6), nn.Linear(width + 6, width)
        self.experts = nn.Parameter(torch.randn(3, 13, width) / width)
        self.gain = nn.Parameter(torch.ones(1))
        self.frozen = nn.Parameter(torch.randn(width) / 10, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        mixed = torch.einsum(
            "ehw,eh...->...w", self.experts, torch.einsum("ehw,...w->eh...", self.experts, hidden).tanh()
        )
        return hidden + self.gain * self.down(F.gelu(self.up(self.norm(hidden) + self.frozen))) + mixed


class Probe(nn.Module):
    """Odd shapes, a tied head, stacked experts, a frozen vector, and a scalar that leaves some ranks an empty shard."""

    recompute: bool | None = None
    """Activation checkpointing: None for none, else whether it is reentrant."""

    def __init__(self, vocabulary: int = 101, width: int = 35, layers: int = 2, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            hidden = (
                block(hidden) if self.recompute is None else checkpoint(block, hidden, use_reentrant=self.recompute)
            )
        return F.cross_entropy(self.head(hidden).flatten(0, 1).float(), tokens[:, 1:].flatten())


def batch(step: int, count: int) -> Tensor:
    """`count` sequences that can be learnt: each token is three times the last, plus 0 or 1."""
    generator = torch.Generator().manual_seed(step)
    tokens = [torch.randint(101, (count,), generator=generator)]
    for _ in range(8):
        tokens.append((3 * tokens[-1] + torch.randint(2, (count,), generator=generator)) % 101)
    return torch.stack(tokens, 1)


def train_step(trainee: Trainee, tokens: Tensor, weight: float = 1.0) -> float:
    """One step on this rank's part of `tokens`. Returns that part's loss."""
    parts = tokens.chunk(world_size())[world_rank()].to(collective_device()).chunk(trainee.setup.accumulation)
    weight /= len(parts)
    loss = sum(float(trainee.backward(lambda m, x=part: m(x) * weight, part is parts[-1])) for part in parts)  # type: ignore[misc]
    trainee.step()
    return loss


class Follower:
    """Steps the reference, in fp64 on the global batch, beside an optimizer that has not stepped yet. Collective."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.model, self._engine, settings = model.double(), optimizer.engine, optimizer.settings
        self._start = copy.deepcopy(model.state_dict())
        bases = {}
        for matrices in self._engine.matrices:
            for shard, *pair in zip(matrices.shards, *matrices.state.gather(*BASES).values()):
                bases[shard.info.name] = [basis.to("cpu", torch.float64, copy=True) for basis in pair]
        scales = {name: plan.scale for name, plan in self._engine.plan.matrices.items()}
        self._reference = Reference(bases, scales, settings.lr, settings.betas, settings.eps, settings.weight_decay)
        self._sides = self._next_sides()

    def _next_sides(self) -> dict[str, int | None]:
        sides = zip(self._engine.matrices, self._engine.schedule.sides(self._engine.stats.steps + 1))
        return {shard.info.name: side for matrices, side in sides for shard in matrices.shards}

    def follow(self, loss: Tensor, max_norm: float | None = None) -> float:
        """Call it after each step, with `self.model`'s loss. Returns the gradient's exact norm."""
        weights = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        self.model.zero_grad()
        loss.backward()
        gradients = [torch.zeros_like(param) if param.grad is None else param.grad for param in weights.values()]
        clip = min(1.0, max_norm / (self._engine.stats.grad_norm + 1e-6)) if max_norm else 1.0
        self._reference.step(weights, dict(zip(weights, gradients)), self._sides, clip)
        self._sides = self._next_sides()
        return float(nn.utils.get_total_norm(gradients))

    def distance(self, weights: dict[str, Tensor]) -> float:
        """The largest difference from the reference of any weight tensor, relative to how far that has moved."""
        expected = self.model.state_dict()
        errors = [
            (value - expected[name]).norm() / (expected[name] - self._start[name]).norm().clamp_min(1e-3)
            for name, value in zip(map(clean_name, weights), weights.values())
        ]
        return float(torch.stack(errors).max()) if errors else 0.0


def distance_from_reference(setup: Setup, model: nn.Module | None = None, steps: int = 6) -> float:
    """Collective. Meaningful on rank 0."""
    model = model or Probe()
    twin, trainee = copy.deepcopy(model), prepare(model, replace(setup, settings=SETTINGS | setup.settings))
    follower = Follower(twin, trainee.optimizer)
    for step in range(steps):
        tokens = batch(step, 4 * setup.accumulation * world_size())
        train_step(trainee, tokens)
        follower.follow(follower.model(tokens), setup.settings.get("max_grad_norm"))
    distance = follower.distance(trainee.weights())
    trainee.close()
    return distance
