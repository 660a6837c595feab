"""Momentum behind a compressor: how it is shortened, and how it passes from one basis to the next."""

from typing import NamedTuple

from torch import Tensor

from .projection import RIGHT

MOST_SHORTENING = 12


def shortening(rank: int, shorter_side: int) -> float:
    """The power to which a momentum is raised. It is 1 at full rank.

    Waiting in the residual is momentum of a kind, and a gradient waits longer behind a smaller core.
    """
    return min(2 * shorter_side / rank - 1, MOST_SHORTENING)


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
