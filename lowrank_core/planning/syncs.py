"""Which numbers of the model each step's sync sends, with local steps. It does not depend on how nodes are sharded.

The model is cut into one *part* for each local step, and the parts take turns. A part is made of *fragments*, which are
runs of one parameter. If the budget does not cover a whole fragment, a sync sends a *window* of it, which moves on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowrank_core.codecs.codec import BLOCK, Codec
from lowrank_core.settings import Settings
from lowrank_core.spans import Span, ceil_div

from .budget import MARGIN, Plan, codec_of, out_of_reach
from .selection import Parameter, matching, select_rules

WIRE_BITS = (2, 4, 8, 16)
VECTOR_BITS, LAST_AVERAGE_BITS = 8, 4
"""The fewest for each number of what is always sent whole, and of the average that ends a run."""
EMBEDDING_SHARE = 0.5
"""Embeddings and head get this much of the hidden matrices' window."""
LEAST_SHARE = 1 / 64
"""A sync sends at least this much of a hidden matrix."""
LARGE = 1 << 16

Windows = Sequence[tuple[str, Span]]
"""Runs of parameters, each with its parameter's name."""


class Fragment(NamedTuple):
    name: str
    span: Span
    bits: int
    share: float
    """How much of the fragment one sync sends."""
    codec: Codec

    @property
    def blocks(self) -> int:
        return ceil_div(self.span.length, BLOCK)

    @property
    def average_bytes(self) -> float:
        return self.share * self.blocks * self.codec.block_bytes(self.bits)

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

    def is_large(self, parameter: Parameter) -> bool:
        return parameter.numel >= LARGE

    def index_after(self, step: int) -> int:
        """Return the index of the part that is synced after a step, counted from 1."""
        return (step - 1) % len(self.parts)

    def part_after(self, step: int, other_bytes: int = 0) -> tuple[list[Fragment], int]:
        """Return what is synced after a step, and how often it has been before.

        Under a stated budget, the windows of matrices pay for `other_bytes`, which are sent once in a round of syncs.
        """
        part, turn = self.parts[self.index_after(step)], (step - 1) // len(self.parts)
        if not other_bytes or not self.budget:
            return part, turn
        matrices = [each for fragments in self.parts for each in fragments if each.bits < VECTOR_BITS]
        left = max(LEAST_SHARE, 1 - other_bytes / max(1.0, sum(each.average_bytes for each in matrices)))
        return [each._replace(share=each.share * left) if each.bits < VECTOR_BITS else each for each in part], turn

    def whole_parts(self) -> list[list[Fragment]]:
        """For the average that ends a run."""
        return [whole(part) for part in self.parts]


def whole(part: Sequence[Fragment]) -> list[Fragment]:
    return [each._replace(bits=max(each.bits, LAST_AVERAGE_BITS), share=1.0) for each in part]


def windows_by_bits(part: Sequence[Fragment], turn: int) -> dict[int, Windows]:
    """Return what a part's sync number `turn` sends, from the fewest bits to the most."""
    windows: dict[int, list[tuple[str, Span]]] = {}
    for fragment in part:
        for window in fragment.windows(turn):
            windows.setdefault(fragment.bits, []).append((fragment.name, window))
    return {bits: windows[bits] for bits in sorted(windows)}


def plan_syncs(parameters: Sequence[Parameter], settings: Settings, element_size: int) -> SyncPlan:
    """With no budget, whole deltas at 2 bits. A larger one buys more bits, and a smaller one narrows the windows."""
    assert settings.local_steps is not None
    steps, dense = settings.local_steps, matching(parameters, settings.dense, "dense")
    numel, codec, budget = sum(p.numel for p in parameters), codec_of(settings), settings.budget(element_size)

    def fragments(bits: int, share: float) -> list[Fragment]:
        return [_fragment(p, bits, share, p.name in dense, codec) for p in parameters if p.numel]

    def step_bytes(bits: int, share: float) -> float:
        return sum(each.average_bytes for each in fragments(bits, share)) / steps

    bits, share = settings.wire_bits or WIRE_BITS[0], 1 / EMBEDDING_SHARE
    if budget:
        allowance = MARGIN * numel * budget / 8
        bits = settings.wire_bits or max((b for b in WIRE_BITS if step_bytes(b, share) <= allowance), default=bits)
        if step_bytes(bits, LEAST_SHARE) > allowance:
            raise out_of_reach(settings, step_bytes(bits, LEAST_SHARE) / allowance, "raise 'local_steps'")
        if step_bytes(bits, share) > allowance:
            low, high = LEAST_SHARE, share
            for _ in range(16):
                middle = (low + high) / 2
                low, high = (middle, high) if step_bytes(bits, middle) <= allowance else (low, middle)
            share = low
    rules, parts = select_rules(parameters, settings), _cut(fragments(bits, share), steps)
    sizes = round(step_bytes(bits, share)), numel * element_size
    return SyncPlan({}, bits, max(bits, VECTOR_BITS), 0, *sizes, rules, codec, budget, numel, parts)


def _fragment(parameter: Parameter, bits: int, share: float, is_dense: bool, codec: Codec) -> Fragment:
    span = Span(0, parameter.numel)
    if is_dense or len(parameter.shape) < 2:
        return Fragment(parameter.name, span, max(bits, VECTOR_BITS), 1.0, codec)
    return Fragment(
        parameter.name, span, bits, min(1.0, share * (EMBEDDING_SHARE if parameter.embedding else 1)), codec
    )


def _cut(wholes: Sequence[Fragment], count: int) -> list[list[Fragment]]:
    """Into parts of equal bytes, between blocks."""
    part_bytes, before = sum(each.average_bytes for each in wholes) / count, 0.0
    parts: list[list[Fragment]] = [[] for _ in range(count)]
    for each in wholes:
        blocks_a_byte = each.blocks / each.average_bytes
        edges = [BLOCK * round((index * part_bytes - before) * blocks_a_byte) for index in range(count + 1)]
        for part, start, stop in zip(parts, edges, edges[1:]):
            if (span := Span(start, stop).overlap(each.span)).length:
                part.append(each._replace(span=span))
        before += each.average_bytes
    return parts
