"""Mean squares of rows or columns, kept as integer logarithms, so that every node has the same on any device."""

import math

import torch
from torch import Tensor

UNIT = 16
"""A logarithm counts this many for each doubling."""
FLOOR = 10 * UNIT
"""No energy is further below the mean."""
CODE_BITS, FIRST_CODE_BITS = 4, 8
"""A code counts half doublings. A first measurement needs the wider range."""
WEIGHT_BITS = 12
_POWERS = torch.tensor([round(2 ** (40 - below / UNIT)) for below in range(40 * UNIT)])


class Energies:
    def __init__(self, nodes: int, count: int, length: int) -> None:
        self.logs = torch.zeros(count, length, dtype=torch.int64)
        self._sums, self._terms = torch.zeros(nodes, count, length), 0
        self._is_first = True

    def values(self, power: float = 1.0) -> Tensor:
        return torch.exp2(self.logs * (power / UNIT))

    def add(self, mean_squares: Tensor) -> None:
        """Note each node's own (nodes, count, length) of one step."""
        self._sums += mean_squares
        self._terms += 1

    def exchange(self, memory: float) -> int:
        """Move toward what the nodes have noted, and return the bits that each sent. Both hops round."""
        bits = FIRST_CODE_BITS if self._is_first else CODE_BITS
        weight = 1.0 if self._is_first else min(1.0, self._terms / memory)
        lowest, highest = 1 - 2 ** (bits - 1), 2 ** (bits - 1)

        def encode(ratios: Tensor) -> Tensor:
            return ratios.log2().mul_(2).round_().clamp_(lowest, highest)

        own_codes = encode(self._sums / self._terms / self.values())
        codes = encode(torch.exp2(own_codes / 2).mean(0)).long()
        moves = [round(UNIT * math.log2(1 - weight + weight * 2 ** (code / 2))) for code in range(lowest, highest + 1)]
        self.logs += torch.tensor(moves)[codes - lowest]
        self.logs.clamp_min_(self.log_of_mean() - FLOOR)
        self._sums.zero_()
        self._terms, self._is_first = 0, False
        return bits * codes.numel()

    def log_of_mean(self) -> Tensor:
        """Return (count, 1), in integer arithmetic."""
        top = self.logs.amax(1, keepdim=True)
        mean = _power_below(top - self.logs).sum(1, keepdim=True) // self.logs.shape[1]
        return top - torch.searchsorted(-_POWERS, -mean)

    def weights(self, power: float) -> Tensor:
        """Return positive integers in proportion to this power of the energies."""
        below = (self.logs.amax(1, keepdim=True) - self.logs) * round(64 * power) // 64
        return (_power_below(below) >> (40 - WEIGHT_BITS)) + 1


def _power_below(distance: Tensor) -> Tensor:
    return _POWERS[distance.clamp_max(len(_POWERS) - 1)]
