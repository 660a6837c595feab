"""What lowrank's codec and link do to the numbers of several nodes, for contestants that have no engine."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from lowrank_core.codecs import levels
from lowrank_core.codecs.levels import BLOCK, SCALE_BYTES
from lowrank_core.spans import ceil_div, pad_to, round_up


def wire_bytes(numbers: int, bits: int) -> int:
    if bits == 1:
        return ceil_div(numbers, BLOCK) * (BLOCK // 8 + SCALE_BYTES)
    return levels.wire_bytes(numbers, bits)


def bits_a_number(bits: int) -> float:
    """With its part of a block's scale."""
    return 8 * wire_bytes(BLOCK, bits) / BLOCK


def rounded(values: Tensor, bits: int) -> Tensor:
    """(..., numbers) as they arrive through the codec. One bit is a sign, and a block's mean magnitude its scale."""
    blocks = pad_to(values, round_up(values.shape[-1], BLOCK)).unflatten(-1, (-1, BLOCK))
    if bits == 1:
        arrived = blocks.abs().mean(-1, keepdim=True).bfloat16().to(values.dtype).copysign(blocks)
    else:
        arrived = levels.decode(levels.encode(blocks, bits), bits, values.dtype)
    return arrived.flatten(-2)[..., : values.shape[-1]]


def average(deltas: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """(nodes, numbers) -> their mean and what arrived of each, as over lowrank's link. Two nodes need one hop."""
    sent = rounded(deltas, bits)
    if len(deltas) <= 2:
        return sent.mean(0), sent
    return second_hop(sent, runs_of(deltas, BLOCK), partial(rounded, bits=bits)), sent


def runs_of(values: Tensor, block: int) -> list[slice]:
    """Return the run of (nodes, numbers) that each node averages, in whole blocks."""
    nodes, numbers = values.shape
    length = round_up(ceil_div(numbers, nodes), block)
    return [slice(node * length, (node + 1) * length) for node in range(nodes)]


def second_hop(sent: Tensor, runs: Sequence[slice], rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the mean, rounded again. What a node rounds off its run is taken from its row of `sent`, in place."""
    exact = sent.mean(0)
    mean = rounding(exact)
    for node, run in enumerate(runs):
        sent[node, run] -= len(runs) * (exact[run] - mean[run])
    return mean
