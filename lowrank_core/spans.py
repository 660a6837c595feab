"""Ranges of a flattened tensor. Every back end's shards are such ranges, and may start or end inside a row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def of(self, flat: Tensor) -> Tensor:
        is_all = self.start == 0 and self.stop == flat.shape[0]  # A view would cost the host a few microseconds.
        return flat if is_all else flat[self.start : self.stop]

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    def overlap(self, other: "Span") -> "Span":
        start = max(self.start, other.start)
        return Span(start, max(start, min(self.stop, other.stop)))

    def within(self, outer: "Span") -> "Span":
        """The same elements, counted from the start of `outer`."""
        return Span(self.start - outer.start, self.stop - outer.start)

    def blocks(self, most: int) -> Iterator["Span"]:
        """Consecutive spans of at most `most` elements."""
        return (Span(start, min(start + most, self.stop)) for start in range(self.start, self.stop, most))

    def whole_rows(self, width: int) -> "Span":
        """The smallest span of whole rows that holds this one."""
        return Span(self.start // width * width, ceil_div(self.stop, width) * width) if self.length else Span(0, 0)

    def rows(self, width: int) -> "Span":
        """The rows that this span touches."""
        return Span(self.start // width, ceil_div(self.stop, width)) if self.length else Span(0, 0)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_share(numel: int, parts: int, index: int) -> Span:
    """Part `index` of equal parts, as ZeRO-3 cuts them: the last may be short or empty."""
    step = ceil_div(numel, parts)
    return Span(min(index * step, numel), min((index + 1) * step, numel))


def splits_evenly(spans: Sequence[Span], length: int) -> bool:
    """Whether `spans` are equal parts of `length` elements, in order."""
    each, rest = divmod(length, len(spans))
    return not rest and all(span == (index * each, (index + 1) * each) for index, span in enumerate(spans))


def pad_to(flat: Tensor, length: int) -> Tensor:
    """Zero-pad the last dimension."""
    return flat if flat.shape[-1] == length else F.pad(flat, (0, length - flat.shape[-1]))


def widen(flat: Tensor, span: Span, outer: Span) -> Tensor:
    """The elements of `outer`, given those of `span`, with zeros for the rest."""
    if span == outer:
        return flat
    if not span.length:
        return flat.new_zeros(outer.length)
    return F.pad(flat, (span.start - outer.start, outer.stop - span.stop))


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
