"""How the bytes that sites exchange are laid out. Nothing here depends on how a site is sharded.

A *payload* is what one site sends of one part of the model. It has *sections*: the codec's blocks of some windows, end
to end. It is stored as *chunks*, each of which has an even share of every section.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.codecs import levels
from lowrank_core.codecs.codec import BLOCK
from lowrank_core.spans import Span, ceil_div

from .syncs import Fragment, Windows, windows_by_bits

MOST_SITES_IN_ONE_HOP = 4
"""Up to this many sites each download all offers. More average a chunk each, and download the means."""
SMALLEST_CHUNK, LARGEST_CHUNK, USUAL_CHUNKS = 1 << 18, 1 << 22, 16
"""These and the number above are part of the store's format."""
OFFERS_A_SNAPSHOT = 4
"""Between two snapshots of a part, its offers have about this many times a snapshot's bytes."""

Terms = list[tuple[bytes, float]]
"""A weighted sum of chunks."""


class Section(NamedTuple):
    bits: int
    windows: Windows
    blocks: int


class Payload:
    def __init__(self, sections: Sequence[tuple[int, Windows]]) -> None:
        self.sections = [
            Section(bits, windows, sum(ceil_div(span.length, BLOCK) for _, span in windows))
            for bits, windows in sections
        ]
        self.size = sum(section.blocks * levels.block_bytes(section.bits) for section in self.sections)
        self.chunks = max(1, min(self.size // SMALLEST_CHUNK, USUAL_CHUNKS), ceil_div(self.size, LARGEST_CHUNK))

    @classmethod
    def of_sync(cls, part: Sequence[Fragment], turn: int) -> "Payload":
        return cls(list(windows_by_bits(part, turn).items()))

    @classmethod
    def of_snapshot(cls, part: Sequence[Fragment], dtype: torch.dtype) -> "Payload":
        """Its sections are the shared weights and the outer momentum, with no rounding."""
        windows = [(fragment.name, fragment.span) for fragment in part]
        return cls([(bits, windows) for bits in ((64, 64) if dtype == torch.float64 else (32, 16))])

    def chunks_of_rank(self, rank: int, ranks: int) -> range:
        return range(ceil_div(rank * self.chunks, ranks), ceil_div((rank + 1) * self.chunks, ranks))

    def blocks_in(self, section: Section, chunks: range) -> Span:
        return Span(chunks.start * section.blocks // self.chunks, chunks.stop * section.blocks // self.chunks)

    def lengths(self, section: Section, chunks: range) -> list[int]:
        """Return how many numbers of a section each of these chunks has."""
        return [BLOCK * self.blocks_in(section, range(chunk, chunk + 1)).length for chunk in chunks]

    def encode(self, chunk_values: Sequence[Tensor]) -> bytes:
        """Return a chunk, from its numbers of each section. This waits for the device."""
        encoded = [
            levels.encode(values.view(-1, BLOCK), section.bits).flatten()
            for section, values in zip(self.sections, chunk_values)
            if len(values)
        ]
        return torch.cat(encoded).cpu().numpy().tobytes() if encoded else b""

    def decode_sum(self, chunk: int, terms: Terms, like: Tensor) -> list[Tensor]:
        """Return a chunk's numbers of each section, with the dtype and the device of `like`.

        Terms are added in their order, and no operation is fused, so that any processor gets the same bits.
        """
        counts = [self.blocks_in(section, range(chunk, chunk + 1)).length for section in self.sections]
        sums = [like.new_zeros(count * BLOCK) for count in counts]
        sizes = [count * levels.block_bytes(section.bits) for count, section in zip(counts, self.sections)]
        for content, weight in terms if sum(sizes) else ():
            data = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(like.device)
            for total, section, blocks, count in zip(sums, self.sections, data.split(sizes), counts):
                if count:
                    total.add_(levels.decode(blocks.view(count, -1), section.bits, like.dtype).mul_(weight).flatten())
        return sums


def turns_a_snapshot(snapshot_bytes: float, sync_bytes: float, sites: int) -> int:
    """Return how many syncs a part has from one of its snapshots to the next."""
    offers = max(1, min(sites, MOST_SITES_IN_ONE_HOP))
    return max(2, round(OFFERS_A_SNAPSHOT * snapshot_bytes / (offers * max(1.0, sync_bytes))))
