"""Other ways to send less. They use lowrank's codec, so that rounding favours nobody, and send vectors at 16 bits."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lowrank_core.codecs import levels
from lowrank_core.codecs.levels import BLOCK, SCALE_BYTES, wire_bytes
from lowrank_core.method.adam import adam_direction
from lowrank_core.method.equalize import equalizer, track_energy
from lowrank_core.method.refresh import orthonormalize
from lowrank_core.spans import pad_to, round_up

from .contestant import Contestant, LossOf, Run, dense_optimizers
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

    def send(self, values: Tensor, bits: int) -> Tensor:
        """What arrives. One bit is a sign, with a block's mean magnitude as its scale."""
        blocks = pad_to(values.flatten(), round_up(values.numel(), BLOCK)).view(-1, BLOCK)
        if bits == 1:
            self.bytes_sent += len(blocks) * (BLOCK // 8 + SCALE_BYTES)
            arrived = blocks.abs().mean(1, keepdim=True).bfloat16().float().copysign(blocks)
        else:
            self.bytes_sent += wire_bytes(values.numel(), bits)
            arrived = levels.decode(levels.encode(blocks, bits), bits, values.dtype)
        return arrived.flatten()[: values.numel()].view_as(values)

    def exchange(self) -> None:
        for param in self.params:
            assert param.grad is not None
            is_matrix = param.ndim > 1
            arrived = self.compress(param, param.grad.flatten(0, -2)) if is_matrix else self.send(param.grad, 16)
            param.grad = None if arrived is None else arrived.view_as(param)

    def compress(self, param: Tensor, gradient: Tensor) -> Tensor | None:
        """What the optimizer gets for a matrix."""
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
        self.residuals = {param: torch.zeros_like(param).flatten(0, -2) for param in self.matrices}

    def compress(self, param: Tensor, gradient: Tensor) -> Tensor:
        total = self.residuals[param].add_(gradient)
        arrived = self.approximate(param, total)
        total -= arrived
        return arrived

    def approximate(self, param: Tensor, total: Tensor) -> Tensor:
        raise NotImplementedError


class OneBit(WithErrorFeedback):
    """The whole gradient. It has no budget to choose."""

    BITS = 1

    def approximate(self, param: Tensor, total: Tensor) -> Tensor:
        return self.send(total, self.BITS)


class TwoBits(OneBit):
    BITS = 2


class TopK(WithErrorFeedback):
    """The largest entries of each matrix, with their places coded ideally. Real workers would each send their own."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        numels = [param.numel() for param in self.matrices]
        densities = (per_mille / 1000 for per_mille in range(1, 500))
        self.density = max(d for d in densities if sum(self._bytes(numel, d) for numel in numels) <= self.allowance)

    def _bytes(self, numel: int, density: float) -> float:
        return wire_bytes(math.ceil(density * numel), self.wire_bits) + _bytes_of_places(numel, density)

    def approximate(self, param: Tensor, total: Tensor) -> Tensor:
        places = total.flatten().abs().topk(math.ceil(self.density * total.numel()), sorted=False).indices
        places = places.sort().values
        self.bytes_sent += _bytes_of_places(total.numel(), self.density)
        return torch.zeros_like(total).put_(places, self.send(total.take(places), self.wire_bits))


def _bytes_of_places(numel: int, density: float) -> float:
    entropy = -density * math.log2(density) - (1 - density) * math.log2(1 - density)
    return numel * entropy / 8


class PowerSGD(WithErrorFeedback):
    """Warm-started, and with lowrank's equalizing."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        ranks = self.ranks(lambda m, n, r: wire_bytes(m * r, self.wire_bits) + wire_bytes(n * r, self.wire_bits))
        self.rights = {param: torch.randn(param.shape[-1], rank) for param, rank in ranks.items()}
        self.energies = {param: [torch.zeros(1, side) for side in self.residuals[param].shape] for param in ranks}

    def compress(self, param: Tensor, gradient: Tensor) -> Tensor:
        rows, columns = map(equalizer, self.energies[param])
        return super().compress(param, gradient * rows.T * columns)

    def approximate(self, param: Tensor, total: Tensor) -> Tensor:
        sketch = self.send(total @ orthonormalize(self.rights[param]), self.wire_bits)
        left = orthonormalize(sketch)
        right = self.rights[param] = self.send(total.T @ left, self.wire_bits)
        for energy, sample in zip(self.energies[param], (sketch, right)):
            track_energy(energy, sample.square().mean(1)[None], self.steps)
        return left @ right.T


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

    def compress(self, param: Tensor, gradient: Tensor) -> None:
        weight, group = param.flatten(0, -2), self.group_of[param]
        if len(weight) < weight.shape[1]:
            weight, gradient = weight.T, gradient.T
        if (self.steps - 1) % self.EVERY == 0:
            arrived = self.send(gradient, self.SVD_BITS)
            self.bases[param] = torch.linalg.svd(arrived, full_matrices=False).Vh[: self.rank_of[param]]
        core = self.send(gradient @ self.bases[param].T, self.wire_bits)
        exp_avg, exp_avg_sq = self.moments.setdefault(param, core.new_zeros(2, *core.shape))
        direction = adam_direction(core, exp_avg, exp_avg_sq, self.steps, group["betas"], group["eps"], nesterov=False)
        weight.addmm_(direction, self.bases[param], beta=1 - group["lr"] * group["weight_decay"], alpha=-group["lr"])


class DiLoCo(Rival):
    """Two workers with their own AdamW, each on half of the batch. 4-bit deltas go to an outer step with Nesterov."""

    WORKERS, DELTA_BITS = 2, 4

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        assert run.outer_lr is not None and run.momentum is not None
        self.shared = [param.detach().clone() for param in self.params]
        self.outer = torch.optim.SGD(self.shared, run.outer_lr, run.momentum, nesterov=run.momentum > 0)
        self.weights = [copy.deepcopy(self.shared) for _ in range(self.WORKERS)]
        self.moments = [copy.deepcopy(self.optimizers[0].state) for _ in range(self.WORKERS)]
        self.every = round(8 * wire_bytes(BLOCK, self.DELTA_BITS) / BLOCK / self.budget)

    def make_optimizers(self, groups: Groups) -> list[torch.optim.Optimizer]:
        return dense_optimizers(groups, "adam", momentum=None)

    def exchange(self) -> None:
        """Gradients stay with their worker."""

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        steps = self.steps + 1
        for weights, moments, part in zip(self.weights, self.moments, batch.chunk(self.WORKERS)):
            self._use(weights)
            self.optimizers[0].state = moments
            super().train_step(loss_of, part)
        self.steps = steps
        if steps % self.every == 0 or steps == self.run.workload.steps:
            self._sync()
        self._use(self.shared)

    def _sync(self) -> None:
        for shared, *weights in zip(self.shared, *self.weights):
            deltas = [self.send(shared - weight, self.DELTA_BITS) for weight in weights]
            shared.grad = torch.stack(deltas).mean(0)
            self.bytes_sent -= (self.WORKERS - 1) * wire_bytes(shared.numel(), self.DELTA_BITS)  # One worker's count.
        self.outer.step()
        for weights in self.weights:
            for weight, shared in zip(weights, self.shared):
                weight.copy_(shared)

    def _use(self, weights: list[Tensor]) -> None:
        for param, weight in zip(self.params, weights):
            param.data = weight
