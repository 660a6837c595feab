"""The default codec. 1 bit is a sign; 2, 4 and 8 bits are levels with one scale a block, and 16 is bfloat16."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import signs
from .codec import BLOCK, Codec

SCALE_BYTES = 2
ENCODING_BYTES = 8
"""The most memory that encoding takes for each fp32 number, with that number itself or a padded copy of it."""
_FLOATS = {16: torch.bfloat16, 32: torch.float32, 64: torch.float64}


class Levels(Codec):
    def encode(self, blocks: Tensor, bits: int) -> Tensor:
        return encode(blocks, bits)

    def decode(self, data: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
        return decode(data, bits, dtype)

    def block_bytes(self, bits: int) -> int:
        return block_bytes(bits)


LEVELS = Levels()
wire_bytes = LEVELS.size


def block_bytes(bits: int) -> int:
    if bits == 1:
        return signs.BLOCK_BYTES
    return BLOCK * bits // 8 + (0 if bits in _FLOATS else SCALE_BYTES)


def encode(blocks: Tensor, bits: int) -> Tensor:
    """(..., BLOCK) floats -> (..., block_bytes) bytes. A block that holds inf or NaN decodes as non-finite."""
    if bits == 1:
        return signs.encode(blocks)
    if bits in _FLOATS:
        return blocks.to(_FLOATS[bits]).contiguous().view(torch.uint8)
    flat = blocks.reshape(-1, BLOCK)
    codes = torch.empty_like(flat, dtype=torch.uint8)
    scales = _four_levels(flat, codes) if bits == 2 else _even_levels(flat, codes, _top_level(bits))
    for shift in (4, 2):  # The code at place k of a block's j-th run goes to byte k, from bit j * bits on.
        if bits <= shift:
            low, high = codes.chunk(2, -1)
            codes = low.add(high, alpha=2**shift)
    return torch.cat([scales.view(torch.uint8), codes], -1).view(*blocks.shape[:-1], block_bytes(bits))


def decode(data: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """(..., block_bytes) bytes -> (..., BLOCK) floats."""
    if bits == 1:
        return signs.decode(data, dtype)
    if bits in _FLOATS:
        return _as_floats(data, _FLOATS[bits]).to(dtype)
    scales = _as_floats(data[..., :SCALE_BYTES], torch.bfloat16).to(dtype)
    packed = data[..., SCALE_BYTES:]
    codes = torch.cat([packed, *(packed >> shift for shift in range(bits, 8, bits))], -1).bitwise_and_(2**bits - 1)
    if bits == 2:
        return codes.to(dtype).sub_(_offset(has_no_zero=scales >= 0)).mul_(scales.abs_())
    levels = codes.sub_(_top_level(bits)).view(torch.int8)
    return levels * scales


def _top_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _halves(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Go through the blocks in two halves, so that a temporary in floats is half their size."""
    return zip(*(tensor.chunk(2) for tensor in tensors))


def _even_levels(blocks: Tensor, codes: Tensor, top: int) -> Tensor:
    """Fill `codes` with the levels from -top to top, counted from 0, and return the scales.

    The largest number of a block is at the top.
    """
    extremes = blocks.new_empty(2, len(blocks), 1)
    torch.amin(blocks, -1, keepdim=True, out=extremes[0])
    torch.amax(blocks, -1, keepdim=True, out=extremes[1])
    scales = torch.empty_like(extremes[0], dtype=torch.bfloat16)
    torch.div(vector_norm(extremes, torch.inf, 0), top, out=scales)
    divisors = scales.clamp_min(torch.finfo(torch.bfloat16).tiny)
    middle = blocks.new_full((), top + 0.5)  # The cast rounds down, so the half makes it round to the nearest.
    for some_blocks, their_divisors, their_codes in _halves(blocks, divisors, codes):
        their_codes.copy_(torch.addcdiv(middle, some_blocks, their_divisors))
    return scales


def _four_levels(blocks: Tensor, codes: Tensor) -> Tensor:
    """Fill `codes` with ±0.5 and ±1.5, spaced as is best for Gaussian values, and return the scales that fit best.

    A block that holds a zero gets -1, 0, 1 and 2 instead, which the sign of its scale tells.
    """
    has_no_zero = blocks.all(-1, keepdim=True)
    offsets = _offset(has_no_zero).to(blocks.dtype)
    sizes = torch.hypot(blocks.amax(-1, keepdim=True), blocks.amin(-1, keepdim=True))
    products, lengths = torch.empty_like(sizes), torch.empty_like(sizes)
    for half in _halves(blocks, sizes, offsets, codes, products, lengths):
        _round_to_four_levels(*half)
    scales = products.div_(lengths.square_().clamp_min_(1))
    return torch.where(has_no_zero, scales, -scales).bfloat16()


def _round_to_four_levels(
    blocks: Tensor, sizes: Tensor, offsets: Tensor, codes: Tensor, products: Tensor, lengths: Tensor
) -> None:
    """Fill the last three: the codes, the levels' dot products with the blocks, and the levels' norms."""
    work = blocks / sizes  # The squares of these neither overflow nor vanish.
    torch.addcdiv(offsets, work, vector_norm(work, dim=-1, keepdim=True), value=BLOCK**0.5, out=work)
    codes.copy_(work.nan_to_num_(1.0).round_().clamp_(0, 3))
    levels = work.sub_(offsets)
    vector_norm(levels, dim=-1, keepdim=True, out=lengths)
    torch.sum(levels.mul_(blocks), -1, keepdim=True, out=products)


def _offset(has_no_zero: Tensor) -> Tensor:
    """Return how far the 2-bit codes lie above their levels."""
    return torch.where(has_no_zero, 1.5, 1.0)


def _as_floats(data: Tensor, dtype: torch.dtype) -> Tensor:
    # The copy aligns bytes that were cut out of a longer message.
    return data.clone(memory_format=torch.contiguous_format).view(dtype)
