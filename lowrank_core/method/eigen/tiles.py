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


class Due:
    """The tiles that a step sends. `waits` has the steps since each tile was last sent, before this one."""

    def __init__(self, waits: Tensor, energies: tuple[Tensor, Tensor], powers: Powers, count: int) -> None:
        self._slabs, self._rows, self._columns = slabs, rows, columns = waits.shape
        row_weights, column_weights = map(_integer_powers, energies, powers)
        weights = _by_tile(row_weights.mul_(rows * columns), column_weights)
        tie_breaks = torch.arange(rows * columns, 0, -1, device=waits.device).view(rows, columns)
        priorities = torch.addcmul(tie_breaks, weights, waits.int().add_(1)).flatten(1)
        chosen = priorities.topk(count, sorted=False).indices
        is_due = torch.zeros_like(priorities, dtype=torch.bool).scatter_(1, chosen, True)
        self._places = is_due.flatten().nonzero_static(size=slabs * count).flatten()
        """Of the tiles, counted through all slabs, in rising order."""
        self._first_lines = self._places.add(self._places // columns, alpha=(SIDE - 1) * columns)
        """A line is one row of a tile. This is where each tile's first one is among all lines."""

    def of(self, cores: Tensor) -> Tensor:
        """Return a copy of these tiles of (b, m, n), as (b, count, SIDE, SIDE)."""
        return _from_each_line(cores)[self._first_lines].view(cores.dtype).view(self._slabs, -1, SIDE, SIDE)

    def write(self, cores: Tensor, values: Tensor) -> None:
        tiles = _from_each_line(cores)
        tiles[self._first_lines] = values.reshape(-1, SIDE, SIDE).view(tiles.dtype)

    def spreads(self, row_energy: Tensor, column_energy: Tensor, waits: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the standard deviation of what has gathered in each entry during its wait."""
        row_roots, column_roots = (each.sqrt().to(dtype).view(-1, SIDE) for each in (row_energy, column_energy))
        rows = self._places // self._columns
        columns = (self._places % self._columns).add_(rows // self._rows, alpha=self._columns)
        of_rows = row_roots.index_select(0, rows).mul_(waits.view(-1)[self._places].add_(1).sqrt_()[:, None])
        return (of_rows[..., None] * column_roots.index_select(0, columns)[:, None]).unflatten(0, (self._slabs, -1))

    def count_step(self, waits: Tensor) -> None:
        """In place."""
        waits.add_(1).clamp_max_(LONGEST_WAIT).view(-1).index_fill_(0, self._places, 0)


def _from_each_line(cores: Tensor) -> Tensor:
    """Return a view of contiguous (b, m, n) whose entry k is the tile that begins at line k.

    Its elements are as wide as a line, or as there are, because indexing costs the same for any width.
    """
    wide = torch.int64 if cores.element_size() == 2 else torch.complex128
    lines, a_row = cores.view(-1, SIDE).view(wide), cores.shape[2] // SIDE
    count, width = lines.shape
    return lines.as_strided((count - (SIDE - 1) * a_row, SIDE, width), (width, a_row * width, 1))


def by_band(cores: Tensor) -> Tensor:
    """Return a view of (b, m, n) as (b, m / SIDE, SIDE, n)."""
    return cores.unflatten(1, (-1, SIDE))


def along_bands(by_tile: Tensor) -> Tensor:
    """Return a number for each tile as (b, m / SIDE, 1, n), which broadcasts to `by_band`."""
    return by_tile[..., None].expand(-1, -1, -1, SIDE).flatten(2)[:, :, None]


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
