"""Which numbers of the model each step's sync sends, with local steps. It does not depend on how nodes are sharded.

The model is cut into one *part* for each local step, and the parts take turns. A part is made of *fragments*, which are
runs of one parameter. If the budget does not cover a whole fragment, a sync sends a *window* of it, which moves on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowrank_core.comm.codec import BLOCK, block_bytes
from lowrank_core.errors import LowRankError
from lowrank_core.settings import Settings
from lowrank_core.spans import Span, ceil_div

from .budget import MARGIN, Plan
from .selection import Parameter, matching, select_for_muon

WIRE_BITS = (2, 4, 8, 16)
VECTOR_BITS, LAST_AVERAGE_BITS = 8, 4
"""The fewest for each number of what is always sent whole, and of the average that ends a run."""
EMBEDDING_SHARE = 0.5
"""Embeddings and head get this much of the hidden matrices' window."""
LEAST_SHARE = 1 / 64
"""Of a hidden matrix, in one sync."""


class Fragment(NamedTuple):
    name: str
    span: Span
    bits: int
    share: float
    """That one sync sends."""

    @property
    def blocks(self) -> int:
        return ceil_div(self.span.length, BLOCK)

    @property
    def average_bytes(self) -> float:
        return self.share * self.blocks * block_bytes(self.bits)

    def windows(self, turn: int) -> list[Span]:
        """What its sync number `turn` sends. A window that runs over the end goes on at the start."""
        first, last = (int(each * self.share * self.blocks) for each in (turn, turn + 1))
        start = first % self.blocks
        runs = [(start, start + last - first), (0, start + last - first - self.blocks)]
        spans = [
            Span(self.span.start + BLOCK * low, self.span.start + BLOCK * high) for low, high in runs if high > low
        ]
        return [span.overlap(self.span) for span in spans]


@dataclass(frozen=True)
class SyncPlan(Plan):
    """It has no cores, and `fixed_bytes` are those of an average step's sync."""

    parts: list[list[Fragment]]

    def part_after(self, step: int) -> tuple[list[Fragment], int]:
        """What is synced after a step, counted from 1, and how often it has been before."""
        turn, index = divmod(step - 1, len(self.parts))
        return self.parts[index], turn

    def whole_parts(self) -> list[list[Fragment]]:
        """For the average that ends a run."""
        return [
            [each._replace(bits=max(each.bits, LAST_AVERAGE_BITS), share=1.0) for each in part] for part in self.parts
        ]


def plan_syncs(parameters: Sequence[Parameter], settings: Settings, element_size: int) -> SyncPlan:
    """With no budget, whole deltas at 2 bits. A larger one buys more bits, and a smaller one narrows the windows."""
    assert settings.local_steps is not None
    steps, dense = settings.local_steps, matching(parameters, settings.dense, "dense")
    all_reduce_bytes = sum(p.numel for p in parameters) * element_size

    def fragments(bits: int, share: float) -> list[Fragment]:
        return [_whole(p, bits, share, p.name in dense) for p in parameters if p.numel]

    def step_bytes(bits: int, share: float) -> float:
        return sum(each.average_bytes for each in fragments(bits, share)) / steps

    bits, share = settings.wire_bits or WIRE_BITS[0], 1 / EMBEDDING_SHARE
    if settings.compression:
        allowance = MARGIN * all_reduce_bytes / settings.compression
        bits = settings.wire_bits or max((b for b in WIRE_BITS if step_bytes(b, share) <= allowance), default=bits)
        if step_bytes(bits, LEAST_SHARE) > allowance:
            most = int(MARGIN * all_reduce_bytes / step_bytes(bits, LEAST_SHARE))
            raise LowRankError(
                f"'compression' is {settings.compression:g}, but with these settings the model reaches at most {most}. "
                "Lower it, or raise 'local_steps'."
            )
        if step_bytes(bits, share) > allowance:
            low, high = LEAST_SHARE, share
            for _ in range(16):
                middle = (low + high) / 2
                low, high = (middle, high) if step_bytes(bits, middle) <= allowance else (low, middle)
            share = low
    muon, parts = select_for_muon(parameters, settings), _cut(fragments(bits, share), steps)
    return SyncPlan({}, bits, max(bits, VECTOR_BITS), 0, round(step_bytes(bits, share)), all_reduce_bytes, muon, parts)


def _whole(parameter: Parameter, bits: int, share: float, is_dense: bool) -> Fragment:
    span = Span(0, parameter.numel)
    if is_dense or len(parameter.shape) < 2:
        return Fragment(parameter.name, span, max(bits, VECTOR_BITS), 1.0)
    return Fragment(parameter.name, span, bits, min(1.0, share * (EMBEDDING_SHARE if parameter.embedding else 1)))


def _cut(wholes: Sequence[Fragment], count: int) -> list[list[Fragment]]:
    """Into parts of equal bytes, between blocks."""
    part_bytes, before = sum(whole.average_bytes for whole in wholes) / count, 0.0
    parts: list[list[Fragment]] = [[] for _ in range(count)]
    for whole in wholes:
        blocks_a_byte = whole.blocks / whole.average_bytes
        edges = [BLOCK * round((index * part_bytes - before) * blocks_a_byte) for index in range(count + 1)]
        for part, start, stop in zip(parts, edges, edges[1:]):
            if (span := Span(start, stop).overlap(whole.span)).length:
                part.append(whole._replace(span=span))
        before += whole.average_bytes
    return parts
