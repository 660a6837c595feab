"""Other ways to sync nodes that train by themselves. They use lowrank's codec and link, and its last average."""

import math

import torch
from torch import Tensor, nn

from lowrank_core.method.outer import outer_step
from lowrank_core.planning.syncs import VECTOR_BITS

from .contestant import Run
from .nodes import Nodes
from .wire import bits_a_number, rounded
from .workload import Groups


class LocalRival(Nodes):
    def step_shared(self, name: str, mean: Tensor) -> Tensor:
        change = outer_step(mean, self.outer_buffers[name], self.outer_lr, self.outer_momentum)
        self.shared[name] -= change
        return change

    def is_due(self, name: str, every: int) -> bool:
        """Parameters take turns."""
        return (self.steps - list(self.shared).index(name) * every // len(self.shared)) % every == 0

    def matrix_bits(self) -> float:
        """What one sync may send for each number of a matrix, when vectors go whole."""
        vectors = sum(param.numel() for param in self.params.values() if param.ndim < 2)
        everything = sum(param.numel() for param in self.params.values())
        allowance = self.budget * self.options["local_steps"] * everything - vectors * bits_a_number(VECTOR_BITS)
        return allowance / (everything - vectors)


class StreamingDiLoCo(LocalRival):
    """Whole 4-bit deltas of one fragment after another. They land a step later, and a node goes halfway to them."""

    BITS, MERGE = 4, 0.5

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        self.every = math.ceil(bits_a_number(self.BITS) / self.budget)
        self.in_flight: dict[str, Tensor] = {}

    def sync(self) -> None:
        for name, weights in self.weights.items():
            if name in self.in_flight:
                self.step_shared(name, self.in_flight.pop(name))
                weights.lerp_(self.shared[name], self.MERGE)
            if self.is_due(name, self.every):
                self.in_flight[name] = self.send(self.shared[name] - weights, self.BITS)[0]


class MuLoCo(LocalRival):
    """Whole 2-bit deltas, all at once and with no delay. What was not sent waits in a buffer beside the weights."""

    BITS, KEPT = 2, 0.9

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        self.every = math.ceil(bits_a_number(self.BITS) / self.budget)
        self.residuals = {name: torch.zeros_like(weights) for name, weights in self.weights.items()}

    def sync(self) -> None:
        for name, weights in self.weights.items() if self.steps % self.every == 0 else ():
            total = self.residuals[name].mul_(self.KEPT).add_(self.shared[name] - weights)
            mean, sent = self.compress(name, total)
            total -= sent
            self.step_shared(name, mean)
            weights.copy_(self.shared[name])

    def compress(self, name: str, total: Tensor) -> tuple[Tensor, Tensor]:
        return self.send(total, self.BITS)


class SparseLoCo(MuLoCo):
    """Each node's largest entries, with their places coded ideally.

    They cannot be added on the way, so a node's message goes to all others: nodes / 2 times what a ring sends.
    """

    KEPT = 0.95

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        self.every, allowance = self.options["local_steps"], self.matrix_bits()
        self.density = max(d for d in (each / 10_000 for each in range(1, 5000)) if self._bits(d) <= allowance)

    def _bits(self, density: float) -> float:
        places = -density * math.log2(density) - (1 - density) * math.log2(1 - density)
        return (density * bits_a_number(self.BITS) + places) * self.nodes / 2

    def compress(self, name: str, total: Tensor) -> tuple[Tensor, Tensor]:
        if self.params[name].ndim < 2:
            return self.send(total, VECTOR_BITS)
        count = math.ceil(self.density * total.shape[1])
        places = total.abs().topk(count, sorted=False).indices.sort().values
        sent = torch.zeros_like(total).scatter_(1, places, rounded(total.gather(1, places), self.BITS))
        self.bytes_sent += self._bits(self.density) * total.shape[1] / 8
        return sent.mean(0), sent
