"""The method, as pure functions. A step is: project, exchange (wire.py), update, lift.

A leading `b` counts matrices of one shape, which are handled together. `k` is a run of the m rows: projecting and
lifting are sums over rows, which is what lets a rank work on its own shard.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.comm.collectives import Group, all_gather, gather_rows, share_rows

LEFT, RIGHT = 0, 1
"""Which basis a sketch refreshes."""

EQUALIZER_FLOOR = 0.1
EQUALIZER_MEMORY = 20
TRACE = 1e-4
"""This much of the old basis decides the columns of the new one that a zero or rank-deficient sketch leaves open."""


def project(rows: Tensor, left_basis: Tensor, right_basis: Tensor) -> Tensor:
    """rows (k, n), left_basis (k, r), right_basis (n, r) -> these rows' term of the core (r, r)."""
    return torch.linalg.multi_dot([left_basis.T, rows, right_basis])


def update(
    gradient: Tensor, first: Tensor, second: Tensor, step: int, betas: tuple[float, float], eps: float, ahead: bool
) -> Tensor:
    """Adam. Moves the moments in place and returns the direction. `ahead` takes Nesterov's extra step of momentum."""
    first.lerp_(gradient, 1 - betas[0])
    second.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
    momentum = first.lerp(gradient, 1 - betas[0]) if ahead else first
    return momentum / (second / (1 - betas[1] ** step)).sqrt_().add_(eps).mul_(1 - betas[0] ** step)


def shortened(beta1: float, side: int, rank: int) -> float:
    """The beta1 of a core whose gradient has already waited in the residual, which is momentum of a kind."""
    return beta1 ** min(max(side / (2 * rank), 1), 4)


def even_out(left_basis: Tensor, direction: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Rescale left_basis (b, m, r) and, in place, right = right_basis @ direction.T (b, n, r), so that all rows and
    all columns of the update get steps of about one size, as they do in AdamW."""
    rows, columns = equalizer(sum_of_squares(left_basis @ direction)), equalizer(sum_of_squares(right))
    return left_basis * rows[..., None], right.mul_(columns[..., None])


def lift(rows: Tensor, left: Tensor, right: Tensor, step_size: float, decay: float) -> None:
    """In place: rows (k, n) <- decay * rows - step_size * left (k, r) @ right (n, r).T."""
    rows.addmm_(left, right.T, beta=decay, alpha=-step_size)


def orthonormalize(columns: Tensor) -> Tensor:
    """(b, m, r) -> an orthonormal basis of the columns. Its signs are fixed, so every device finds the same one."""
    basis, triangle = torch.linalg.qr(columns)
    return basis.mul_(torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0)[..., None, :])


def cholesky_qr(columns: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The same basis from batched matmuls, and its triangle (b, r, r). Each rank of `group` has some rows (b, k, r).

    Squaring the condition number takes fp64. The shift keeps the factorization from failing: at worst, a dependent
    column comes out short.
    """
    vectors = columns.double().mT
    gram = all_gather(vectors @ vectors.mT, group).sum(0)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-13 * diagonal + 1e-30
    lower = torch.linalg.cholesky_ex(gram).L
    basis = torch.linalg.solve_triangular(lower, vectors, upper=False).mT
    return basis.to(columns.dtype), lower.mT.to(columns.dtype)


class Refreshed(NamedTuple):
    basis: Tensor
    core: Tensor
    first: Tensor
    second: Tensor
    old_core: Tensor
    """What the outgoing basis would have caught of the sketch."""


def refresh(
    sketch: Tensor, basis: Tensor, first: Tensor, second: Tensor, beta1: float, group: Group = None
) -> Refreshed:
    """Replace the left basis; for the right one, pass transposed moments. The ranks of `group` share out the rows.

    `sketch` (b, m, r) is the averaged (gradient + residual) @ right_basis. Refreshing the sides in turn is subspace
    iteration from a random start, that is, a randomized SVD spread over steps. The sketch also holds the step's core,
    so it is sent in the core's place. The new basis spans the new momentum exactly, so the change loses none of it.
    """
    old = share_rows(basis, group)
    momentum = torch.baddbmm(share_rows(sketch, group), old, first, beta=1 - beta1, alpha=beta1)
    largest = all_gather(momentum.abs().amax((1, 2), keepdim=True), group).amax(0)
    largest.clamp_min_(torch.finfo(momentum.dtype).tiny)
    new, triangle = cholesky_qr(momentum.div_(largest).add_(old, alpha=TRACE), group)
    overlap = all_gather(new.mT @ old, group).sum(0)
    carried, weights = overlap @ first, overlap.square()
    uncovered = (1 - weights.sum(2, keepdim=True)).clamp_min_(0)

    # The triangle is the momentum in the new basis, so both cores follow from it with no further pass over the rows.
    in_old_basis = overlap.mT @ triangle
    in_old_basis.diagonal(dim1=1, dim2=2).sub_(TRACE)
    return Refreshed(
        basis=gather_rows(new, basis.shape[1], group),
        core=triangle.sub(overlap, alpha=TRACE).mul_(largest).sub_(carried, alpha=beta1).div_(1 - beta1),
        first=carried,
        second=weights @ second + uncovered * second.mean(1, keepdim=True),
        old_core=in_old_basis.mul_(largest).sub_(first, alpha=beta1).div_(1 - beta1),
    )


def equalizer(energy: Tensor) -> Tensor:
    """Running mean squares (b, m) -> factors that bring all rows to one magnitude. 1 before anything is known."""
    mean = energy.mean(1, keepdim=True)
    return torch.where(mean > 0, (energy / mean + EQUALIZER_FLOOR).rsqrt(), 1.0)


def track_energy(energy: Tensor, sketched: Tensor, sketches_seen: int) -> None:
    """In place. `sketched` (b, m) is the mean square of a sketch's rows, so equalizing costs no traffic."""
    energy.lerp_(sketched / equalizer(energy).square(), 1 / min(sketches_seen, EQUALIZER_MEMORY))


def captured_share(total: Tensor, old_core: Tensor, steps: int) -> Tensor:
    """(b,): the share of a step's gradient, within the sketched slice, that the outgoing basis would have caught.

    `total` (b,) is the sketch's sum of squares. What lies outside the basis has piled up for `steps` steps.
    """
    inside = sum_of_squares(old_core).sum(1)
    outside = (total - inside).clamp_min_(0) / steps
    return (inside / (inside + outside)).nan_to_num_(1.0)


def sum_of_squares(rows: Tensor) -> Tensor:
    """Over the last dimension, with no temporary."""
    return torch.linalg.vector_norm(rows, dim=-1).square_()
