"""The norm of the averaged gradient, estimated without averaging the gradient.

A count sketch adds every element, with a random sign, into one of thousands of buckets. It is linear, so sketches can
be averaged, and its norm is the gradient's to within a relative standard deviation of about 1/sqrt(2 * buckets).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.spans import ceil_div, round_up

# A random sign and bucket for each element would take more memory than the gradient. So each matrix is folded into rows
# of this length, which are added up with signs from one table, each from another place in it. It is prime so that folds
# do not line up with a matrix's columns. Matrices begin at different places, so that their outliers do not meet.
FOLD = 262139


def bucket_count(numel: int) -> int:
    """Of a sketch of `numel` elements."""
    if numel < 500_000:
        return 512
    if numel < 5_000_000:
        return 1024 if numel < 4_000_000 else 4096
    return 8192 if numel < 50_000_000 else 32768


def folds_of(numel: int) -> int:
    return ceil_div(numel, FOLD)


class Hashes(NamedTuple):
    signs: Tensor
    places: Tensor
    """(any, buckets): the places of the folded sum that each bucket adds up. A regular pattern would have a whole
    column share one."""


def draw_hashes(folds: int, longest: int, buckets: int, seed: int) -> Hashes:
    """For matrices of at most `longest` elements, which take `folds` together."""
    generator, length = torch.Generator().manual_seed(seed), min(FOLD, longest) + folds
    signs = 2 * torch.randint(2, (length + folds,), generator=generator, device="cpu") - 1
    places = torch.randperm(round_up(length, buckets), generator=generator, dtype=torch.int32, device="cpu")
    return Hashes(signs, places.view(-1, buckets))


class CountSketch:
    """Sketches matrices that are given in any pieces."""

    def __init__(self, hashes: Hashes, dtype: torch.dtype) -> None:
        self._signs, self._places = hashes
        self._folded = self._signs.new_zeros(self._places.numel(), dtype=dtype)

    def add(self, values: Tensor, start: int, first_fold: int, folds_each: int) -> None:
        """`values` (b, length) are the elements from `start` on of b flat matrices, the first at `first_fold`."""
        for offset, folds, width in _rectangles(start, values.shape[1]):
            fold, column = divmod(start + offset, FOLD)
            piece = values[:, offset : offset + folds * width].unflatten(1, (folds, width))
            place = first_fold + column
            signs = self._signs.as_strided(piece.shape, (2 * folds_each, 1, 1), place + first_fold + fold)
            if len(values) == 1 and folds <= 2:
                for one_fold, its_signs in zip(piece[0], signs[0]):
                    self._folded[place : place + width].addcmul_(one_fold, its_signs)
            else:
                total = _staggered_sum(piece * signs, folds_each, self._folded.dtype)
                self._folded[place : place + len(total)] += total

    def result(self) -> Tensor:
        """(buckets,)"""
        return self._folded.index_select(0, self._places.flatten()).view_as(self._places).sum(0)


def _staggered_sum(terms: Tensor, shift: int, dtype: torch.dtype) -> Tensor:
    """(b, folds, width) -> the sum of all folds, with each matrix's `shift` places after those of the one before."""
    count, _, width = terms.shape
    length = width + (count - 1) * shift
    staggered = terms.new_zeros((count, length), dtype=dtype)
    torch.sum(terms, 1, dtype=dtype, out=staggered.as_strided((count, width), (length + shift, 1)))
    return staggered.sum(0)


def _rectangles(start: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a run of elements into the end of a fold, whole folds, and the beginning of one: (offset, folds, width)."""
    head = min(length, -start % FOLD)
    whole, tail = divmod(length - head, FOLD)
    for offset, folds, width in ((0, 1, head), (head, whole, FOLD), (length - tail, 1, tail)):
        if folds and width:
            yield offset, folds, width
