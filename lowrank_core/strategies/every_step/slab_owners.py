"""Gives each slab of a batch one owner in the node, and moves gradients to the owners and directions back."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from lowrank_core.comm.collectives import Group, position, size
from lowrank_core.comm.move import Placement, move
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.spans import Span, pad_to


class SlabOwners:
    """The slabs of all the batch's matrices are counted end to end, and each rank owns a run of them."""

    def __init__(self, plan: EigenPlan, matrices: int, group: Group, turn: int) -> None:
        """The first run goes to the rank `turn`, so that the longer runs do not all fall to the first ranks."""
        self._plan, self._group, ranks = plan, group, size(group)
        each, spare = divmod(matrices * plan.slabs, ranks)
        ends = accumulate((each + (place < spare) for place in range(ranks)), initial=0)
        runs = [Span(*pair) for pair in pairwise(ends)]
        runs = [runs[(rank - turn) % ranks] for rank in range(ranks)]
        self.mine = runs[position(group)]
        self.of_matrices = [Span(index * plan.slabs, (index + 1) * plan.slabs) for index in range(matrices)]
        self._elements = [[self._elements_in(run, of_matrix) for run in runs] for of_matrix in self.of_matrices]

    def collect(self, shares: Sequence[Tensor], held: Placement) -> list[Tensor]:
        """Return this rank's slabs (k, rows, columns) of each matrix, from its spans of the flat ones. Collective."""
        slab, runs = self._plan.slab, []
        for flat, of_matrix in zip(move(shares, held, self._elements, self._group), self.of_matrices):
            count = self.mine.overlap(of_matrix).length
            runs.append(pad_to(flat, count * slab.rows * slab.columns).view(count, slab.rows, slab.columns))
        return runs

    def deal(self, slabs: Tensor, wanted: Placement) -> list[Tensor]:
        """Undo `collect`, for this rank's slabs as one contiguous stack. Collective."""
        me = position(self._group)
        flats = [
            self.own_part(slabs, index).flatten()[: elements[me].length]
            for index, elements in enumerate(self._elements)
        ]
        return move(flats, self._elements, wanted, self._group)

    def own_part(self, stack: Tensor, matrix: int) -> Tensor:
        """Return the part of this rank's stack that belongs to one matrix."""
        common = self.mine.overlap(self.of_matrices[matrix])
        return stack[common.within(self.mine).slice] if common.length else stack[:0]

    def own_slabs(self, matrix: int) -> Span:
        """Return which of one matrix's slabs this rank owns."""
        return _part_in(self.mine, self.of_matrices[matrix])

    def _elements_in(self, run: Span, of_matrix: Span) -> Span:
        slabs, each = _part_in(run, of_matrix), self._plan.slab.rows * self._plan.columns
        return Span(slabs.start * each, slabs.stop * each).overlap(Span(0, self._plan.numel))


def some_of(runs: Sequence[Tensor], slabs: Span) -> list[Tensor]:
    """Return views of these slabs, of those that `runs` have end to end."""
    spans = (Span(*pair) for pair in pairwise(accumulate(map(len, runs), initial=0)))
    return [run[part.slice] for run, span in zip(runs, spans) if (part := _part_in(slabs, span)).length]


def _part_in(run: Span, of_matrix: Span) -> Span:
    common = run.overlap(of_matrix)
    return common.within(of_matrix) if common.length else Span(0, 0)
