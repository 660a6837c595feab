"""Blocks of numbers to bytes and back. 2, 4 and 8 bits are levels with one scale a block; 16 is bfloat16.

A zero arrives as a zero, which is how a row that has no gradient is told from one that has little.
"""

import torch
from torch import Tensor

from lowrank_core.spans import ceil_div

BLOCK = 64
SCALE_BYTES = 2
_FLOATS = {16: torch.bfloat16, 32: torch.float32, 64: torch.float64}


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + (0 if bits in _FLOATS else SCALE_BYTES)


def wire_bytes(numel: int, bits: int) -> int:
    """A tensor fills whole blocks, so that tensors of different magnitude never share a scale."""
    return ceil_div(numel, BLOCK) * block_bytes(bits)


def encode(blocks: Tensor, bits: int) -> Tensor:
    """(..., BLOCK) floats -> (..., block_bytes) bytes. A block that holds inf or NaN decodes as non-finite."""
    if bits in _FLOATS:
        return blocks.to(_FLOATS[bits]).contiguous().view(torch.uint8)
    codes, scales = _four_levels(blocks) if bits == 2 else _even_levels(blocks, _top_level(bits))
    packed, *others = codes.chunk(8 // bits, -1)
    for index, more in enumerate(others, 1):
        packed = packed.add(more, alpha=2 ** (bits * index))
    return torch.cat([scales.view(torch.uint8), packed], -1)


def decode(data: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """(..., block_bytes) bytes -> (..., BLOCK) floats."""
    if bits in _FLOATS:
        return _as_floats(data, _FLOATS[bits]).to(dtype)
    scales = _as_floats(data[..., :SCALE_BYTES], torch.bfloat16).to(dtype)
    packed = data[..., SCALE_BYTES:]
    codes = torch.cat([packed, *(packed >> shift for shift in range(bits, 8, bits))], -1).bitwise_and_(2**bits - 1)
    if bits == 2:
        return codes.to(dtype).sub_(_offset(has_zero=scales < 0)).mul_(scales.abs_())
    levels = codes.sub_(_top_level(bits)).view(torch.int8)
    return levels * scales


def _top_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _even_levels(blocks: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The levels from -top to top, as codes from 0, with the largest number of a block at the top."""
    scales = blocks.abs().amax(-1, keepdim=True).div_(top).bfloat16()
    divisors = scales.to(blocks.dtype).clamp_min_(torch.finfo(torch.bfloat16).tiny)
    # The cast rounds down, so the half makes it round to the nearest.
    codes = torch.addcdiv(blocks.new_full((), top + 0.5), blocks, divisors).to(torch.uint8)
    return codes, scales


def _four_levels(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """±0.5 and ±1.5, spaced as is best for Gaussian values; then the scale that fits them best.

    A block that holds a zero gets -1, 0, 1 and 2 instead, which the sign of its scale tells.
    """
    magnitudes = blocks.abs()
    has_zero = magnitudes.amin(-1, keepdim=True) == 0
    offset = _offset(has_zero).to(blocks.dtype)
    unit = blocks / magnitudes.amax(-1, keepdim=True)
    standard = unit / unit.square().mean(-1, keepdim=True).sqrt()
    codes = standard.nan_to_num_(0.0).add_(offset + 0.5).floor_().clamp_(0, 3)
    levels = codes - offset
    scales = (levels * blocks).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True).clamp_min_(1)
    return codes.to(torch.uint8), torch.where(has_zero, -scales, scales).bfloat16()


def _offset(has_zero: Tensor) -> Tensor:
    """Of the 2-bit codes from their levels."""
    return torch.where(has_zero, 1.0, 1.5)


def _as_floats(data: Tensor, dtype: torch.dtype) -> Tensor:
    # The copy aligns bytes that were cut out of a longer message.
    return data.clone(memory_format=torch.contiguous_format).view(dtype)
