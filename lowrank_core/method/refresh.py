"""New bases from sketches. A leading `b` counts matrices of one shape."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from .equalize import sum_of_squares

TRACE = 1e-4
"""This much of the old basis decides the columns of the new one that a zero or rank-deficient sketch leaves open."""
SMALLEST_MOMENTUM = 1e-30
RELATIVE_SHIFT, ABSOLUTE_SHIFT = 1e-13, 1e-100


def seeded_normal(seed: int, label: str, *shape: int) -> Tensor:
    """The same numbers on every rank, device and back end."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {label}".encode()))
    return torch.randn(shape, generator=generator, device="cpu")


def orthonormalize(columns: Tensor) -> Tensor:
    """(b, m, r) -> an orthonormal basis of the columns. Its signs are fixed, so every device finds the same one."""
    basis, triangle = torch.linalg.qr(columns)
    signs = torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0)
    return basis.mul_(signs[..., None, :])


def cholesky_qr(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The same basis from batched matmuls, and its triangle (b, r, r).

    Squaring the condition number takes fp64. The shift keeps the factorization from failing: at worst, a dependent
    column comes out short.
    """
    vectors = columns.double().mT
    gram = vectors @ vectors.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + RELATIVE_SHIFT).add_(ABSOLUTE_SHIFT)
    lower = torch.linalg.cholesky_ex(gram).L
    basis = torch.linalg.solve_triangular(lower, vectors, upper=False).mT
    return basis.to(columns.dtype), lower.mT.to(columns.dtype)


class Refreshed(NamedTuple):
    basis: Tensor
    core: Tensor
    """The sketch in the new basis."""
    overlap: Tensor
    """(b, r, r): takes a core from the old basis to the new."""
    exp_avg: Tensor
    """The first moment in the new basis."""
    old_core: Tensor
    """What the outgoing basis would have caught of the sketch."""


def refresh(sketch: Tensor, basis: Tensor, exp_avg: Tensor, beta1: float) -> Refreshed:
    """Replace the left basis (b, m, r); for the right one, pass the transposed first moment. Uses up `sketch`.

    `sketch` (b, m, r) is the averaged (gradient + residual) @ right_basis. Refreshing the sides in turn is subspace
    iteration from a random start, that is, a randomized SVD spread over steps. The sketch also holds the step's core,
    so it is sent in the core's place. The new basis spans the new momentum exactly, so the change loses none of it.
    """
    momentum = sketch.baddbmm_(basis, exp_avg, beta=1 - beta1, alpha=beta1)
    largest = torch.maximum(momentum.amax((1, 2), keepdim=True), -momentum.amin((1, 2), keepdim=True))
    trace = largest.clamp_min(SMALLEST_MOMENTUM).mul_(TRACE)
    new_basis, triangle = cholesky_qr(momentum.addcmul_(basis, trace))
    overlap = new_basis.mT @ basis
    carried = overlap @ exp_avg

    # The triangle is the momentum in the new basis, so both cores follow from it with no further pass over the rows.
    in_new_basis = torch.addcmul(triangle, overlap, trace, value=-1).mul_(largest > 0)
    in_old_basis = overlap.mT @ triangle
    in_old_basis.diagonal(dim1=1, dim2=2).sub_(trace[:, 0])
    core = in_new_basis.sub_(carried, alpha=beta1).div_(1 - beta1)
    old_core = in_old_basis.sub_(exp_avg, alpha=beta1).div_(1 - beta1)
    return Refreshed(new_basis, core, overlap, carried, old_core)


def captured_share(total: Tensor, old_core: Tensor, steps: int) -> Tensor:
    """(b,): the share of a step's gradient, within the sketched slice, that the outgoing basis would have caught.

    `total` (b,) is the sketch's sum of squares. What lies outside the basis has piled up for `steps` steps.
    """
    inside = sum_of_squares(old_core.flatten(1))
    outside = (total - inside).clamp_min_(0) / steps
    return (inside / (inside + outside)).nan_to_num_(1.0)
