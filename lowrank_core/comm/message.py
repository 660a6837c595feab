"""The exchange: the mean of a step's cores and sketches over all ranks, in one flat message.

Every tensor is summed inside the node first, and each rank of the node keeps a slice. That slice is all that the rank
sends to its counterparts on the other nodes. Every node decodes the same bytes and adds them in the same order, so
replicas get the same bits.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowrank_core.spans import Span, ceil_div, pad_to

from . import codec
from .collectives import Trade, all_gather, reduce_scatter
from .topology import Topology


def wire_bytes(numel: int, bits: int) -> int:
    """A tensor fills whole blocks, so that tensors of different magnitude never share a scale."""
    return ceil_div(numel, codec.BLOCK) * codec.block_bytes(bits)


def sent_per_byte(nodes: int) -> float:
    """Bytes that a node sends for each byte of its message: what a ring all-reduce sends."""
    return 2 * (nodes - 1) / nodes


@dataclass
class _Entry:
    shape: torch.Size
    bits: int
    kind: str
    own: Tensor
    """(blocks, bytes): this rank's slice of its node's value."""
    terms: list[Tensor]
    """The slice of the mean over nodes is the mean of these."""
    unsent: tuple[slice, Tensor] | None = None
    """What this rank rounded away when it averaged these blocks for everyone, times the number of nodes."""


def _shaped(blocks: Tensor, shape: torch.Size) -> Tensor:
    count, numel = shape[0], shape[1:].numel()
    return blocks[: count * ceil_div(numel, codec.BLOCK)].view(count, -1)[:, :numel].reshape(shape)


class Message:
    """`put` every tensor; `start`, `relay`, `wait`; then `get` each mean. All ranks put the same shapes in order."""

    def __init__(self, topology: Topology, dtype: torch.dtype) -> None:
        self._topology, self._dtype = topology, dtype
        self._entries: dict[Hashable, _Entry] = {}
        self._hop: Trade | None = None
        self._lanes: dict[int, int] = {}

    def put(self, key: Hashable, share: Tensor, bits: int, kind: str) -> None:
        """`share` is (count, ...): `count` tensors, which the ranks of a node add up to the node's value."""
        ranks, rows = self._topology.node_size, share.flatten(1)
        flat = pad_to(rows, ceil_div(rows.shape[1], codec.BLOCK) * codec.BLOCK).flatten()
        slices = pad_to(flat, ceil_div(len(flat), ranks * codec.BLOCK) * ranks * codec.BLOCK)
        mine = reduce_scatter(slices.view(ranks, -1, codec.BLOCK), self._topology.fast)
        own = codec.encode(mine, bits)
        self._entries[key] = _Entry(share.shape, bits, kind, own, [own])

    def get(self, key: Hashable) -> Tensor:
        """The mean over nodes."""
        entry = self._entries[key]
        terms = all_gather(torch.stack(entry.terms), self._topology.fast).transpose(0, 1).flatten(1, 2)
        return _shaped(self._mean(terms, entry.bits), entry.shape)

    def own(self, key: Hashable) -> Tensor:
        """What arrived of this node's value, after all rounding: the mean of these over nodes is `get`."""
        entry = self._entries[key]
        blocks = codec.decode(entry.own, entry.bits, self._dtype)
        if entry.unsent is not None:
            blocks[entry.unsent[0]] -= entry.unsent[1]
        return _shaped(all_gather(blocks, self._topology.fast).flatten(0, 1), entry.shape)

    def bytes_by_kind(self) -> Counter[str]:
        """The size of the node's whole message."""
        sizes: Counter[str] = Counter()
        for entry in self._entries.values():
            sizes[entry.kind] += entry.own.numel() * self._topology.node_size
        return sizes

    def start(self) -> None:
        """Begin the first hop, if it has not begun. Never waits."""
        if self._hop is None and self._entries and self._topology.nodes > 1:
            self._swap() if self._topology.nodes == 2 else self._scatter()

    def relay(self) -> None:
        """Among more than two nodes, each averages one part and sends it to all: a ring's bytes, in two hops."""
        nodes, encoded = self._topology.nodes, []
        if self._hop is None or nodes == 2:
            return
        for bits, data in self._received_lanes():
            mean = self._mean(data, bits)
            encoded.append(codec.encode(mean, bits))
            unsent = (mean - codec.decode(encoded[-1], bits, self._dtype)).mul_(nodes)
            part, held = Span(self._topology.node * len(mean), (self._topology.node + 1) * len(mean)), Span(0, 0)
            for entry in self._lane(bits):
                held = Span(held.stop, held.stop + len(entry.own))
                if (common := held.overlap(part)).length:
                    entry.unsent = slice(*common.within(held)), common.within(part).of(unsent)
        self._send(torch.cat([blocks.flatten() for blocks in encoded]).repeat(nodes, 1))

    def _lane(self, bits: int) -> list[_Entry]:
        return [entry for entry in self._entries.values() if entry.bits == bits]

    def wait(self) -> None:
        if self._hop is None:
            return
        if self._topology.nodes == 2:
            entries = list(self._entries.values())
            for entry, theirs in zip(entries, self._received()[0].split([entry.own.numel() for entry in entries])):
                entry.terms.insert(1 - self._topology.node, theirs.view_as(entry.own))
            return
        for bits, data in self._received_lanes():
            entries = self._lane(bits)
            counts = [len(entry.own) for entry in entries]
            for entry, blocks in zip(entries, data.flatten(0, 1)[: sum(counts)].split(counts)):
                entry.terms = [blocks]

    def _swap(self) -> None:
        """Two nodes trade whole messages, in one hop."""
        self._send(torch.cat([entry.own.flatten() for entry in self._entries.values()])[None])

    def _scatter(self) -> None:
        nodes, parts = self._topology.nodes, {}
        for bits in dict.fromkeys(entry.bits for entry in self._entries.values()):
            lane = torch.cat([entry.own.flatten() for entry in self._lane(bits)])
            whole = nodes * codec.block_bytes(bits)
            parts[bits] = pad_to(lane, ceil_div(len(lane), whole) * whole).view(nodes, -1)
        self._lanes = {bits: part.shape[1] for bits, part in parts.items()}
        self._send(torch.cat(list(parts.values()), 1))

    def _send(self, outgoing: Tensor) -> None:
        assert self._topology.slow is not None
        self._hop = Trade(outgoing, self._topology.slow)

    def _received(self) -> Tensor:
        assert self._hop is not None
        return self._hop.wait()

    def _received_lanes(self) -> list[tuple[int, Tensor]]:
        """For each width of numbers, (nodes, blocks, bytes)."""
        lanes = zip(self._lanes, self._received().split(list(self._lanes.values()), 1))
        return [(bits, data.unflatten(1, (-1, codec.block_bytes(bits)))) for bits, data in lanes]

    def _mean(self, terms: Tensor, bits: int) -> Tensor:
        total = codec.decode(terms[0], bits, self._dtype)
        for term in terms[1:]:
            total += codec.decode(term, bits, self._dtype)
        return total if len(terms) == 1 else total.mul_(1 / len(terms))
