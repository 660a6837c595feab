"""One bit a number: its sign. A block's scale is one byte, so the numbers should be within 2^±15 of 1."""

import torch
from torch import Tensor

from .codec import BLOCK

BLOCK_BYTES = 1 + BLOCK // 8
GAIN = 1.1
"""A scale is this much above its block's mean magnitude, so that less waits in the residual."""
_ZERO, _NOT_FINITE = 0, 255
_DROPPED_BITS, _BIAS = 20, (127 - 16) << 3
"""A scale's byte is an fp32 number with five bits of its exponent and three of its fraction."""


def encode(blocks: Tensor) -> Tensor:
    """(..., BLOCK) floats -> (..., BLOCK_BYTES) bytes."""
    sizes = torch.linalg.vector_norm(blocks, 1, -1, keepdim=True).float().mul_(GAIN / BLOCK)
    codes = (sizes.view(torch.int32) + (1 << _DROPPED_BITS - 1) >> _DROPPED_BITS).sub_(_BIAS)
    codes = codes.clamp_(_ZERO, _NOT_FINITE - 1).where(sizes.isfinite(), _NOT_FINITE)
    packed = (blocks > 0).view(torch.uint8)
    for shift in (4, 2, 1):  # The sign at place k of a block's j-th run goes to bit j of byte k.
        low, high = packed.chunk(2, -1)
        packed = low.add(high, alpha=2**shift)
    return torch.cat([codes.to(torch.uint8), packed], -1)


def decode(data: Tensor, dtype: torch.dtype) -> Tensor:
    """(..., BLOCK_BYTES) bytes -> (..., BLOCK) floats."""
    codes, packed = data[..., :1], data[..., 1:]
    scales = (codes.int().add_(_BIAS) << _DROPPED_BITS).view(torch.float32).to(dtype)
    scales = scales.mul_(codes != _ZERO).where(codes != _NOT_FINITE, torch.nan)
    shifts = torch.arange(8, dtype=torch.uint8, device=data.device)[:, None]
    is_positive = (packed[..., None, :] >> shifts).bitwise_and_(1).flatten(-2)
    return torch.addcmul(-scales, is_positive, 2 * scales)
