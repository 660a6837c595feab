"""What the engine, the links and the planner ask of a codec."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lowrank_core.spans import ceil_div

BLOCK = 64


@dataclass(frozen=True)
class Codec(ABC):
    """`bits` is the precision that the plan asks for: 2, 4, 8, 16 or 32 for each number, or 1 under the eigen rule.

    From 2 bits on a zero must arrive as a zero, which is how a row that has no gradient is told from one that has
    little. A block that holds inf or NaN must arrive as one that is not finite.
    """

    @abstractmethod
    def encode(self, blocks: Tensor, bits: int) -> Tensor:
        """Turn (..., BLOCK) floats into (..., block_bytes) bytes, on the same device."""

    @abstractmethod
    def decode(self, data: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
        """Undo `encode`, into a new tensor. Every kind of device must get the same numbers."""

    @abstractmethod
    def block_bytes(self, bits: int) -> int: ...

    def size(self, numel: int, bits: int) -> int:
        """Return a tensor's bytes. It fills whole blocks, so tensors of different magnitude never share a scale."""
        return ceil_div(numel, BLOCK) * self.block_bytes(bits)
