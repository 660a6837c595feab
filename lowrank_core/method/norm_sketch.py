"""The norm of the averaged gradient, estimated without averaging the gradient.

A count sketch adds every element, with a random sign, into one of a few thousand buckets. It is linear, so sketches can
be averaged, and its norm is the gradient's to within a relative standard deviation of about 1/sqrt(2 * buckets).
"""

import torch
from torch import Tensor

from lowrank_core.spans import ceil_div, pad_to

# One random sign for each element would take as much memory as the gradient. So the elements are folded into rows of
# this length, and row f takes its signs from one table, from place f on. It is prime so that rows do not line up with a
# matrix's columns.
FOLD = 262139


def bucket_count(numel: int) -> int:
    return 512 if numel < 500_000 else 1024 if numel < 4_000_000 else 4096


class CountSketch:
    """Sketches a vector of `numel` elements, given in any pieces."""

    def __init__(self, numel: int, seed: int, device: torch.device, dtype: torch.dtype) -> None:
        self._buckets, self._width = bucket_count(numel), max(1, min(FOLD, numel))
        folds = ceil_div(numel, self._width)
        bits = torch.randint(2, (self._width + folds,), generator=torch.Generator().manual_seed(seed))
        self._signs = (2 * bits - 1).to(device, dtype).unfold(0, self._width, 1)
        self._folded = torch.zeros(self._width, device=device, dtype=dtype)

    def add(self, values: Tensor, start: int) -> None:
        """Add the elements `start` to `start + len(values)`."""
        if not len(values):
            return
        fold, column = divmod(start, self._width)
        head = min(len(values), self._width - column)
        self._folded[column : column + head].addcmul_(values[:head], self._signs[fold, column : column + head])
        whole, tail = divmod(len(values) - head, self._width)
        if whole:
            body = values[head : head + whole * self._width].view(whole, -1)
            self._folded += (body * self._signs[fold + 1 : fold + 1 + whole]).sum(0)
        if tail:
            self._folded[:tail].addcmul_(values[-tail:], self._signs[fold + 1 + whole, :tail])

    def take(self) -> Tensor:
        """The sketch (buckets,) of all that was added since the last call."""
        rows = ceil_div(self._width, self._buckets)
        sketch = pad_to(self._folded, rows * self._buckets).view(rows, -1).sum(0)
        self._folded.zero_()
        return sketch
