"""Coordinates in which the strongest directions stand apart, and the turning of the bases that track them.

On a side with the basis U (m×r), a matrix G has r + m coordinates: UᵀG, and then what U leaves of G. That keeps lengths
as a rotation would, but needs only r columns. The functions work on the rows; pass the transpose for the columns.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.method.refresh import cholesky_qr

PULL = 0.64
"""How far a correlation moves a basis."""
LARGEST_CORRELATION, LARGEST_RATIO = 0.55, 4


def into_frame(cores: Tensor, basis: Tensor) -> None:
    """In place. `cores` (b, r + m, n) has the matrices in its last m rows."""
    strong, rest = cores.tensor_split([basis.shape[2]], 1)
    rest.baddbmm_(basis, strong.copy_(basis.mT @ rest), alpha=-1)


def out_of_frame(cores: Tensor, basis: Tensor) -> None:
    """Undo `into_frame`. What the last m rows have inside the basis is dropped, so their noise stays out of it."""
    strong, rest = cores.tensor_split([basis.shape[2]], 1)
    rest.baddbmm_(basis, strong.baddbmm_(basis.mT, rest, alpha=-1))


class Statistics(NamedTuple):
    """A node's means along the rows. They are whitened by the columns' energies, as in KL-Shampoo."""

    squares: Tensor
    """(b, r + m)"""
    products: Tensor
    """(b, r, r + m): each strong row times every row."""


def measure(cores: Tensor, column_energy: Tensor, rank: int) -> Statistics:
    whitened = cores * (column_energy * cores.shape[2]).rsqrt_().to(cores.dtype)[:, None]
    squares = torch.linalg.vector_norm(whitened, dim=2, dtype=column_energy.dtype).square_()
    return Statistics(squares, whitened[:, :rank] @ whitened.mT)


def correlations(sums: Statistics) -> Tensor:
    """Return (b, r, r + m): how each strong row goes with the weaker ones. They are at most 1, even in a spike."""
    inverse_lengths = sums.squares.rsqrt()
    strong = inverse_lengths[:, : sums.products.shape[1], None]
    return (sums.products * strong).mul_(inverse_lengths[:, None]).nan_to_num_(0, 0, 0).triu_(1)


def turned(basis: Tensor, mean_correlations: Tensor, energy: Tensor) -> Tensor:
    """Return the basis after one damped step of subspace iteration."""
    roots = energy.sqrt()
    ratios = (roots[:, None] / roots[:, : basis.shape[2], None]).clamp_max_(LARGEST_RATIO)
    columns = ratios.mul_(mean_correlations.clamp(-LARGEST_CORRELATION, LARGEST_CORRELATION)).mul_(PULL).triu_(1).mT
    columns.diagonal(dim1=1, dim2=2).fill_(1)
    out_of_frame(columns, basis)
    return cholesky_qr(columns[:, basis.shape[2] :])[0]
