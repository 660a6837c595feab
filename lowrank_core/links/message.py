"""What one rank sends to its counterparts on the other nodes, and what comes back.

Every node decodes the same bytes and adds them in the same order, so replicas get the same bits.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowrank_core.codecs.codec import BLOCK, Codec
from lowrank_core.codecs.levels import LEVELS
from lowrank_core.devices import used_on_this_stream
from lowrank_core.spans import Span, ceil_div, pad_to

from .gauge import Reading

Encoded = dict[int, Tensor]
"""For each number of bits, (blocks, bytes)."""
SIGNS = 1
"""The number of bits at which a node keeps its own values too, until they have left."""


class Rounding(NamedTuple):
    """What this rank rounded away when it averaged some blocks for others, times the nodes that the mean stands for."""

    bits: int
    blocks: Span
    values: Tensor


@dataclass
class Reply:
    header: Tensor
    """The largest of all nodes' headers, entry by entry, in host memory."""
    participants: Sequence[int]
    """The nodes whose messages are in the mean."""
    node: int
    """The node that has received this reply. If it is no participant, nothing of its message has arrived."""
    theirs: Encoded | None = None
    """Between two nodes: the other's message."""
    mean: Encoded | None = None
    """Otherwise: the mean of the messages."""
    roundings: list[Rounding] = field(default_factory=list)
    reading: Reading | None = None
    """How the nodes' last step before this message went, if the link measures that."""


class _Entry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    bits: int
    blocks: Span


class Message:
    """`put` every tensor, let a link fill in `reply`, then `read`. Counterparts put the same shapes in one order."""

    def __init__(self, name: str, header: Tensor, codec: Codec = LEVELS) -> None:
        """`name` tells the user the step and the phase. `header` is a few numbers, which travel as they are."""
        self.name, self.header, self.codec = name, header, codec
        self.reply: Reply | None = None
        self.notes: dict[Hashable, Any] = {}
        """What the sender keeps for reading the reply. It does not travel."""
        self._entries: dict[Hashable, _Entry] = {}
        self._parts: dict[int, list[Tensor]] = {}
        self._unrounded: list[Tensor] = []

    def put(self, key: Hashable, values: Tensor, bits: int) -> None:
        """`values` is (count, ...): `count` tensors, each of which begins a new block."""
        blocks_each = ceil_div(values.shape[1:].numel(), BLOCK)
        blocks = pad_to(values.flatten(1), blocks_each * BLOCK).reshape(-1, BLOCK)
        first = sum(map(len, self._parts.get(bits, [])))
        self._entries[key] = _Entry(values.shape, values.dtype, values.device, bits, Span(first, first + len(blocks)))
        if len(blocks):
            self._parts.setdefault(bits, []).append(self.codec.encode(blocks, bits))
        if len(blocks) and bits == SIGNS:
            self._unrounded.append(blocks.bfloat16())

    def has(self, key: Hashable) -> bool:
        return key in self._entries

    def take_unrounded(self) -> Tensor | None:
        """Return the values (blocks, BLOCK) of the blocks that go as signs, if there are any, and let go of them."""
        parts, self._unrounded = self._unrounded, []
        return torch.cat(parts) if parts else None

    def encoded(self) -> Encoded:
        self._parts = {bits: [torch.cat(parts)] if parts[1:] else parts for bits, parts in self._parts.items()}
        return {bits: parts[0] for bits, parts in self._parts.items()}

    def read(self, key: Hashable) -> tuple[Tensor, Tensor]:
        """Return the mean over the participants, and what arrived of this node's value after all rounding."""
        assert self.reply is not None
        entry = self._entries[key]
        if not entry.blocks.length:
            nothing = torch.empty(entry.shape, dtype=entry.dtype, device=entry.device)
            return nothing, nothing

        def decoded(encoded: Encoded) -> Tensor:
            # The link has allocated the reply on its own stream, where it may be at work on later messages.
            blocks = used_on_this_stream(encoded[entry.bits])
            return self.codec.decode(blocks[entry.blocks.slice], entry.bits, entry.dtype)

        sent = decoded(self.encoded())
        if self.reply.theirs is not None:
            mean = decoded(self.reply.theirs).add_(sent).mul_(0.5)
        else:
            mean = sent.clone() if self.reply.mean is None else decoded(self.reply.mean)
        for rounding in self.reply.roundings:
            common = rounding.blocks.overlap(entry.blocks)
            if rounding.bits == entry.bits and common.length:
                rounded_off = common.within(rounding.blocks).of(used_on_this_stream(rounding.values))
                common.within(entry.blocks).of(sent).sub_(rounded_off)
        if self.reply.node not in self.reply.participants:
            sent.zero_()
        return _shaped(mean, entry.shape), _shaped(sent, entry.shape)


def _shaped(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.view(shape[0], -1)[:, : shape[1:].numel()].reshape(shape)
