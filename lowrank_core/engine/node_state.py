"""State that is the same on every node (bases, moments), split among a node's ranks except while it is in use."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from lowrank_core.comm.collectives import all_gather, position, size
from lowrank_core.comm.owners import Owners
from lowrank_core.spans import Span, ceil_div, even_share, pad_to, round_up

from .workspace import Workspace

State = dict[str, Tensor]
"""Fields (b, ...) by the names that checkpoints give them."""

ALIGNMENT = 16
"""In elements. Tensor cores are slow on matrices that begin at odd addresses."""


class NodeState:
    """Named fields for `count` parameters of one shape. Each rank holds an even share of every parameter's field.

    That is also how checkpoints hold them, so a rank can save with no help from the others.
    """

    def __init__(self, count: int, shapes: Mapping[str, tuple[int, ...]], workspace: Workspace, turn: int = 0) -> None:
        self._group, self._shapes = workspace.node, shapes
        self.owners = Owners(count, self._group, turn)
        ranks = size(self._group)
        self._spans = {
            name: [even_share(prod(shape), ranks, k) for k in range(ranks)] for name, shape in shapes.items()
        }
        widths = [ceil_div(prod(shape), ranks) for shape in shapes.values()]
        starts = [0, *accumulate(round_up(width, ALIGNMENT) for width in widths)]
        self._columns = {name: slice(start, start + width) for name, start, width in zip(shapes, starts, widths)}
        self.held = workspace.zeros(count, starts[-1])
        """All fields side by side, so that one collective moves them."""
        self.padded = {name: self.held[:, columns] for name, columns in self._columns.items()}
        """(count, width): this rank's shares, with zeros where they are short."""

    def shares(self, index: int) -> dict[str, tuple[Span, Tensor]]:
        """Writable views of what this rank holds for one parameter."""
        return {name: (self._span(name), self._share(name)[index]) for name in self._shapes}

    def gather(self, *names: str) -> State:
        """The whole of these fields, on every rank. Collective in the node."""
        shares = [self.padded[name] for name in names]
        if self._group is not None:
            gathered = all_gather(torch.cat(shares, 1), self._group).transpose(0, 1)
            shares = [part.flatten(1) for part in gathered.split([share.shape[1] for share in shares], 2)]
        return self._shaped(names, shares)

    def own_rows(self, name: str, windows: Sequence[Span]) -> Tensor | None:
        """This rank's window of rows of a field (count, m, r), if on every rank that is just its share."""
        width = self._shapes[name][1]
        if [Span(rows.start * width, rows.stop * width) for rows in windows] != self._spans[name]:
            return None
        return self._share(name).unflatten(1, (windows[position(self._group)].length, width))

    def collect(self) -> State:
        """All fields of the parameters that this rank owns. Collective in the node."""
        by_rank = self.owners.collect(self.held)
        return self._shaped(
            list(self._columns), [by_rank[..., columns].flatten(1) for columns in self._columns.values()]
        )

    def keep(self, owned: State) -> None:
        """Take back these fields from their owners. Collective in the node."""
        if not owned:
            return
        ranks, widths = size(self._group), [self.padded[name].shape[1] for name in owned]
        wholes = [pad_to(field.flatten(1), ranks * width) for field, width in zip(owned.values(), widths)]
        parts = [[even_share(ranks * width, ranks, rank) for rank in range(ranks)] for width in widths]
        for name, share in zip(owned, self.owners.deal(wholes, parts)):
            if share.untyped_storage() is not self.held.untyped_storage():  # A lone rank works in place.
                self.padded[name].copy_(share)

    def _span(self, name: str) -> Span:
        return self._spans[name][position(self._group)]

    def _share(self, name: str) -> Tensor:
        return self.padded[name][:, : self._span(name).length]

    def _shaped(self, names: Sequence[str], padded: Sequence[Tensor]) -> State:
        shapes = [self._shapes[name] for name in names]
        return {name: flat[:, : prod(shape)].unflatten(1, shape) for name, shape, flat in zip(names, shapes, padded)}
