"""One node's step for a stack of slabs. A slab is a matrix, an expert, or a run of the rows of a very large matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_core.method.adam import EXP_AVG
from lowrank_core.method.drift import drift
from lowrank_core.method.equalize import sum_of_squares
from lowrank_core.method.momentum import facing
from lowrank_core.method.projection import BASES, ENERGIES, LEFT, RESIDUAL, RIGHT
from lowrank_core.spans import round_up

from . import energies, frame, tiles, update
from .frame import Statistics
from .tiles import SIDE, Due

SQUARES = ("unsent_row_squares", "unsent_column_squares")
PRODUCTS = ("unsent_row_products", "unsent_column_products")
"""A node's sums of `Statistics`, since the side was last refreshed."""
WAITS, PEAK, ROW_SQUARES = "tile_waits", "peak_rms", "row_squares"
LIVE_ROWS = "live_rows"
"""It is 1 for each row of the matrix that some node has reported a gradient for. The others do not move."""
LARGE_FIELDS = (RESIDUAL, EXP_AVG)
"""They have a number for every entry, and can be offloaded."""
ROUNDED_FIELDS = (*LARGE_FIELDS, *PRODUCTS)
"""They are kept in bf16, unless the wire has 16 bits or more."""

URGENCY, TOKEN_URGENCY = 0.625, 0.5
"""An entry is sent at a rate in proportion to this power of its variance."""
EARLY_BOOST, TABLE_BOOST = 2, 1.1
"""A step that drifts is longer by this many times its length: early in a run, and later in a table.

Whitening would else slow the start, and a short fine-tuning. Later on, a longer step in a hidden matrix costs loss.
"""
EARLY_STEPS = 16
"""The early boost is whole for so many steps, and fades in as many more."""
LEAST_DRIFT = 0.5
"""Up to this, a hidden matrix does not count as drifting: its few strongest entries often agree by chance."""

SILENT_DECAY = 0.9
"""A step's factor on the residual of a slab that has no gradient on any node, such as an expert with no tokens.

Its rounding errors would die out more slowly than the peak that scales a step, and so keep the weights moving.
"""

State = Mapping[str, Tensor]
"""Fields (b, ...) by the names that checkpoints give them."""


@dataclass(frozen=True)
class Slab:
    rows: int
    columns: int
    rank: int
    is_table: bool
    """Whether its rows are tokens. Those have no basis."""

    @property
    def ranks(self) -> tuple[int, int]:
        return 0 if self.is_table else self.rank, self.rank

    @property
    def lengths(self) -> tuple[int, int]:
        """Return the shape in the frame, which is padded to whole tiles."""
        return round_up(self.ranks[LEFT] + self.rows, SIDE), round_up(self.ranks[RIGHT] + self.columns, SIDE)

    @property
    def tiles(self) -> int:
        return self.lengths[LEFT] * self.lengths[RIGHT] // SIDE**2

    def count_within(self, entries: int) -> int:
        """Return how many slabs are worked on at once, if temporaries should have so many entries."""
        return max(1, entries // (self.tiles * SIDE**2))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of its fields."""
        rows, columns = self.lengths
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys((RESIDUAL, EXP_AVG), self.lengths)
        shapes |= {WAITS: (rows // SIDE, columns // SIDE), PEAK: (1, 1), LIVE_ROWS: (rows - self.ranks[LEFT],)}
        for side, (length, rank) in enumerate(zip(self.lengths, self.ranks)):
            shapes |= {BASES[side]: (length - rank, rank), ENERGIES[side]: (length,)}
            shapes |= {SQUARES[side]: (length,), PRODUCTS[side]: (rank, length)}
        return shapes | ({ROW_SQUARES: (rows,)} if self.is_table else {})


class Refresh(NamedTuple):
    """A step's refresh of one side's energies and basis."""

    side: int
    steps_measured: int
    is_first: bool


class Offer(NamedTuple):
    """What a node sends, or the mean of that over the nodes. Only a refresh has the last two."""

    entries: Tensor
    """The due tiles, each entry divided by its spread."""
    energy_changes: Tensor | None = None
    correlations: Tensor | None = None


class Step(NamedTuple):
    number: int
    """It is counted from 1."""
    beta1: float
    eps: float
    correction: float
    """The offer should have had this many times its factor. Where that is over 1, the rest stays in the residual."""


class Stack:
    """It is made anew for each half of a step, since keeping the gradients in the frame would take as much memory."""

    def __init__(
        self,
        slab: Slab,
        state: State,
        gradients: Sequence[Tensor],
        factor: float,
        tiles_a_step: int,
        due: Due | None = None,
    ) -> None:
        """Large temporaries have the dtype of `gradients`, which are runs (k, m, n) of slabs and count `factor` times.

        `due` is that of the step's first half.
        """
        self._slab, self._state, self._tiles_a_step = slab, state, tiles_a_step
        self._energies = state[ENERGIES[LEFT]], state[ENERGIES[RIGHT]]
        self._powers = TOKEN_URGENCY if slab.is_table else URGENCY, URGENCY
        self._bases = {side: state[BASES[side]].to(gradients[0].dtype) for side in (LEFT, RIGHT) if slab.ranks[side]}
        self._cores = self._padded(gradients, factor)
        self._row_sizes = sum_of_squares(self._without_strong(self._cores)) if LEFT in self._bases else None
        for side, basis in self._bases.items():
            frame.into_frame(facing(self._cores, side), basis)
        self.due = due or Due(state[WAITS], self._energies, self._powers, tiles_a_step)
        row_energy = self._energies[LEFT] * state[LIVE_ROWS] if slab.is_table else self._energies[LEFT]
        self._spreads = self.due.spreads(row_energy, self._energies[RIGHT], state[WAITS], self._cores.dtype)

    def offer(self, refresh: Refresh | None) -> Offer:
        """Return what this node sends. It changes no state."""
        waiting = self.due.of(self._cores).add_(self.due.of(self._state[RESIDUAL]))
        entries = waiting.div_(self._spreads)
        if self._slab.is_table:
            entries.nan_to_num_(0, 0, 0)  # A row that is not live has no spread.
        if refresh is None:
            return Offer(entries)
        side = refresh.side
        sums = self._measure(side)
        sums.squares.add_(self._state[SQUARES[side]])
        sums.products.add_(self._state[PRODUCTS[side]])
        measured = sums.squares / refresh.steps_measured
        changes = energies.changes(measured, self._energies[side], refresh.is_first, keeps_level=side == RIGHT)
        if side == LEFT and not refresh.is_first:
            changes = changes.where(measured.any(1, keepdim=True), energies.SILENCE)
            of_rows, has_woken = self._without_strong(changes), self._without_strong(measured) > 0
            of_rows.copy_(of_rows.where(self._state[LIVE_ROWS] > 0, has_woken * energies.LARGEST_RISE))
        return Offer(entries, changes, frame.correlations(sums).to(entries.dtype) if side in self._bases else None)

    def commit(self, mean: Offer, sent: Tensor, refresh: Refresh | None, step: Step, out: Tensor) -> None:
        """Change the state, and write the direction (b, m, n), whose RMS is about 1, to `out`.

        `sent` is what arrived of this node's entries. The stack cannot be used again.
        """
        state, due, spreads = self._state, self.due, self._spreads
        if step.correction < 1:
            spreads.mul_(step.correction)
        for side in (LEFT, RIGHT):
            self._add_statistics(side, is_sent=refresh is not None and refresh.side == side)
        residual = self._cores.add_(state[RESIDUAL])
        due.write(residual, due.of(residual).addcmul_(sent, spreads, value=-1))
        arrived = torch.zeros_like(residual)
        due.write(arrived, spreads.mul_(mean.entries))
        due.count_step(state[WAITS])
        if refresh is not None:
            assert mean.energy_changes is not None
            mean_changes = mean.energy_changes
            if refresh.side == LEFT and not refresh.is_first:
                is_silent = self._is_silent(mean_changes)
                residual.mul_(torch.where(is_silent, SILENT_DECAY**refresh.steps_measured, 1.0)[..., None])
                mean_changes = mean_changes.where(~is_silent, 0.0)
            self._follow_energies(mean_changes, refresh, step)

        momentum = state[EXP_AVG].to(residual.dtype)
        torch.mul(*self._direction(arrived, momentum, step), out=out)
        if refresh is not None and mean.correlations is not None:
            self._turn(refresh.side, mean.correlations, residual, momentum)
        state[RESIDUAL].copy_(residual)
        if momentum is not state[EXP_AVG]:
            state[EXP_AVG].copy_(momentum)

    def _padded(self, runs: Sequence[Tensor], factor: float) -> Tensor:
        counts = [len(run) for run in runs]
        cores = runs[0].new_zeros(sum(counts), *self._slab.lengths)
        for run, place in zip(runs, self._plain_part(cores).split(counts)):
            torch.mul(run, factor, out=place)
        return cores

    def _out_of_frame(self, cores: Tensor) -> Tensor:
        """Return a view of `cores`, which are used up."""
        for side, basis in self._bases.items():
            frame.out_of_frame(facing(cores, side), basis)
        return self._plain_part(cores)

    def _plain_part(self, cores: Tensor) -> Tensor:
        slab = self._slab
        return cores.narrow(1, slab.ranks[LEFT], slab.rows).narrow(2, slab.ranks[RIGHT], slab.columns)

    def _without_strong(self, by_row: Tensor) -> Tensor:
        """Return a view of (b, r + m, ...) as (b, m, ...)."""
        return by_row[:, self._slab.ranks[LEFT] :]

    def _measure(self, side: int) -> Statistics:
        terms = frame.measure(facing(self._cores, side), self._energies[1 - side], self._slab.ranks[side])
        if side == LEFT and self._row_sizes is not None:
            # A basis spreads the gradient over all rows, and that must not wake one that has had none.
            self._without_strong(terms.squares).mul_(self._state[LIVE_ROWS].logical_or(self._row_sizes))
        return terms

    def _add_statistics(self, side: int, is_sent: bool) -> None:
        squares, products = self._state[SQUARES[side]], self._state[PRODUCTS[side]]
        if is_sent and side in self._bases:
            squares.zero_()
            products.zero_()
            return
        terms = self._measure(side)
        squares.add_(terms.squares)
        products.add_(terms.products)

    def _is_silent(self, mean_changes: Tensor) -> Tensor:
        """Return (b, 1): whether no node has had a gradient since the rows were last refreshed."""
        is_reported = F.pad(self._state[LIVE_ROWS], (self._slab.ranks[LEFT], 0), value=1)
        return (mean_changes - energies.SILENCE * is_reported).abs_().amax(1, keepdim=True) < 1 / 32

    def _follow_energies(self, mean_changes: Tensor, refresh: Refresh, step: Step) -> None:
        side, energy = refresh.side, self._energies[refresh.side]
        if refresh.is_first:
            factors = energies.first_factors(mean_changes, step.correction)
        else:
            factors = energies.later_factors(mean_changes, refresh.steps_measured, step.number)
        if side == LEFT:
            self._wake_rows(mean_changes, factors, refresh.is_first)
        floor = energies.TOKEN_FLOOR if side == LEFT and self._slab.is_table else energies.FLOOR
        energies.rescale(energy, factors, keeps_level=side == RIGHT, floor=floor)
        if side == LEFT and not self._slab.is_table:
            self._level_unmeasured_rows()

    def _wake_rows(self, mean_changes: Tensor, factors: Tensor, is_first: bool) -> None:
        """Mark the rows that have had a gradient. Change their `factors` in place, so that they begin at the mean."""
        live, is_awake = self._state[LIVE_ROWS], self._without_strong(mean_changes) > 0
        if not is_first:
            energy, row_factors = self._energies[LEFT], self._without_strong(factors)
            to_the_mean = energies.exact_mean(energy) / self._without_strong(energy)
            row_factors.copy_(row_factors.where(live > 0, to_the_mean.where(is_awake, 1.0)))
        live.clamp_min_(is_awake.to(live.dtype))
        if self._slab.is_table:  # Few nodes may have seen a token, and their word be rounded away. They say so again.
            self._state[SQUARES[LEFT]].mul_(1 - live)

    def _level_unmeasured_rows(self) -> None:
        """The basis leaves something in rows that are not live too, which whitening would blow up at a low energy."""
        live, energy = self._state[LIVE_ROWS], self._energies[LEFT]
        is_measured = torch.cat([live.any(1, keepdim=True).expand(-1, self._slab.rank), live > 0], 1)
        energy.copy_(energy.where(is_measured, energies.exact_mean(energy)))

    def _direction(self, arrived: Tensor, momentum: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Move the momentum. Return the direction, and the factors that give its rows their size."""
        state, slab, dtype = self._state, self._slab, arrived.dtype
        row_power = update.TOKEN_WHITENING if slab.is_table else update.WHITENING
        row_scales = update.whitener(self._energies[LEFT], row_power).to(dtype)[..., None]
        column_scales = update.whitener(self._energies[RIGHT], update.WHITENING).to(dtype)[:, None]
        earliness = min(1.0, max(0.0, 2 - step.number / EARLY_STEPS))
        boost: Tensor | float = 0.0
        if slab.is_table:
            # A head that learns the frequencies of tokens has one strong direction, which whitening would starve.
            drifting = drift(arrived * row_scales, momentum * row_scales)
            column_scales = column_scales + drifting * (1 - column_scales).clamp_min_(0)
            boost = drifting * (TABLE_BOOST + earliness * (EARLY_BOOST - TABLE_BOOST))
        elif step.number == 1:  # A first gradient has no momentum to disagree with.
            boost = EARLY_BOOST
        elif earliness:
            drifting = drift(arrived[:, : slab.rank], momentum[:, : slab.rank])
            boost = drifting.sub_(LEAST_DRIFT).clamp_min_(0).mul_(earliness * EARLY_BOOST / (1 - LEAST_DRIFT))

        mean_waits = tiles.mean_waits(self._energies, self._powers, self._tiles_a_step)
        cores = update.look_ahead(momentum, arrived, mean_waits, step.beta1, step.number)
        direction = self._out_of_frame(cores.mul_(row_scales).mul_(column_scales))
        if slab.is_table:
            update.even_out_tokens(direction, state[ROW_SQUARES][:, : slab.rows], step.number)
        live = state[LIVE_ROWS][:, : slab.rows, None]
        live_entries = live.sum(1, keepdim=True).clamp_min_(1).mul_(slab.columns)
        size = update.normalizer(direction, live_entries, state[PEAK], step.eps)
        return direction, size.mul_(1 + boost) * live

    def _turn(self, side: int, mean_correlations: Tensor, *carried: Tensor) -> None:
        """Turn a basis, and take `carried` into the new frame, in place."""
        basis = self._state[BASES[side]]
        new = frame.turned(basis, mean_correlations, self._energies[side])
        rounded = new.to(self._cores.dtype)
        for cores in carried:
            frame.out_of_frame(facing(cores, side), self._bases[side])
            frame.into_frame(facing(cores, side), rounded)
        basis.copy_(new)
