"""How this rank's part of a batch of matrices is cut into stacks of whole rows that are worked on at once."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.spans import Span

from .workspace import Workspace


class Block(NamedTuple):
    """The same rows of some neighbours in a batch."""

    members: Span
    rows: Span
    shard: Span
    """All that this rank holds of each of these matrices."""
    columns: int

    @property
    def elements(self) -> Span:
        return Span(self.rows.start * self.columns, self.rows.stop * self.columns)

    @property
    def is_first(self) -> bool:
        """Return whether it is the first among the blocks of these matrices."""
        return self.rows.start == self.shard.rows(self.columns).start

    @property
    def held(self) -> Span:
        """Return what this rank holds of `elements`, which is less where the shard begins or ends inside a row."""
        return self.elements.overlap(self.shard)


class Blocks:
    def __init__(self, node_spans: Sequence[Sequence[Span]], me: int, columns: int, most_elements: int) -> None:
        """`node_spans[i][k]` is what rank k of the node holds of matrix i."""
        self.columns = columns
        self.windows = [_enclosing([span.rows(columns) for span in spans]) for spans in zip(*node_spans)]
        """For each rank, the rows that it has of any of the matrices."""
        self.window = self.windows[me]
        self.runs: list[tuple[Span, Span]] = []
        """Neighbours of which this rank holds the same span, and that span."""
        first = 0
        for span, alike in groupby(spans[me] for spans in node_spans):
            count = len(list(alike))
            self.runs.append((Span(first, first + count), span))
            first += count
        self._blocks = [block for run in self.runs for block in _cut(*run, columns, most_elements)]

    @property
    def fill_window(self) -> bool:
        """Whether this rank has all the rows of its window, of every matrix."""
        return self.window.length > 0 and all(span.rows(self.columns) == self.window for _, span in self.runs)

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def rows_of(self, block: Block, windowed: Tensor) -> Tensor:
        """(count, rows of this rank's window, ...) -> the block's part."""
        return windowed[block.members.slice, block.rows.within(self.window).slice]


def stack_rows(block: Block, shards: Sequence[Tensor | None], workspace: Workspace, scale: Tensor | None) -> Tensor:
    """Flat shards of all the batch's matrices -> (b, k, n), with zeros for what this rank lacks.

    With `scale` (b, k) for its rows, the result is a new tensor. Without, it may be a view of a shard.
    """
    shape = (block.members.length, block.rows.length, block.columns)
    held = block.held.within(block.shard)
    parts = {index: held.of(flat) for index, flat in enumerate(shards[block.members.slice]) if flat is not None}
    is_whole = len(parts) == block.members.length and block.held == block.elements
    if is_whole and len(parts) == 1 and scale is None:
        return parts[0].to(workspace.device, workspace.gradient_dtype).view(shape)
    allocate = torch.empty if is_whole else torch.zeros
    stack = allocate(shape, dtype=workspace.gradient_dtype, device=workspace.device)
    if is_whole and scale is not None:
        for part, its_scale, place in zip(parts.values(), scale[..., None], stack):
            torch.mul(part.to(workspace.device).view(place.shape), its_scale, out=place)
        return stack
    places = stack.flatten(1)[:, block.held.within(block.elements).slice].unbind()
    copy_each([places[index] for index in parts], list(parts.values()))
    return stack if scale is None else stack.mul_(scale[..., None])


def _cut(members: Span, shard: Span, columns: int, most_elements: int) -> Iterator[Block]:
    rows = shard.rows(columns)
    rows_at_once = max(1, most_elements // columns)
    members_at_once = max(1, rows_at_once // max(1, rows.length))
    for member in range(members.start, members.stop, members_at_once):
        some_members = Span(member, member + members_at_once).overlap(members)
        for row in range(rows.start, rows.stop, rows_at_once):
            yield Block(some_members, Span(row, row + rows_at_once).overlap(rows), shard, columns)


def _enclosing(spans: Sequence[Span]) -> Span:
    filled = [span for span in spans if span.length] or [Span(0, 0)]
    return Span(min(span.start for span in filled), max(span.stop for span in filled))
