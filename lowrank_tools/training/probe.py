"""A small, awkward model, and a task that it can learn."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lowrank_core.comm.collectives import world_rank, world_size

from .backends import Trainee

SETTINGS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "rank": 5, "refresh_every": 3, "wire_bits": 32}
"""The wire is exact, and eps is large enough that Adam does not blow rounding errors up."""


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
    parts = tokens.chunk(world_size())[world_rank()].to(trainee.setup.model_device).chunk(trainee.setup.accumulation)
    weight /= len(parts)
    loss = sum(float(trainee.backward(lambda m, x=part: m(x) * weight, part is parts[-1])) for part in parts)  # type: ignore[misc]
    trainee.step()
    return loss
