"""The norm of the averaged gradient, estimated without averaging the gradient.

A count sketch adds every element, with a random sign, into one of a few thousand buckets. It is linear, so sketches can
be averaged, and its norm is the gradient's to within a relative standard deviation of about 1/sqrt(2 * buckets).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lowrank_core.spans import ceil_div, pad_to, round_up

# One random sign for each element would take as much memory as the gradient. So each matrix is folded into rows of this
# length, and fold f of the model takes its signs from one table, from place f on. It is prime so that folds do not line
# up with a matrix's columns.
FOLD = 262139


def bucket_count(numel: int) -> int:
    """Of a sketch of `numel` elements."""
    if numel < 500_000:
        return 512
    return 1024 if numel < 4_000_000 else 4096


def folds_of(numel: int) -> int:
    return ceil_div(numel, FOLD)


def sign_table(folds: int, longest: int, seed: int) -> Tensor:
    """For matrices of at most `longest` elements, which take `folds` together."""
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randint(2, (min(FOLD, longest) + folds,), generator=generator, device="cpu") - 1


class CountSketch:
    """Sketches matrices that are given in any pieces."""

    def __init__(self, buckets: int, signs: Tensor, dtype: torch.dtype) -> None:
        self._buckets, self._signs = buckets, signs
        self._folded = signs.new_zeros(min(FOLD, len(signs)), dtype=dtype)

    def add(self, values: Tensor, start: int, first_fold: int, folds_each: int) -> None:
        """`values` (b, length) are the elements from `start` on of b flat matrices, the first at `first_fold`."""
        for offset, folds, width in _rectangles(start, values.shape[1]):
            fold, column = divmod(start + offset, FOLD)
            piece = values[:, offset : offset + folds * width].unflatten(1, (folds, width))
            signs = self._signs.as_strided(piece.shape, (folds_each, 1, 1), first_fold + fold + column)
            folded = self._folded[column : column + width]
            if len(values) == 1 and folds <= 2:
                for one_fold, its_signs in zip(piece[0], signs[0]):
                    folded.addcmul_(one_fold, its_signs)
            else:
                folded += (piece * signs).sum((0, 1), dtype=folded.dtype)

    def result(self) -> Tensor:
        """(buckets,)"""
        padded = pad_to(self._folded, round_up(len(self._folded), self._buckets))
        return padded.view(-1, self._buckets).sum(0)


def _rectangles(start: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a run of elements into the end of a fold, whole folds, and the beginning of one: (offset, folds, width)."""
    head = min(length, -start % FOLD)
    whole, tail = divmod(length - head, FOLD)
    for offset, folds, width in ((0, 1, head), (head, whole, FOLD), (length - tail, 1, tail)):
        if folds and width:
            yield offset, folds, width
