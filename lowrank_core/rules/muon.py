"""Muon: the momentum of a matrix, orthogonalised."""

from collections.abc import Sequence

from torch import Tensor

from lowrank_core.method import muon
from lowrank_core.method.adam import Step
from lowrank_core.method.outliers import LARGEST_SINGULAR_VALUE

from .rule import Hyperparameters, Rule, Shape, StepBound, decay


class Muon(Rule):
    moments = (muon.MOMENTUM,)
    options = muon.OPTIONS
    needs_matrices = True

    def direction(self, gradient: Tensor, moments: Sequence[Tensor], step: Step, group: Hyperparameters) -> Tensor:
        return muon.with_momentum(gradient, moments[0], group["momentum"], group["nesterov"])

    def transform(self, matrices: Tensor, group: Hyperparameters) -> Tensor:
        return muon.orthogonalize(matrices, group)

    def step_size(self, shape: Shape, group: Hyperparameters) -> float:
        return muon.step_size(shape, group)

    def shortened(self, group: Hyperparameters, power: float) -> Hyperparameters:
        return {**group, "momentum": group["momentum"] ** power}

    def momentum(self, group: Hyperparameters) -> float:
        return group["momentum"]

    def bound(self, shape: Shape, group: Hyperparameters) -> StepBound:
        return StepBound(LARGEST_SINGULAR_VALUE * self.step_size(shape, group), min(shape), 1 - decay(group))
