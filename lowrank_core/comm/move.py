"""Moves runs of flat tensors between the ranks of a node, from any way of sharing them out to any other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.spans import Span

from .collectives import Group, all_to_all, position, size

Placement = Sequence[Sequence[Span]]
"""For each item, the span of each rank."""


def move(values: Sequence[Tensor], held: Placement, wanted: Placement, group: Group) -> list[Tensor]:
    """This rank's `held` span of each item -> its `wanted` span. At most one collective.

    An element that no rank holds is zero. The results may be views of `values`.
    """
    me, ranks, items = position(group), range(size(group)), range(len(values))
    is_there = all(want.overlap(has).length == want.length for each in zip(held, wanted) for has, want in zip(*each))
    if is_there or group is None:
        return [held[i][me].overlap(wanted[i][me]).within(held[i][me]).of(values[i]) for i in items]
    outgoing = [[(i, held[i][me].overlap(wanted[i][rank])) for i in items] for rank in ranks]
    incoming = [[(i, wanted[i][me].overlap(held[i][rank])) for i in items] for rank in ranks]
    sent, received = ([sum(span.length for _, span in runs) for runs in each] for each in (outgoing, incoming))
    runs = [span.within(held[i][me]).of(values[i]) for each in outgoing for i, span in each if span.length]
    arrived = all_to_all(torch.cat(runs) if runs else values[0].new_empty(0), sent, received, group)

    results = []
    for its_held, its_wanted in zip(held, wanted):
        is_covered = sum(its_wanted[me].overlap(span).length for span in set(its_held)) == its_wanted[me].length
        results.append((arrived.new_empty if is_covered else arrived.new_zeros)(its_wanted[me].length))
    places = [span.within(wanted[i][me]).of(results[i]) for each in incoming for i, span in each if span.length]
    if places:
        copy_each(places, arrived.split([len(place) for place in places]))
    return results
