"""The exchange: the mean of a step's cores and sketches over all ranks, in one flat message.

Every tensor is summed inside the node first, and each rank of the node keeps a slice. That slice is all that the rank
sends to its counterparts on the other nodes. Every node decodes the same bytes and adds them in the same order, so
replicas get the same bits.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from . import codec
from .collectives import all_gather, reduce_scatter
from .spans import ceil_div, pad_to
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


class Message:
    """`put` every tensor, `send` once, then `get` each mean. All ranks put the same shapes in the same order."""

    def __init__(self, topology: Topology, dtype: torch.dtype) -> None:
        self._topology, self._dtype = topology, dtype
        self._entries: dict[Hashable, _Entry] = {}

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
        return self._read(self._entries[key], torch.stack(self._entries[key].terms))

    def own(self, key: Hashable) -> Tensor:
        """This node's value, rounded as it was sent."""
        return self._read(self._entries[key], self._entries[key].own[None])

    def _read(self, entry: _Entry, terms: Tensor) -> Tensor:
        count, numel = entry.shape[0], entry.shape[1:].numel()
        terms = all_gather(terms, self._topology.fast).transpose(0, 1).flatten(1, 2)
        blocks = self._mean(terms, entry.bits)[: count * ceil_div(numel, codec.BLOCK)]
        return blocks.view(count, -1)[:, :numel].reshape(entry.shape)

    def bytes_by_kind(self) -> Counter[str]:
        """The size of the node's whole message."""
        sizes: Counter[str] = Counter()
        for entry in self._entries.values():
            sizes[entry.kind] += entry.own.numel() * self._topology.node_size
        return sizes

    def send(self) -> None:
        if not self._entries:
            return
        if self._topology.nodes == 2:
            self._swap()
        elif self._topology.nodes > 2:
            self._sum_parts_and_gather()

    def _swap(self) -> None:
        """Two nodes trade whole messages, in one hop."""
        entries, node = list(self._entries.values()), self._topology.node
        outgoing = torch.cat([entry.own.flatten() for entry in entries])[None]
        incoming, rows = torch.empty_like(outgoing), [node, 1 - node]
        dist.all_to_all_single(incoming, outgoing, rows, rows, group=self._topology.slow)
        for entry, theirs in zip(entries, incoming[0].split([entry.own.numel() for entry in entries])):
            entry.terms.insert(1 - node, theirs.view_as(entry.own))

    def _sum_parts_and_gather(self) -> None:
        """Each node averages one part and sends it to all: a ring all-reduce's bytes in two hops, at any size."""
        nodes = self._topology.nodes
        lanes: dict[int, list[_Entry]] = {}
        for entry in self._entries.values():
            lanes.setdefault(entry.bits, []).append(entry)
        parts = []
        for bits, entries in lanes.items():
            lane, whole = torch.cat([entry.own.flatten() for entry in entries]), nodes * codec.block_bytes(bits)
            parts.append(pad_to(lane, ceil_div(len(lane), whole) * whole).view(nodes, -1))

        def hop(outgoing: Tensor) -> list[Tensor]:
            incoming = torch.empty_like(outgoing)
            dist.all_to_all_single(incoming, outgoing, group=self._topology.slow)
            received = incoming.split([part.shape[1] for part in parts], 1)
            return [data.unflatten(1, (-1, codec.block_bytes(bits))) for bits, data in zip(lanes, received)]

        means = [codec.encode(self._mean(data, bits), bits) for bits, data in zip(lanes, hop(torch.cat(parts, 1)))]
        for entries, data in zip(lanes.values(), hop(torch.cat([mean.flatten() for mean in means]).repeat(nodes, 1))):
            counts = [len(entry.own) for entry in entries]
            for entry, blocks in zip(entries, data.flatten(0, 1)[: sum(counts)].split(counts)):
                entry.terms = [blocks]

    def _mean(self, terms: Tensor, bits: int) -> Tensor:
        total = codec.decode(terms[0], bits, self._dtype)
        for term in terms[1:]:
            total += codec.decode(term, bits, self._dtype)
        return total if len(terms) == 1 else total.mul_(1 / len(terms))
