"""Dense traffic inside a node, a bucket at a time: the mean of gradients, and the gather of updated weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowrank_core.devices import used_on_this_stream
from lowrank_core.log import phase
from lowrank_core.spans import ceil_div, even_share, pad_to

from .collectives import Group, all_gather, all_gather_into, position, reduce_scatter, size

BUCKET_ELEMENTS = 1 << 22


def buckets_of(numels: Sequence[int]) -> list[list[int]]:
    """Indices from the last to the first, as backward usually reaches them, in runs of about BUCKET_ELEMENTS."""
    buckets: list[list[int]] = []
    filled = 0
    for index in reversed(range(len(numels))):
        if not buckets or filled + numels[index] > BUCKET_ELEMENTS:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += numels[index]
    return buckets


def mean_shares(
    gradients: Sequence[Tensor | None], numels: Sequence[int], like: Tensor, group: Group
) -> Callable[[], list[Tensor]]:
    """Copy the flat gradients now, and return the collective that gives this rank's even share of each one's mean.

    `None` counts as zeros.
    """
    ranks = size(group)
    widths = [ceil_div(numel, ranks) for numel in numels]
    copies = [like.new_empty(ranks, sum(widths))]
    for gradient, part in zip(gradients, copies[0].split(widths, 1)):
        if gradient is None:
            part.zero_()
        else:
            part.copy_(pad_to(gradient, part.numel()).view_as(part))

    def reduce() -> list[Tensor]:
        with phase("reduce in node"):
            shares = reduce_scatter(used_on_this_stream(copies.pop()), group, mean=True).split(widths)
        return [share[: even_share(numel, ranks, position(group)).length] for share, numel in zip(shares, numels)]

    return reduce


def share_weights(weights: Sequence[Tensor], group: Group) -> None:
    """`weights` are flat, and this rank has updated its even share of each."""
    if group is None:
        return
    ranks = group.size()
    for dtype in dict.fromkeys(weight.dtype for weight in weights):
        alike = sorted((weight for weight in weights if weight.dtype == dtype), key=len)
        for indices in buckets_of([len(weight) for weight in alike]):
            bucket = [alike[index] for index in indices]
            mine = [even_share(len(weight), ranks, group.rank()).of(weight) for weight in bucket]
            if len(bucket) == 1 and len(bucket[0]) % ranks == 0:
                all_gather_into(bucket[0], mine[0], group)
                continue
            widths = [ceil_div(len(weight), ranks) for weight in bucket]
            gathered = all_gather(torch.cat(list(map(pad_to, mine, widths))), group)
            for weight, shares in zip(bucket, gathered.split(widths, 1)):
                if len(weight) == shares.numel():
                    weight.view_as(shares).copy_(shares)
                else:
                    weight.copy_(shares.flatten()[: len(weight)])
