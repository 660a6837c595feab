"""Factors that bring all rows, or all columns, of a matrix to one magnitude."""

import torch
from torch import Tensor

FLOOR = 0.1
"""Of a row's energy, relative to the mean. It bounds how far a quiet row is scaled up."""
MEMORY = 20
"""The number of sketches that a running energy averages."""


def equalizer(energy: Tensor) -> Tensor:
    """Running mean squares (b, m) -> factors (b, m). They are 1 before anything is known."""
    mean = energy.mean(1, keepdim=True)
    return torch.where(mean > 0, (energy / mean).add_(FLOOR).rsqrt_(), 1.0)


def track_energy(energy: Tensor, sketched: Tensor, sketches_seen: int, equalized: bool = True) -> None:
    """In place. `sketched` (b, m) is the mean square of a sketch's rows, so equalizing costs no traffic.

    The energy of a row that has had no gradient stays exactly zero.
    """
    before_equalizing = sketched / equalizer(energy).square_() if equalized else sketched
    energy.lerp_(before_equalizing, 1 / min(sketches_seen, MEMORY))


def sum_of_squares(rows: Tensor) -> Tensor:
    """Over the last dimension, with no temporary."""
    return torch.linalg.vector_norm(rows, dim=-1).square_()
