"""Rules: what turns an averaged core into a direction, and how their state follows a new basis."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .projection import RIGHT

State = dict[str, Tensor]
"""Fields (b, ...) by the names that checkpoints give them."""
Hyperparameters = Mapping[str, Any]
"""A parameter group of the optimizer."""

EXP_AVG, EXP_AVG_SQ = "first_moment", "second_moment"
MOST_SHORTENING = 4


def adam_direction(
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    betas: tuple[float, float],
    eps: float,
    nesterov: bool,
) -> Tensor:
    """Moves the moments in place. All tensors have one shape."""
    beta1, beta2 = betas
    exp_avg.lerp_(gradient, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    momentum = exp_avg.lerp(gradient, 1 - beta1) if nesterov else exp_avg
    denominator = (exp_avg_sq / (1 - beta2**step)).sqrt_().add_(eps)
    return momentum / denominator.mul_(1 - beta1**step)


def rotate_second_moment(exp_avg_sq: Tensor, overlap: Tensor) -> Tensor:
    """(b, r, r), into a new left basis, entry by entry. What the old basis did not cover gets the mean."""
    weights = overlap.square()
    uncovered = (1 - weights.sum(2, keepdim=True)).clamp_min_(0)
    return (weights @ exp_avg_sq).addcmul_(uncovered, exp_avg_sq.mean(1, keepdim=True))


def facing(cores: Tensor, side: int) -> Tensor:
    """The right side is the left side of the transpose."""
    return cores.mT if side == RIGHT else cores


class Momentum(NamedTuple):
    """What a new basis should span, together with the step's sketch."""

    exp_avg: Tensor
    beta1: float


class BasisChange(NamedTuple):
    side: int
    overlap: Tensor
    """(b, r, r): takes a core that faces `side` from the old basis to the new."""
    exp_avg: Tensor
    """The momentum in the new basis, facing `side`."""


class Rule(ABC):
    """Keeps its fields in a `State` that it shares with a compressor."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its fields, for one matrix. They begin as zeros."""

    @abstractmethod
    def momentum(self, state: State, group: Hyperparameters) -> Momentum: ...

    @abstractmethod
    def follow(self, state: State, change: BasisChange) -> None: ...

    @abstractmethod
    def direction(self, state: State, cores: Tensor, step: int, group: Hyperparameters, from_sketch: bool) -> Tensor:
        """Cores (b, r, r) -> directions (b, r, r)."""

    @abstractmethod
    def step_size(self, group: Hyperparameters) -> float: ...


class CoreAdam(Rule):
    """Adam, with its moments in the cores."""

    def __init__(self, rank: int, shorter_side: int, scale: float, behind_residual: bool) -> None:
        self._rank, self._scale = rank, scale
        # Waiting in the residual is momentum of a kind, and a gradient waits longer behind a smaller core.
        self._shortening = min(max(shorter_side / (2 * rank), 1), MOST_SHORTENING) if behind_residual else 1

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((EXP_AVG, EXP_AVG_SQ), (self._rank, self._rank))

    def momentum(self, state: State, group: Hyperparameters) -> Momentum:
        return Momentum(state[EXP_AVG], self._betas(group)[0])

    def follow(self, state: State, change: BasisChange) -> None:
        rotated = rotate_second_moment(facing(state[EXP_AVG_SQ], change.side), change.overlap)
        state[EXP_AVG] = facing(change.exp_avg, change.side).contiguous()
        state[EXP_AVG_SQ] = facing(rotated, change.side).contiguous()

    def direction(self, state: State, cores: Tensor, step: int, group: Hyperparameters, from_sketch: bool) -> Tensor:
        # A sketch brings gradient that has already waited in the residual, so it is applied ahead of the momentum.
        moments = state[EXP_AVG], state[EXP_AVG_SQ]
        return adam_direction(cores, *moments, step, self._betas(group), group["eps"], nesterov=from_sketch)

    def step_size(self, group: Hyperparameters) -> float:
        return float(group["lr"]) * self._scale

    def _betas(self, group: Hyperparameters) -> tuple[float, float]:
        beta1, beta2 = group["betas"]
        return beta1**self._shortening, beta2
