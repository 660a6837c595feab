"""Takes whole local gradients from a back end and keeps this rank's share of their mean over the node."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lowrank_core.comm.collectives import Group, all_gather, position, reduce_scatter, size
from lowrank_core.spans import Span, ceil_div, even_share, pad_to

BUCKET_ELEMENTS = 1 << 22


def buckets_of(numels: Sequence[int]) -> list[list[int]]:
    """Indices in the order that backward usually reaches them, in runs of about BUCKET_ELEMENTS."""
    buckets: list[list[int]] = []
    filled = BUCKET_ELEMENTS
    for index in reversed(range(len(numels))):
        if filled + numels[index] > BUCKET_ELEMENTS:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += numels[index]
    return buckets


class Collector:
    """Gradients are reduced bucket by bucket as backward produces them, so no rank holds them all.

    The buckets go in a fixed order, once a backward pass, with zeros for what a rank did not use. So every rank issues
    the same collectives whatever its data. Call `end_pass` between backward passes, and `finish` before reading.
    """

    def __init__(
        self, numels: Sequence[int], dtypes: Sequence[torch.dtype], group: Group, device: torch.device
    ) -> None:
        self._numels, self._dtypes, self._group, self._device = numels, dtypes, group, device
        self._buckets = buckets_of(numels)
        self._shares: dict[int, Tensor] = {}
        self._waiting: dict[int, Tensor] = {}
        self._next = self._passes = 0
        self._in_pass = False
        self.on_arrival: Callable[[int], None] = lambda index: None
        """Called whenever this rank's share of a gradient has grown."""

    def span(self, index: int) -> Span:
        return even_share(self._numels[index], size(self._group), position(self._group))

    def gradient(self, index: int) -> Tensor | None:
        return self._shares.get(index)

    def add(self, index: int, gradient: Tensor) -> None:
        """Takes ownership of `gradient`."""
        gradient = (gradient.to_dense() if gradient.is_sparse else gradient).detach().reshape(-1)
        if self._group is None:
            _accumulate(self._shares, index, gradient)
            self.on_arrival(index)
            return
        self._in_pass = True
        _accumulate(self._waiting, index, gradient)
        while self._next < len(self._buckets) and all(i in self._waiting for i in self._buckets[self._next]):
            self._reduce(self._buckets[self._next])
            self._next += 1

    def end_pass(self) -> None:
        if self._in_pass:
            for bucket in self._buckets[self._next :]:
                self._reduce(bucket)
            self._next, self._in_pass = 0, False
            self._passes += 1

    def finish(self) -> None:
        if self._group is None:
            return
        self._in_pass |= not self._passes
        self.end_pass()
        # A weight that is shared between reentrant checkpoints gets a second gradient after its bucket has gone.
        late = torch.tensor([int(any(i in self._waiting for i in b)) for b in self._buckets], device=self._device)
        dist.all_reduce(late, group=self._group)
        for bucket, count in zip(self._buckets, late.tolist()):
            if count:
                self._reduce(bucket)

    def clear(self) -> None:
        self.end_pass()
        self._shares.clear()
        self._waiting.clear()
        self._passes = 0

    def _reduce(self, bucket: list[int]) -> None:
        ranks = size(self._group)
        widths = [ceil_div(self._numels[index], ranks) for index in bucket]
        dtypes = {self._dtypes[index] for index in bucket}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        parts = torch.empty(ranks, sum(widths), dtype=dtype, device=self._device)
        for index, part in zip(bucket, parts.split(widths, 1)):
            if index in self._waiting:
                part.copy_(pad_to(self._waiting.pop(index), part.numel()).view_as(part))
            else:
                part.zero_()
        for index, share in zip(bucket, reduce_scatter(parts.div_(ranks), self._group).split(widths)):
            _accumulate(self._shares, index, share[: self.span(index).length])
        for index in bucket:
            self.on_arrival(index)


def _accumulate(sums: dict[int, Tensor], index: int, gradient: Tensor) -> None:
    # Sums of micro-batches are kept in at least fp32: bf16 stops growing after a few hundred terms.
    held = sums.get(index)
    sums[index] = gradient if held is None else held.to(torch.promote_types(held.dtype, torch.float32)).add_(gradient)


def share_weights(weights: Sequence[Tensor], group: Group) -> None:
    """Each rank of the node has updated its even share of these flat weights: give every rank the rest."""
    if group is None:
        return
    ranks = group.size()
    for dtype in dict.fromkeys(weight.dtype for weight in weights):
        alike = [weight for weight in weights if weight.dtype == dtype]
        for indices in buckets_of([len(weight) for weight in alike]):
            bucket = [alike[index] for index in indices]
            widths = [ceil_div(len(weight), ranks) for weight in bucket]
            mine = [pad_to(even_share(len(w), ranks, group.rank()).of(w), width) for w, width in zip(bucket, widths)]
            for weight, parts in zip(bucket, all_gather(torch.cat(mine), group).split(widths, 1)):
                weight.copy_(parts.flatten()[: len(weight)])
