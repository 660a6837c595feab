"""Gives each item of a stack one owner in the node, so that work on whole items is done once and not on every rank."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_core.spans import Span, ceil_div, splits_evenly

from .collectives import Group, all_gather, all_to_all, position, reduce_scatter, size


class Owners:
    """Ranks own runs of the `count` items. Below, `mine` is the length of this rank's run, which may be 0.

    Every method is one collective in the node.
    """

    def __init__(self, count: int, group: Group, turn: int = 0) -> None:
        """`turn` shifts the runs, so that short stacks do not all fall to the first ranks."""
        self.group, self._count, ranks = group, count, size(group)
        self._most = ceil_div(count, ranks)
        self._first = turn % (self._most * ranks - count + 1)
        self._places = [Span(rank * self._most, (rank + 1) * self._most) for rank in range(ranks)]
        self._items = Span(self._first, self._first + count)
        self._runs = [place.overlap(self._items) for place in self._places]
        self.mine = self._runs[position(group)].within(self._items)

    def collect(self, shares: Tensor) -> Tensor:
        """(count, width) on each rank -> all ranks' shares of an item (mine, ranks, width) on its owner."""
        if self.group is None:
            return shares[:, None]
        ranks, width = self.group.size(), shares.shape[1]
        sent, received = [run.length * width for run in self._runs], [self.mine.length * width] * ranks
        arrived = all_to_all(shares.reshape(-1), sent, received, self.group)
        return arrived.view(ranks, self.mine.length, width).transpose(0, 1)

    def deal(self, items: Sequence[Tensor], parts: Sequence[Sequence[Span]]) -> list[Tensor]:
        """(mine, length, ...) on owners -> (count, part, ...) on each rank. Rank k gets `parts[i][k]` of `items[i]`."""
        if self.group is None:
            return [item[:, spans[0].slice] for item, spans in zip(items, parts)]
        ranks, me = self.group.size(), self.group.rank()
        shapes = [[(spans[k].length, *item.shape[2:]) for item, spans in zip(items, parts)] for k in range(ranks)]
        widths = [[torch.Size(shape).numel() for shape in shapes[k]] for k in range(ranks)]
        outgoing = _by_receiver(items, parts) if self.mine.length else items[0].new_empty(0)
        sent = [self.mine.length * sum(widths[k]) for k in range(ranks)]
        received = [run.length * sum(widths[me]) for run in self._runs]
        arrived = all_to_all(outgoing, sent, received, self.group).view(self._count, sum(widths[me]))
        return [part.unflatten(1, shape) for part, shape in zip(arrived.split(widths[me], 1), shapes[me])]

    def broadcast(self, items: Tensor) -> Tensor:
        """(mine, ...) on owners -> (count, ...) on each rank."""
        if self.group is None:
            return items
        outgoing = items
        if self.mine.length < self._most:
            outgoing = items.new_empty(self._most, *items.shape[1:])
            outgoing[self._filled] = items
        return all_gather(outgoing, self.group).flatten(0, 1)[self._items.slice]

    def sum(self, terms: Tensor) -> Tensor:
        """(count, ...) on each rank -> the sum over the node (mine, ...) on owners. Uses up `terms`."""
        if self.group is None:
            return terms
        ranks = self.group.size()
        spare = ranks * self._most - self._items.stop
        flat = terms.flatten(1)
        padded = F.pad(flat, (0, 0, self._first, spare)) if self._first or spare else flat
        total = reduce_scatter(padded.unflatten(0, (ranks, self._most)), self.group)
        return total[self._filled].unflatten(1, terms.shape[1:])

    @property
    def _filled(self) -> slice:
        """Where this rank's items lie among its `_most` places."""
        me = position(self.group)
        return self._runs[me].within(self._places[me]).slice


def _by_receiver(items: Sequence[Tensor], parts: Sequence[Sequence[Span]]) -> Tensor:
    """Flat: for each rank, for each item, its part of each tensor."""
    ranks = len(parts[0])
    if all(splits_evenly(spans, item.shape[1]) for item, spans in zip(items, parts)):
        return torch.cat([item.reshape(len(item), ranks, -1).transpose(0, 1) for item in items], 2).reshape(-1)
    pieces = [
        item[index, spans[rank].slice].reshape(-1)
        for rank in range(ranks)
        for index in range(len(items[0]))
        for item, spans in zip(items, parts)
    ]
    return torch.cat(pieces)
