"""Blocks of numbers to bytes and back. 2, 4 and 8 bits are levels with one scale a block; 16 is bfloat16."""

import torch
from torch import Tensor

BLOCK = 64
_FLOATS = {16: torch.bfloat16, 32: torch.float32, 64: torch.float64}


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + (0 if bits in _FLOATS else 2)


def encode(blocks: Tensor, bits: int) -> Tensor:
    """(..., BLOCK) floats -> (..., block_bytes) bytes. A block that holds inf or NaN decodes as non-finite."""
    if bits in _FLOATS:
        return blocks.to(_FLOATS[bits]).contiguous().view(torch.uint8)
    if bits == 2:
        # Four levels, none at zero, spaced as is best for Gaussian values; then the scale that fits them best.
        unit = blocks / blocks.abs().amax(-1, keepdim=True)
        levels = (unit / unit.square().mean(-1, keepdim=True).sqrt()).nan_to_num_(0.0).floor_().clamp_(-2, 1).add_(0.5)
        scales = ((levels * blocks).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True)).bfloat16()
    else:
        top = _middle(bits)
        scales = (blocks.abs().amax(-1, keepdim=True) / top).bfloat16()
        levels = (blocks / scales).nan_to_num_(0.0).round_().clamp_(-top, top)
    packed, *others = levels.add_(_middle(bits)).to(torch.uint8).chunk(8 // bits, -1)
    for index, codes in enumerate(others, 1):
        packed = packed.add(codes, alpha=2 ** (bits * index))
    return torch.cat([scales.view(torch.uint8), packed], -1)


def decode(data: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """(..., block_bytes) bytes -> (..., BLOCK) floats."""
    if bits in _FLOATS:
        return _as_floats(data, _FLOATS[bits]).to(dtype)
    scales, packed = data[..., :2], data[..., 2:]
    codes = torch.cat([packed, *(packed >> shift for shift in range(bits, 8, bits))], -1).bitwise_and_(2**bits - 1)
    return codes.to(dtype).sub_(_middle(bits)).mul_(_as_floats(scales, torch.bfloat16))


def _middle(bits: int) -> float:
    return 1.5 if bits == 2 else 2 ** (bits - 1) - 1


def _as_floats(data: Tensor, dtype: torch.dtype) -> Tensor:
    # The copy aligns bytes that were cut out of a longer message.
    return data.clone(memory_format=torch.contiguous_format).view(dtype)
