"""Which entries of a stack of matrices are due at a step, and how they are rounded to a bit each."""

import torch
from torch import Tensor

from lowrank_core.spans import ceil_div, pad_to, round_up

from ..wire import runs_of, second_hop

SIDE = 4
"""Entries are sent in square tiles of this side."""
BLOCK, SCALE_BITS = 128, 8
BITS_A_TILE = SIDE**2 * (1 + SCALE_BITS / BLOCK)
GAIN = 1.1
"""A scale is this much above its block's mean magnitude, so that less of the gradient waits."""


class Tiles:
    """Every step sends the same number of each matrix's tiles: those whose weight times their wait is largest.

    All of that is in integers that every node has, so no place is sent, and the host need not wait for the device.
    """

    def __init__(self, count: int, rows: int, columns: int, each_step: int) -> None:
        places = torch.arange(rows * columns).view(rows // SIDE, SIDE, columns // SIDE, SIDE)
        self._places = places.transpose(1, 2).reshape(-1, SIDE**2)
        self._grid = count, rows // SIDE, columns // SIDE
        self._each_step = max(1, min(each_step, len(self._places)))
        self._waits = torch.zeros(count, len(self._places), dtype=torch.int64)
        self._weights = torch.ones_like(self._waits)

    def weigh(self, row_weights: Tensor, column_weights: Tensor) -> None:
        rows, columns = (each.unflatten(1, (-1, SIDE)).sum(2) for each in (row_weights, column_weights))
        self._weights = (rows[:, :, None] * columns[:, None]).flatten(1)

    def take_due(self) -> tuple[Tensor, Tensor]:
        """Return the places of the due entries in their flat matrices, and the steps that each has waited."""
        self._waits += 1
        tiles = self._waits.shape[1]
        distinct_priorities = self._weights * self._waits * tiles - torch.arange(tiles)
        due = distinct_priorities.topk(self._each_step, sorted=False).indices.sort().values
        waits = self._waits.gather(1, due)
        self._waits.scatter_(1, due, 0)
        return self._places[due].flatten(1), waits.repeat_interleave(SIDE**2, 1)

    def rates(self) -> Tensor:
        """Return (count, rows, columns): about how often in a step each entry is sent."""
        rates = self._weights.float()
        for _ in range(5):
            rates = (rates * (self._each_step / rates.sum(1, keepdim=True))).clamp_max_(1)
        return rates.view(self._grid).repeat_interleave(SIDE, 1).repeat_interleave(SIDE, 2)


def average_signs(values: Tensor) -> tuple[Tensor, Tensor]:
    """(nodes, numbers) -> their mean after two hops, and what counts as sent by each node.

    Each node averages a run, and keeps what it rounds off the mean. Its own term of that run never crosses the link, so
    it is not rounded: it holds those remainders, which are too large for a sign.
    """
    sent, runs = signs(values), runs_of(values, BLOCK)
    for node, run in enumerate(runs):
        sent[node, run] = values[node, run]
    return second_hop(sent, runs, signs), sent


def signs(values: Tensor) -> Tensor:
    """Return (..., numbers) as they arrive. They should be near 1 in size, since a block's scale is one byte."""
    blocks = pad_to(values, round_up(values.shape[-1], BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = one_byte(GAIN * blocks.abs().mean(-1, keepdim=True))
    return scales.copysign(blocks).flatten(-2)[..., : values.shape[-1]]


def bits_of_signs(numbers: int) -> int:
    return numbers + SCALE_BITS * ceil_div(numbers, BLOCK)


def one_byte(scales: Tensor) -> Tensor:
    return torch.exp2(scales.log2().mul_(8).round_().clamp_(-128, 127) / 8)
