"""SOAP (Vyas et al., arXiv 2409.11321), which is Adam in the eigenbases of the gradient's two covariances."""

from typing import Any

import torch
from torch import Tensor

from lowrank_core.method.adam import adam_direction

REFRESH_EVERY = 10
EPS = 1e-8
LONGEST_SIDE = 10_000
"""A longer side, which is a vocabulary, is not rotated."""


class Soap(torch.optim.Optimizer):
    """Each expert of a stack has bases of its own. The first step only finds the bases."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                if not self.state[param]:
                    self.state[param] = {"matrix": _Matrix(param.grad)}
                    continue
                direction = self.state[param]["matrix"].direction(param.grad, group["betas"])
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])


class _Matrix:
    def __init__(self, gradient: Tensor) -> None:
        sides = [side for side in (0, 1) if gradient.shape[side - 2] <= LONGEST_SIDE]
        self._covariances = {side: _covariance(gradient, side) for side in sides}
        self._bases = {
            side: torch.linalg.eigh(covariance.double()).eigenvectors.flip(-1).to(gradient.dtype)
            for side, covariance in self._covariances.items()
        }
        self._exp_avg, self._exp_avg_sq = gradient.new_zeros(2, *gradient.shape)
        self._steps = 0

    def direction(self, gradient: Tensor, betas: tuple[float, float]) -> Tensor:
        self._steps += 1
        core = self._rotated(gradient)
        in_bases = adam_direction(core, self._exp_avg, self._exp_avg_sq, self._steps, betas, EPS, nesterov=False)
        direction = self._rotated(in_bases, back=True)
        for side, covariance in self._covariances.items():
            covariance.lerp_(_covariance(gradient, side), 1 - betas[1])
        if self._steps % REFRESH_EVERY == 0:
            self._refresh()
        return direction

    def _refresh(self) -> None:
        """Take one step of subspace iteration, with the directions sorted by their energy."""
        exp_avg = self._rotated(self._exp_avg, back=True)
        for side, basis in self._bases.items():
            product = self._covariances[side] @ basis
            order = (basis * product).sum(-2, keepdim=True).argsort(-1, descending=True)
            self._bases[side] = torch.linalg.qr(product.take_along_dim(order, -1)).Q
            self._exp_avg_sq = self._exp_avg_sq.take_along_dim(order if side else order.mT, side - 2)
        self._exp_avg = self._rotated(exp_avg)

    def _rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        for side, basis in self._bases.items():
            turn = basis.mT if back else basis
            matrix = matrix @ turn if side else turn.mT @ matrix
        return matrix


def _covariance(gradient: Tensor, side: int) -> Tensor:
    return gradient.mT @ gradient if side else gradient @ gradient.mT
