"""From a direction in the core to a change of the weights."""

from torch import Tensor

from .equalize import equalizer, sum_of_squares


def update_factors(
    left_basis: Tensor, right_basis: Tensor, direction: Tensor, live_rows: Tensor, even: bool
) -> tuple[Tensor, Tensor]:
    """U (b, m, r), V (b, n, r), N (b, r, r) -> two factors of the update U N Vᵀ, (b, m, r) and (b, n, r).

    Only `live_rows` (b, m) move. With `even`, they and all columns get steps of about one size, as they do in AdamW.
    """
    right = right_basis @ direction.mT
    if not even:
        return left_basis * live_rows[..., None], right
    row_scale = equalizer(sum_of_squares(left_basis @ direction)).mul_(live_rows)
    column_scale = equalizer(sum_of_squares(right))
    return left_basis * row_scale[..., None], right.mul_(column_scale[..., None])


def lift(rows: Tensor, left: Tensor, right: Tensor, step_size: float, decay: float) -> None:
    """In place: rows (k, n) <- decay * rows - step_size * left (k, r) @ right (n, r).T."""
    rows.addmm_(left, right.T, beta=decay, alpha=-step_size)
