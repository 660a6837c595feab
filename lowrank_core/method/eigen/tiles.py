"""Which entries are due at a step. They go in square tiles, each at a rate that grows with its variance.

Every step sends the same number of a slab's tiles: those whose weight times their wait is largest. That is worked out
in integers that every node has, so no index is sent, and the host need not wait for the device.
"""

import torch
from torch import Tensor

SIDE = 4
LONGEST_WAIT = 1 << 14
"""With weights of up to 2^24, this keeps a priority within 63 bits for a slab of 2^24 tiles."""
_BITS_OF_1024 = (127 + 10) << 23

Powers = tuple[float, float]
"""A tile's weight is the product of its rows' and its columns' energies, raised to these."""


def as_tiles(cores: Tensor) -> Tensor:
    """Return a view of (b, m, n) as (b, m / SIDE, n / SIDE, SIDE, SIDE)."""
    return cores.unflatten(2, (-1, SIDE)).unflatten(1, (-1, SIDE)).transpose(2, 3)


class Due:
    """The tiles that a step sends. `waits` has the steps since each tile was last sent, before this one."""

    def __init__(self, waits: Tensor, energies: tuple[Tensor, Tensor], powers: Powers, count: int) -> None:
        slabs, rows, columns = waits.shape
        row_weights, column_weights = map(_integer_powers, energies, powers)
        weights = _by_tile(row_weights.mul_(rows * columns), column_weights)
        tie_breaks = torch.arange(rows * columns, 0, -1, device=waits.device).view(rows, columns)
        priorities = torch.addcmul(tie_breaks, weights, waits.int().add_(1))
        places = priorities.flatten(1).topk(count, sorted=False).indices.sort().values
        self.index = torch.arange(slabs, device=waits.device)[:, None], places // columns, places % columns
        self.waits = waits[self.index].add_(1)

    def of(self, cores: Tensor) -> Tensor:
        """Return a copy of these tiles of (b, m, n), as (b, count, SIDE, SIDE)."""
        return as_tiles(cores)[self.index]

    def write(self, cores: Tensor, values: Tensor) -> None:
        as_tiles(cores)[self.index] = values

    def spreads(self, row_energy: Tensor, column_energy: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the standard deviation of what has gathered in each entry during its wait."""
        slabs, rows, columns = self.index
        row_roots, column_roots = (
            each.sqrt().to(dtype).unflatten(1, (-1, SIDE)) for each in (row_energy, column_energy)
        )
        of_rows = row_roots[slabs, rows].mul_(self.waits.sqrt()[..., None])
        of_columns = column_roots[slabs, columns]
        return of_rows[..., None] * of_columns[..., None, :]

    def count_step(self, waits: Tensor) -> None:
        """In place."""
        waits.add_(1).clamp_max_(LONGEST_WAIT)[self.index] = waits.new_zeros(())


def mean_waits(energies: tuple[Tensor, Tensor], powers: Powers, count: int) -> Tensor:
    """Return, for each tile, about how many steps its gradient waits on average."""
    rates = _by_tile(*map(torch.pow, energies, powers))
    for _ in range(3):  # What the strongest tiles cannot use goes to the others.
        rates.mul_(count / rates.sum((1, 2), keepdim=True)).clamp_max_(1)
    return rates.reciprocal_().sub_(1).div_(2)


def _by_tile(row_weights: Tensor, column_weights: Tensor) -> Tensor:
    rows, columns = (each.unflatten(1, (-1, SIDE)).sum(2) for each in (row_weights, column_weights))
    return rows[:, :, None] * columns[:, None]


def _integer_powers(energy: Tensor, power: float) -> Tensor:
    """Return 1 to 1,025, about in proportion to this power. A float's bits are its logarithm, to within 0.09."""
    logs = energy.float().view(torch.int32)
    below_largest = (logs.amax(1, keepdim=True) - logs) // 64 * round(64 * power)
    return (_BITS_OF_1024 - below_largest).view(torch.float32).long().add_(1)
