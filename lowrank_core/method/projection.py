"""From matrices to cores and sketches, and the error feedback that keeps what they miss.

A leading `b` counts matrices of one shape. `k` is a run of the m rows: everything here is a sum over rows, which is
what lets a rank work on its own shard.
"""

import torch
from torch import Tensor

LEFT, RIGHT = 0, 1
"""Which basis a sketch refreshes. A left sketch is G V (m, r), and a right sketch is Gᵀ U (n, r)."""
BASES = ("left_basis", "right_basis")
ENERGIES = ("row_energy", "column_energy")
RESIDUAL = "residual"
"""These are the names that checkpoints give to the state of a compressed matrix."""


def add_left_sketch(sketch: Tensor, rows: Tensor, right_basis: Tensor, is_first: bool) -> None:
    """In place: sketch (b, k, r) += rows (b, k, n) @ right_basis (b, n, r). A first term overwrites it."""
    sketch.baddbmm_(rows, right_basis, beta=int(not is_first))


def add_right_sketch(sketch: Tensor, rows: Tensor, left_basis: Tensor, is_first: bool) -> None:
    """In place: sketch (b, n, r) += rows (b, k, n).T @ left_basis (b, k, r). A first term overwrites it."""
    sketch.baddbmm_(rows.mT, left_basis, beta=int(not is_first))


def scale_rows(matrices: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """(b, m, r) times scale (b, m), as `dtype`, in one pass."""
    return torch.mul(matrices, scale[..., None], out=matrices.new_empty(matrices.shape, dtype=dtype))


def equalized_plus_residual(rows: Tensor, row_scale: Tensor, column_scale: Tensor, residual: Tensor) -> Tensor:
    """rows (b, k, n), scaled by row_scale (b, k) and column_scale (b, n), plus residual (b, k, n)."""
    scaled = rows * row_scale[..., None]
    return torch.addcmul(residual, scaled, column_scale[:, None], out=scaled)


def as_factors(sent: Tensor, left_basis: Tensor, right_basis: Tensor, side: int | None) -> tuple[Tensor, Tensor]:
    """A core or a sketch as two factors, (b, m, r) and (b, n, r), whose product is the matrix that it stands for."""
    if side is None:
        return left_basis, right_basis @ sent.mT  # a core: U C Vᵀ
    if side == LEFT:
        return sent, right_basis  # a left sketch: S Vᵀ
    return left_basis, sent  # a right sketch: U Sᵀ


def keep_unsent(
    residual: Tensor, rows: Tensor, left: Tensor, right: Tensor, share: float, column_scale: Tensor
) -> None:
    """In place: residual (b, k, n) += (rows - share * left (b, k, r) @ right (b, n, r).T) * column_scale (b, n).

    So the residual is passed over only once. Uses up `rows`.
    """
    unsent = rows.baddbmm_(left, right.mT, alpha=-share)
    residual.addcmul_(unsent, column_scale[:, None])
