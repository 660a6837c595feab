"""What lowrank's codec and link do to the numbers of several nodes, for contestants that have no engine."""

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
    """(nodes, numbers) -> their mean and what arrived of each, as over lowrank's link.

    Among more than two, each node averages a run and rounds it again. What that takes off counts as not sent by it.
    """
    sent, nodes = rounded(deltas, bits), len(deltas)
    if nodes <= 2:
        return sent.mean(0), sent
    exact = sent.mean(0)
    mean, run = rounded(exact, bits), BLOCK * ceil_div(ceil_div(len(exact), BLOCK), nodes)
    for node in range(nodes):
        its = slice(node * run, (node + 1) * run)
        sent[node, its] -= nodes * (exact[its] - mean[its])
    return mean, sent
