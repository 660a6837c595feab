"""Tensor and expert parallelism give a rank a tile of a weight, and the engine works on whole rows.

Ranks of a node that have the same rows form a *team*, and share those rows out. If their tiles have different columns,
one all-to-all turns tiles into rows, and another turns them back.
"""

from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from lowrank_core.comm.collectives import all_to_all
from lowrank_core.spans import Span, even_share

Tile = tuple[Span, ...]
"""For each dimension."""


class Tiling:
    def __init__(self, shape: Sequence[int], tiles: Sequence[Tile], me: int) -> None:
        """`tiles` has the tile of each rank of the node."""
        self._shape, self._tiles, self._me = shape, tiles, me
        self._rows = rows = tiles[me][0]
        team = [rank for rank, tile in enumerate(tiles) if tile[0] == rows]
        self._shares = {rank: even_share(rows.length, len(team), index) for index, rank in enumerate(team)}
        """Each rank's share of the team's rows."""
        self.has_whole_rows = all(_sizes(tile)[1:] == list(shape[1:]) for tile in tiles if tile[0].length)
        """The same on every rank."""
        self.is_shared_out = self.has_whole_rows and sum(tile[0].length for tile in tiles) == shape[0]
        """Whether every rank's tile is its share as it stands."""

    @property
    def tile_span(self) -> Span:
        """Return the elements of this rank's tile, if that has whole rows."""
        return self._elements(self._rows)

    @property
    def share_span(self) -> Span:
        share = self._shares[self._me]
        return self._elements(Span(self._rows.start + share.start, self._rows.start + share.stop))

    def to_rows(self, tile: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """This rank's share of its team's rows. Collective in the node, unless tiles have whole rows."""
        mine = self._shares[self._me]
        if self.has_whole_rows:
            return tile[mine.slice]
        assert group is not None
        rows, received = tile.new_empty(mine.length, *self._shape[1:]), self._from_each()
        arrived = all_to_all(tile.reshape(-1), self._to_each(), received, group).split(received)
        for rank in self._shares:
            place = self._columns(rows, rank)
            place.copy_(arrived[rank].view(place.shape))
        return rows

    def to_tile(self, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        """The reverse of `to_rows`, but flat."""
        rows = rows.view(self._shares[self._me].length, *self._shape[1:])
        outgoing = torch.cat([self._columns(rows, rank).reshape(-1) for rank in self._shares])
        return all_to_all(outgoing, self._from_each(), self._to_each(), group)

    def _to_each(self) -> list[int]:
        """The elements of this rank's tile in each rank's share."""
        width, nothing = prod(_sizes(self._tiles[self._me])[1:]), Span(0, 0)
        return [self._shares.get(rank, nothing).length * width for rank in range(len(self._tiles))]

    def _from_each(self) -> list[int]:
        """The elements of each rank's tile in this rank's share."""
        rows = self._shares[self._me].length
        return [rows * prod(_sizes(tile)[1:]) if rank in self._shares else 0 for rank, tile in enumerate(self._tiles)]

    def _columns(self, rows: Tensor, rank: int) -> Tensor:
        return rows[(slice(None), *(span.slice for span in self._tiles[rank][1:]))]

    def _elements(self, rows: Span) -> Span:
        width = prod(self._shape[1:])
        return Span(rows.start * width, rows.stop * width)


def _sizes(tile: Tile) -> list[int]:
    return [span.length for span in tile]
