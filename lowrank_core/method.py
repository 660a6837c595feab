"""The method, as pure functions. A step is: project, exchange (wire.py), update, lift.

A leading `b` counts matrices of one shape, which are handled together. `k` is a run of the m rows: projecting and
lifting are sums over rows, which is what lets a rank work on its own shard.
"""

import torch
from torch import Tensor

from .collectives import Group, all_gather, position, size
from .spans import ceil_div, pad_to

LEFT, RIGHT = 0, 1
"""Which basis a sketch refreshes."""

EQUALIZER_FLOOR = 0.1
EQUALIZER_MEMORY = 20


def project(rows: Tensor, left_basis: Tensor, right_basis: Tensor) -> Tensor:
    """rows (k, n), left_basis (k, r), right_basis (n, r) -> these rows' term of the core (r, r)."""
    return left_basis.T @ rows @ right_basis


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
    """Rescale left_basis (b, m, r) and right = direction @ right_basis.T (b, r, n), so that all rows and all columns
    of their product get steps of about one size, as they do in AdamW."""
    row_energy, column_energy = (left_basis @ direction).square_().sum(2), right.square().sum(1)
    return left_basis * equalizer(row_energy)[..., None], right * equalizer(column_energy)[:, None]


def lift(rows: Tensor, left_basis: Tensor, direction_right: Tensor, step_size: float, decay: float) -> None:
    """In place: rows (k, n) <- decay * rows - step_size * left_basis (k, r) @ direction_right (r, n)."""
    rows.addmm_(left_basis, direction_right, beta=decay, alpha=-step_size)


def orthonormalize(columns: Tensor) -> Tensor:
    """(b, m, r) -> an orthonormal basis of the columns. Its signs are fixed, so every device finds the same one."""
    basis, triangle = torch.linalg.qr(columns)
    return basis.mul_(torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0)[..., None, :])


def cholesky_orthonormalize(columns: Tensor, group: Group = None) -> Tensor:
    """The same basis from batched matmuls, for columns of full rank. The ranks of `group` share out the rows.

    Squaring the condition number takes fp64. The shift keeps the factorization from failing: at worst, a dependent
    column comes out short.
    """
    rows, step = columns.shape[1], ceil_div(columns.shape[1], size(group))
    mine = pad_to(columns[:, position(group) * step :][:, :step].mT, step).mT.double()
    gram = all_gather(mine.mT @ mine, group).sum(0)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-13 * diagonal + 1e-30
    triangle = torch.linalg.cholesky_ex(gram, upper=True).L
    basis = torch.linalg.solve_triangular(triangle, mine, upper=True, left=False).to(columns.dtype)
    return all_gather(basis, group).transpose(0, 1).flatten(1, 2)[:, :rows].contiguous()


def refresh(
    sketch: Tensor, basis: Tensor, first: Tensor, second: Tensor, beta1: float, group: Group = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Replace the left basis; for the right one, pass transposed moments. Returns (basis, core, first, second).

    `sketch` (b, m, r) is the averaged (gradient + residual) @ right_basis. Refreshing the sides in turn is subspace
    iteration from a random start, that is, a randomized SVD spread over steps. The sketch also holds the step's core,
    so it is sent in the core's place. The new basis spans the new momentum exactly, so the change loses none of it.
    """
    momentum = torch.baddbmm(sketch, basis, first, beta=1 - beta1, alpha=beta1)
    # A trace of the old basis decides the columns that a zero or rank-deficient sketch leaves open.
    largest = momentum.abs().amax((1, 2), keepdim=True).clamp_min_(torch.finfo(momentum.dtype).tiny)
    new = cholesky_orthonormalize(momentum.div_(largest).add_(basis, alpha=1e-4), group)
    overlap = new.mT @ basis
    weights = overlap.square()
    uncovered = (1 - weights.sum(2, keepdim=True)).clamp_min_(0)
    return new, new.mT @ sketch, overlap @ first, weights @ second + uncovered * second.mean(1, keepdim=True)


def equalizer(energy: Tensor) -> Tensor:
    """Running mean squares (b, m) -> factors that bring all rows to one magnitude. 1 before anything is known."""
    mean = energy.mean(1, keepdim=True)
    return torch.where(mean > 0, (energy / mean + EQUALIZER_FLOOR).rsqrt(), 1.0)


def track_energy(energy: Tensor, sketch: Tensor, sketches_seen: int) -> None:
    """In place. The rows of a sketch (b, m, r) are samples of the matrix's rows, so equalizing costs no traffic."""
    energy.lerp_(sketch.square().mean(2) / equalizer(energy).square(), 1 / min(sketches_seen, EQUALIZER_MEMORY))


def captured_share(sketch: Tensor, basis: Tensor, steps: int) -> Tensor:
    """(b,): the share of a step's gradient, within the sketched slice, that the outgoing basis would have caught.

    What lies outside the basis has been piling up in the residual for `steps` steps.
    """
    inside = (basis.mT @ sketch).square().sum((1, 2))
    outside = (sketch.square().sum((1, 2)) - inside).clamp_min_(0) / steps
    return (inside / (inside + outside)).nan_to_num_(1.0)
