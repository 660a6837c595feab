"""A sync's windows as one run of the codec's blocks, which is the same however a node is sharded."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.codecs.codec import BLOCK
from lowrank_core.comm.move import move
from lowrank_core.layout.shard import Layout
from lowrank_core.planning.syncs import Fragment, Windows, windows_by_bits
from lowrank_core.spans import Span, even_share, round_up

from .shared import Arrived


class Packing:
    """The windows lie end to end, each from a new block. Each rank of the node carries a share of the blocks."""

    def __init__(self, windows: Windows, layout: Layout, blocks_by_rank: Sequence[Span] = ()) -> None:
        """By default, the shares are even."""
        self._windows, self._layout, topology = windows, layout, layout.topology
        places, length = [], 0
        for _, window in windows:
            places.append(Span(length, length + window.length))
            length = round_up(places[-1].stop, BLOCK)
        self.blocks = length // BLOCK
        even = [even_share(self.blocks, topology.node_size, rank) for rank in range(topology.node_size)]
        shares = [Span(BLOCK * blocks.start, BLOCK * blocks.stop) for blocks in blocks_by_rank or even]
        self.share = shares[topology.local_rank]
        self._places = [place.overlap(self.share).within(self.share) for place in places]
        # Both are counted from the start of each window.
        self._carried = [[place.overlap(share).within(place) for share in shares] for place in places]
        self._held = [
            [window.overlap(span).within(window) for span in layout.node_spans[name].weight] for name, window in windows
        ]

    def pack(self, delta: Callable[[str, Span], Tensor]) -> Tensor:
        """Return this rank's share. Collective in the node."""
        layout = self._layout
        deltas = [delta(name, window) for name, window in self._windows]
        share = torch.zeros(self.share.length, dtype=layout.dtype, device=layout.device)
        carried = move(deltas, self._held, self._carried, layout.topology.fast)
        copy_each([place.of(share) for place in self._places], carried)
        return share

    def unpack(self, mean: Tensor, sent: Tensor) -> list[Arrived]:
        """Undo `pack`, given this rank's share of each. Collective in the node."""
        topology, count = self._layout.topology, len(self._windows)
        carried = [place.of(share) for share in (mean, sent) for place in self._places]
        held = move(carried, 2 * self._carried, 2 * self._held, topology.fast)
        arrived = []
        for index, (name, window) in enumerate(self._windows):
            span = window.overlap(self._layout.node_spans[name].weight[topology.local_rank])
            arrived.append(Arrived(name, span, held[index], held[count + index]))
        return arrived


def packings(part: Sequence[Fragment], turn: int, layout: Layout) -> dict[int, Packing]:
    """Return a packing for each number of bits that the part has."""
    return {bits: Packing(windows, layout) for bits, windows in windows_by_bits(part, turn).items()}
