"""Other ways to send less. They use lowrank's codec and its two hops, so that rounding favours nobody.

Gradients, residuals and messages are stacked by node along a first axis. Vectors are sent at 16 bits.
"""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lowrank_core.method.adam import adam_direction
from lowrank_core.method.clipping import clip_factor
from lowrank_core.method.equalize import equalizer, track_energy
from lowrank_core.method.refresh import orthonormalize

from .contestant import Contestant, LossOf, Run
from .wire import average, bits_a_number, rounded, wire_bytes
from .workload import Groups

DEFAULT_BITS, TIGHT_BITS = 32 / 30, 0.45
"""lowrank's default budget, and the one under which it sends 2 bits a number in place of 4."""


class Rival(Contestant):
    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        self.params: list[Tensor] = list(model.parameters())
        self.matrices = [param for param in self.params if param.ndim > 1]
        self.vectors = [param for param in self.params if param.ndim < 2]
        self.budget = run.bits or DEFAULT_BITS
        self.wire_bits = 2 if self.budget < TIGHT_BITS else 4
        allowance = self.budget * sum(param.numel() for param in self.params) / 8
        self.allowance = allowance - sum(wire_bytes(vector.numel(), 16) for vector in self.vectors)
        """A step's bytes for the matrices."""

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        """A rival is told the exact norm of the mean gradient, for nothing."""
        self.steps += 1
        gradients = self.gradients_by_node(loss_of, batch)
        norm = nn.utils.get_total_norm([by_node.mean(0) for by_node in gradients.values()])
        factor = clip_factor(float(norm), self.max_grad_norm)
        with torch.no_grad():
            for param, by_node in gradients.items():
                by_node *= factor
                arrived = self.compress(param, by_node.flatten(1, -2)) if param.ndim > 1 else self.send(by_node, 16)[0]
                param.grad = None if arrived is None else arrived.view_as(param)
        self.step_optimizers()

    def send(self, by_node: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        """Return the mean, and what counts as sent by each node."""
        self.bytes_sent += wire_bytes(by_node[0].numel(), bits)
        mean, sent = average(by_node.flatten(1), bits)
        return mean.view(by_node.shape[1:]), sent.view(by_node.shape)

    def compress(self, param: Tensor, gradients: Tensor) -> Tensor | None:
        """Return what the optimizer gets for a matrix."""
        raise NotImplementedError

    def ranks(self, cost: Callable[[int, int, int], float]) -> dict[Tensor, int]:
        """The largest ranks, at one compression for all matrices, whose `cost(rows, columns, rank)` fits the budget."""
        shapes = {param: (param.numel() // param.shape[-1], param.shape[-1]) for param in self.matrices}
        for percent in range(200, 0, -1):
            ranks = {}
            for param, (rows, columns) in shapes.items():
                allowance = param.numel() * self.budget / 8 * percent / 100
                fitting = [rank for rank in range(1, min(rows, columns) + 1) if cost(rows, columns, rank) <= allowance]
                ranks[param] = max(fitting, default=1)
            if sum(cost(*shapes[param], rank) for param, rank in ranks.items()) <= self.allowance:
                break
        return ranks


class WithErrorFeedback(Rival):
    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        self.residuals = {param: param.new_zeros(run.nodes, *param.flatten(0, -2).shape) for param in self.matrices}

    def compress(self, param: Tensor, gradients: Tensor) -> Tensor:
        totals = self.residuals[param].add_(gradients)
        arrived, sent = self.approximate(param, totals)
        totals -= sent
        return arrived

    def approximate(self, param: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `send` does."""
        raise NotImplementedError


class OneBit(WithErrorFeedback):
    """The whole gradient. It has no budget to choose."""

    BITS = 1

    def approximate(self, param: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        return self.send(totals, self.BITS)


class TwoBits(OneBit):
    BITS = 2


class TopK(WithErrorFeedback):
    """Each node's largest entries of each matrix, with their places coded ideally.

    Such messages cannot be summed on the way, so each goes to all other nodes: nodes / 2 times an all-reduce's bytes.
    """

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        numels = [param.numel() for param in self.matrices]
        densities = (share / 10_000 for share in range(1, 5000))
        self.density = max(d for d in densities if sum(self._bytes(numel, d) for numel in numels) <= self.allowance)

    def _bytes(self, numel: int, density: float) -> float:
        entropy = -density * math.log2(density) - (1 - density) * math.log2(1 - density)
        message = wire_bytes(math.ceil(density * numel), self.wire_bits) + numel * entropy / 8
        return message * max(1, self.run.nodes / 2)

    def approximate(self, param: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        flat = totals.flatten(1)
        places = flat.abs().topk(math.ceil(self.density * param.numel()), sorted=False).indices.sort().values
        self.bytes_sent += self._bytes(param.numel(), self.density)
        sent = torch.zeros_like(flat).scatter_(1, places, rounded(flat.gather(1, places), self.wire_bits))
        return sent.mean(0), sent.view_as(totals)


class PowerSGD(WithErrorFeedback):
    """Warm-started, and with lowrank's equalizing."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        ranks = self.ranks(lambda m, n, r: wire_bytes(m * r, self.wire_bits) + wire_bytes(n * r, self.wire_bits))
        self.rights = {param: torch.randn(param.shape[-1], rank) for param, rank in ranks.items()}
        self.energies = {param: [torch.zeros(1, side) for side in self.residuals[param].shape[1:]] for param in ranks}

    def compress(self, param: Tensor, gradients: Tensor) -> Tensor:
        rows, columns = map(equalizer, self.energies[param])
        return super().compress(param, gradients * rows.T * columns)

    def approximate(self, param: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        sketch, _ = self.send(totals @ orthonormalize(self.rights[param]), self.wire_bits)
        left = orthonormalize(sketch)
        right, sent = self.send(totals.mT @ left, self.wire_bits)
        self.rights[param] = right
        for energy, sample in zip(self.energies[param], (sketch, right)):
            track_energy(energy, sample.square().mean(1)[None], self.steps)
        return left @ right.T, left @ sent.mT


class GaLore(Rival):
    """One-sided cores, with the basis from an SVD of the dense gradient. Embeddings too, or no budget could be met."""

    EVERY, SVD_BITS = 200, 8

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        self.group_of = {param: group for group in groups for param in group["params"]}
        self.rank_of = self.ranks(
            lambda m, n, r: wire_bytes(max(m, n) * r, self.wire_bits) + wire_bytes(m * n, self.SVD_BITS) / self.EVERY
        )
        self.bases: dict[Tensor, Tensor] = {}
        self.moments: dict[Tensor, Tensor] = {}

    def compress(self, param: Tensor, gradients: Tensor) -> None:
        weight, group = param.flatten(0, -2), self.group_of[param]
        if len(weight) < weight.shape[1]:
            weight, gradients = weight.T, gradients.mT
        if (self.steps - 1) % self.EVERY == 0:
            arrived, _ = self.send(gradients, self.SVD_BITS)
            self.bases[param] = torch.linalg.svd(arrived, full_matrices=False).Vh[: self.rank_of[param]]
        core, _ = self.send(gradients @ self.bases[param].T, self.wire_bits)
        exp_avg, exp_avg_sq = self.moments.setdefault(param, core.new_zeros(2, *core.shape))
        direction = adam_direction(core, exp_avg, exp_avg_sq, self.steps, group["betas"], group["eps"], nesterov=False)
        weight.addmm_(direction, self.bases[param], beta=1 - group["lr"] * group["weight_decay"], alpha=-group["lr"])


class DiLoCo(Rival):
    """Each node has its own AdamW. 4-bit deltas go to an outer step with Nesterov."""

    DELTA_BITS = 4

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        assert run.outer_lr is not None and run.outer_momentum is not None
        self.shared = [param.detach().clone() for param in self.params]
        self.outer = torch.optim.SGD(self.shared, run.outer_lr, run.outer_momentum, nesterov=run.outer_momentum > 0)
        self.weights = [copy.deepcopy(self.shared) for _ in range(run.nodes)]
        self.moments = [copy.deepcopy(self.optimizers[0].state) for _ in range(run.nodes)]
        self.every = round(bits_a_number(self.DELTA_BITS) / self.budget)

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.steps += 1
        for weights, moments, part in zip(self.weights, self.moments, batch.chunk(self.run.nodes)):
            self._use(weights)
            self.optimizers[0].state = moments
            self.dense_step(loss_of, part)
        if self.steps % self.every == 0 or self.steps == self.run.workload.steps:
            self._sync()
        self._use(self.shared)

    def _sync(self) -> None:
        for shared, *weights in zip(self.shared, *self.weights):
            shared.grad, _ = self.send(shared - torch.stack(weights), self.DELTA_BITS)
        self.outer.step()
        for weights in self.weights:
            for weight, shared in zip(weights, self.shared):
                weight.copy_(shared)

    def _use(self, weights: list[Tensor]) -> None:
        for param, weight in zip(self.params, weights):
            param.data = weight
