"""Between the ranks of a site, which each have a share, and rank 0, which has the whole payload in host memory."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lowrank_core.codecs import levels
from lowrank_core.comm.move import move
from lowrank_core.layout.shard import Layout
from lowrank_core.spans import Span
from lowrank_core.strategies.local_steps.packing import Packing
from lowrank_core.strategies.local_steps.shared import SharedWeights

from .channel import Payload
from .payloads import as_tensor

BYTES_AT_ONCE = 1 << 28

Run = tuple[Tensor, Sequence[Span]]
"""This rank's bytes of something, and each rank's span of them."""


def sync_runs(encoded: Mapping[int, Tensor], packings: Mapping[int, Packing]) -> Iterator[Run]:
    for bits, packing in packings.items():
        yield encoded[bits].view(-1), [_scaled(blocks, levels.block_bytes(bits)) for blocks in packing.blocks_by_rank]


def state_runs(shared: SharedWeights, layout: Layout) -> Iterator[Run]:
    for shard in shared.weights:
        for tensor in (shared.weights[shard], shared.momenta[shard]):
            spans = layout.node_spans[shard.name].weight
            yield tensor.view(torch.uint8), [_scaled(span, tensor.element_size()) for span in spans]


def collect(runs: Iterator[Run], size: int, layout: Layout) -> bytearray:
    """The runs end to end on rank 0, and nothing elsewhere. Collective."""
    payload = bytearray(size if layout.topology.local_rank == 0 else 0)
    for mine, held, whole, on_first in _pieces(runs, payload, layout):
        whole.copy_(move([mine.to(layout.device)], [held], [on_first], layout.topology.fast)[0])

    return payload


def deal(payload: Payload, runs: Iterator[Run], layout: Layout) -> None:
    """The reverse of `collect`: it fills the runs. Collective."""
    for mine, wanted, whole, on_first in _pieces(runs, payload, layout):
        mine.copy_(move([whole.to(layout.device)], [on_first], [wanted], layout.topology.fast)[0])


def _pieces(
    runs: Iterator[Run], payload: Payload, layout: Layout
) -> Iterator[tuple[Tensor, list[Span], Tensor, list[Span]]]:
    """A bounded piece at a time: this rank's share, all ranks' spans, the payload's part, and the spans of that."""
    rest, me = as_tensor(payload), layout.topology.local_rank
    for mine, spans in runs:
        for piece in Span(0, max(span.stop for span in spans)).blocks(BYTES_AT_ONCE):
            shares, on_first = [span.overlap(piece) for span in spans], [piece, *[Span(0, 0)] * (len(spans) - 1)]
            whole, rest = rest[: piece.length], rest[piece.length :]
            yield shares[me].within(spans[me]).of(mine), shares, whole, on_first


def _scaled(span: Span, factor: int) -> Span:
    return Span(span.start * factor, span.stop * factor)
