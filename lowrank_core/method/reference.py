"""The method for one process, in plain torch. It shares no code with the engine, which every back end is held to."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor


def _even(energy: Tensor) -> Tensor:
    return (energy / energy.mean() + 0.1).rsqrt() if energy.any() else torch.ones_like(energy)


def _evened(matrix: Tensor) -> Tensor:
    return _even(matrix.square().sum(1))[:, None] * matrix * _even(matrix.square().sum(0))


def _orthogonalized(matrix: Tensor, eps: float) -> Tensor:
    """What five Newton-Schulz steps do to the singular values, at the size of AdamW's steps."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp_min(eps), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right


class Reference:
    """`bases` are the first (left, right) of each compressed matrix, and `scales` its step size.

    `muon` has the shape to orthogonalise, for each weight that gets Muon. The others get Adam.
    """

    def __init__(
        self,
        bases: Mapping[str, list[Tensor]],
        scales: Mapping[str, float],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        muon: Mapping[str, tuple[int, int]],
        momentum: float,
    ) -> None:
        self.bases, self.scales, self.muon, self.momentum = bases, scales, muon, momentum
        self.buffers: dict[str, Tensor] = {}
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.energies = {name: [basis.new_zeros(len(basis)) for basis in pair] for name, pair in bases.items()}
        self.sketches = {name: [0, 0] for name in bases}
        self.residuals: dict[str, Tensor] = {}
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}
        self.steps = Counter[str]()
        self.forecast, self.peak = 1.0, 0.0

    @torch.no_grad()
    def step(
        self,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        sides: Mapping[str, int | None],
        norm: float,
        max_norm: float | None,
    ) -> None:
        """`sides` says which basis of each matrix is refreshed: 0 the left, 1 the right, or None.

        A weight that is not in `gradients` is left alone.
        """
        limit = max_norm or (4 * self.peak if self.bases and self.peak > 1e-5 else float("inf"))
        clip = min(1.0, limit / (norm + 1e-6))
        self.peak = max(clip * norm, 0.95 * self.peak)
        for name, side in sides.items():
            if side is not None:
                self.sketches[name][side] += 1
        for name, gradient in gradients.items():
            self.steps[name] += 1
            if name in self.bases:
                matrix = gradient.reshape(len(self.bases[name][0]), -1)
                direction = self._compressed(name, matrix, sides[name], clip)
            elif name in self.muon:
                direction = torch.cat(self._muon(name, clip * gradient, self.momentum))
            else:
                direction = self._adam(name, clip * gradient, self.betas[0], ahead=False)
            weights[name].mul_(1 - self.lr * self.weight_decay).sub_(self.lr * direction.view_as(gradient))
        self.forecast = max(clip, self.forecast / 2)

    def _compressed(self, name: str, gradient: Tensor, side: int | None, clip: float) -> Tensor:
        # The residual has delayed the gradient already, so the momentum is shorter.
        rank = self.bases[name][0].shape[1]
        shortening = min(2 * min(gradient.shape) / rank - 1, 12)
        beta1 = 0.0 if name in self.muon else self.betas[0] ** shortening
        core = self._project(name, gradient, side, clip, beta1)
        left, right = self.bases[name]
        if name in self.muon:
            arrived = self._live(name) * left @ core @ right.T
            return torch.cat([1.1 * _evened(each) for each in self._muon(name, arrived, self.momentum**shortening)])

        before = self.moments[name][0] if name in self.moments else torch.zeros_like(core)
        cosine = (core * before).sum() / (core.norm() * before.norm()).clamp_min(1e-300)
        direction = self._adam(name, core, beta1, ahead=side is not None)
        second = self.moments[name][1]
        strength = (second / second.mean().clamp_min(1e-300)).sqrt()
        direction *= 1 + (3 * cosine).clamp(0, 1) * (strength - 1).clamp_min(0)
        size = self.scales[name] * gradient.numel() ** 0.5 / rank
        return size * self._live(name) * _evened(left @ direction @ right.T)

    def _live(self, name: str) -> Tensor:
        return self.energies[name][0][:, None] > 0

    def _muon(self, name: str, gradient: Tensor, momentum: float) -> list[Tensor]:
        self.buffers[name] = buffer = momentum * self.buffers.get(name, 0.0) + (1 - momentum) * gradient
        ahead = momentum * buffer + (1 - momentum) * gradient
        return [_orthogonalized(matrix, self.eps) for matrix in ahead.reshape(-1, *self.muon[name])]

    def _project(self, name: str, gradient: Tensor, side: int | None, clip: float, beta1: float) -> Tensor:
        left, right = bases = self.bases[name]
        factors = [_even(energy) for energy in self.energies[name]]
        gradient = factors[0][:, None] * gradient * factors[1]
        residual = self.residuals.setdefault(name, torch.zeros_like(gradient))
        if side is None:
            core = left.T @ (clip * gradient) @ right
            residual += clip * gradient - self._live(name) * left @ core @ right.T
            return core

        def turn(matrix: Tensor) -> Tensor:  # The right side is the left side of the transpose.
            return matrix.T if side else matrix

        old, other = bases[side], bases[1 - side]
        sketch = min(1, clip / self.forecast) * turn(self.forecast * gradient + residual) @ other
        residual += clip * gradient - turn(sketch @ other.T) * (self._live(name) if side else 1)
        energy = sketch.square().mean(1) / factors[side] ** 2
        self.energies[name][side].lerp_(energy, 1 / min(self.sketches[name][side], 20))

        first, second = map(turn, self.moments.get(name, 2 * (torch.zeros_like(old.T @ old),)))
        momentum = beta1 * old @ first + (1 - beta1) * sketch
        new, triangle = torch.linalg.qr(momentum / momentum.abs().max().clamp_min(1e-30) + 1e-4 * old)
        bases[side] = new = new * triangle.diagonal().sign()
        overlap = new.T @ old
        second = overlap**2 @ second + (1 - (overlap**2).sum(1, keepdim=True)) * second.mean(0)
        self.moments[name] = turn(overlap @ first), turn(second)
        return turn(new.T @ sketch)

    def _adam(self, name: str, gradient: Tensor, beta1: float, ahead: bool) -> Tensor:
        beta2, (first, second) = self.betas[1], self.moments.get(name, 2 * (torch.zeros_like(gradient),))
        first, second = beta1 * first + (1 - beta1) * gradient, beta2 * second + (1 - beta2) * gradient**2
        self.moments[name] = first, second
        momentum = beta1 * first + (1 - beta1) * gradient if ahead else first
        step = self.steps[name]
        return momentum / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + self.eps)
