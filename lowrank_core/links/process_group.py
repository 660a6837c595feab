"""The link among the fixed nodes of one job. It goes over Gloo on every kind of device.

A thread for each channel copies encoded bytes to pinned host memory, sends them, and copies back what arrives. The mean
is decoded, taken and encoded on the device, on a stream that never waits for the network. So NCCL's watchdog does not
count a slow transfer, and a device-wide synchronize does not wait for one.
"""

import time
from collections.abc import Sequence
from concurrent import futures
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_core.codecs.codec import Codec
from lowrank_core.comm.background import Background
from lowrank_core.comm.topology import Topology
from lowrank_core.devices import download, host_buffer, used_on_this_stream
from lowrank_core.errors import LostPeer
from lowrank_core.log import phase
from lowrank_core.spans import Span, ceil_div

from .gauge import Reading
from .link import CHANNELS, Link, Transfer
from .message import SIGNS, Encoded, Message, Reply, Rounding

LARGEST_TEAM = 16
"""More nodes than this average in stages, so that a rank has few connections."""
TAGS_A_CHANNEL = 64
HEARTBEAT_SECONDS = 5.0
PROBES = 3


def sent_per_byte(nodes: int) -> float:
    """Bytes that a node sends for each byte of its message: what a ring all-reduce sends."""
    return 2 * (nodes - 1) / nodes


def team_sizes(nodes: int) -> list[int]:
    """Factors of `nodes`, one for each stage. Only a prime exceeds LARGEST_TEAM."""
    if nodes == 1:
        return []
    divisors = [divisor for divisor in range(2, nodes + 1) if nodes % divisor == 0]
    team = max((divisor for divisor in divisors if divisor <= LARGEST_TEAM), default=divisors[0])
    return [team, *team_sizes(nodes // team)]


def hops(nodes: int) -> int:
    """How often a message's data crosses the link before all nodes have the mean."""
    return 1 if nodes == 2 else 2 * len(team_sizes(nodes))


class ProcessGroupLink(Link):
    def __init__(self, topology: Topology, device: torch.device, dtype: torch.dtype, channels: int = CHANNELS) -> None:
        """A lone node needs no channels: it then answers each message at once."""
        super().__init__(topology, device, dtype, channels)
        self._background = Background(device, threads=channels)
        self._teams, stride = [], 1
        for members in team_sizes(self.nodes):
            first = self.node - self.node // stride % members * stride
            self._teams.append(range(first, first + members * stride, stride))
            stride *= members

    def start(self, message: Message, channel: int) -> Transfer:
        own, unrounded = message.encoded(), message.take_unrounded()
        exchange = partial(self._exchange, message, own, unrounded, self.gauge.own, channel * TAGS_A_CHANNEL)
        return self._background.submit(exchange)

    def measure_latency(self) -> None:
        """A hop takes at least as long as a swap of one number with the same nodes."""
        if self.nodes == 1:
            return
        times, numbers = [], torch.zeros(len(self._teams[0]), 1, dtype=torch.uint8, device="cpu")
        for _ in range(PROBES):
            began = time.perf_counter()
            self._all_to_all("the start-up check of the link", numbers, self._teams[0], tag=0)
            times.append(time.perf_counter() - began)
        self.gauge.latency = hops(self.nodes) * min(times)

    def wait(self, transfer: Transfer | None = None) -> None:
        with phase("wait for nodes"), self.waits.running():
            if transfer is None:
                self._background.wait()
            else:
                self._background.wait_for(transfer)

    def wait_as_node(self, transfer: Transfer) -> None:
        neighbours = self._topology.neighbours
        if neighbours.size > 1 and self.nodes > 1:
            with phase("wait for nodes"), self.waits.running():
                try:
                    # The ranks that still wait say so now and then, and their neighbours never take them for lost.
                    while not all(neighbours.gather_numbers(self._has_ended(transfer), "the wait for the other nodes")):
                        pass
                except LostPeer:
                    self._has_ended(transfer)  # A neighbour may only have given up on the link a moment sooner.
                    raise
        self.wait(transfer)

    def _has_ended(self, transfer: Transfer) -> bool:
        """Wait for one heartbeat at most. Raise what the transfer has failed with."""
        if not futures.wait([transfer], min(HEARTBEAT_SECONDS, self._topology.counterparts.timeout / 4)).done:
            return False
        self._background.wait_for(transfer)
        return True

    def _exchange(self, message: Message, own: Encoded, unrounded: Tensor | None, reading: Reading, tag: int) -> None:
        if self._device.type != "cpu":
            self.waits.restart()  # The host runs ahead, and until now it was waiting for its own device.
        with phase("exchange"):
            header = download(message.header)
            if self.nodes == 1:
                message.reply = Reply(header, range(1), self.node)
                return
            with self.gauge.transferring():
                extended = torch.cat([header, header.new_tensor(reading.as_header())])
                if self.nodes == 2:
                    reply = self._swap_whole(message, extended, own, tag)
                else:
                    reply = self._average(message, extended, own, unrounded, self._teams, tag)
            reply.header, numbers = reply.header.split([len(header), len(reading)])
            reply.reading = Reading.from_header(numbers.numpy().tolist())
            message.reply = reply

    def _swap_whole(self, message: Message, header: Tensor, own: Encoded, tag: int) -> Reply:
        """Two nodes need one hop."""
        outgoing = self._to_host(header, [blocks.view(1, -1) for blocks in own.values()], rows=1)
        arrived, other = host_buffer(outgoing.shape, self._device), 1 - self.node
        self._topology.counterparts.swap({other: outgoing}, {other: arrived}, message.name, tag)
        counts = {bits: len(blocks) for bits, blocks in own.items()}
        their_header, theirs = self._to_device(arrived, header, counts, message.codec)
        largest = torch.maximum(header, their_header)
        return Reply(largest, range(2), self.node, theirs={bits: blocks[0] for bits, blocks in theirs.items()})

    def _average(
        self, message: Message, header: Tensor, own: Encoded, unrounded: Tensor | None, teams: Sequence[range], tag: int
    ) -> Reply:
        """Each member of the first team averages a part, with the later teams, and sends it to all: a ring's bytes.

        A member's own term of its part never crosses the link, so for signs it takes that from `unrounded`. The term
        holds what the member has rounded off earlier means, which is too large for a sign.
        """
        team, later_teams, name, codec = teams[0], teams[1:], message.name, message.codec
        part_blocks = {bits: ceil_div(len(blocks), len(team)) for bits, blocks in own.items()}
        outgoing = self._to_host(header, [_cut(blocks, len(team)) for blocks in own.values()], len(team))
        header, all_terms = self._to_device(self._all_to_all(name, outgoing, team, tag), header, part_blocks, codec)

        part, roundings, me, unrounded_part = {}, [], team.index(self.node), None
        for bits, terms in all_terms.items():
            decoded = codec.decode(terms, bits, self._dtype)
            mean = better_mean = decoded.mean(0)
            if bits == SIGNS and unrounded is not None:
                own_term = used_on_this_stream(unrounded)[me * len(mean) : (me + 1) * len(mean)]
                decoded[me, : len(own_term)] = own_term
                unrounded_part = better_mean = decoded.mean(0)
            del decoded
            part[bits] = codec.encode(better_mean, bits)
            roundings.append(Rounding(bits, Span(0, len(mean)), mean - codec.decode(part[bits], bits, self._dtype)))
        if later_teams:
            later = self._average(message, header, part, unrounded_part, later_teams, tag + 2)
            assert later.mean is not None
            header, part = later.header, later.mean
            roundings += later.roundings
        if not own:
            return Reply(header, range(self.nodes), self.node, mean={})

        outgoing = download(torch.cat([blocks.flatten() for blocks in part.values()]))
        arrived = self._all_to_all(name, outgoing.expand(len(team), -1), team, tag + 1)
        parts = _unpack(arrived.to(self._device, non_blocking=True), part_blocks, codec)
        means = {bits: blocks.flatten(0, 1)[: len(own[bits])] for bits, blocks in parts.items()}
        for index, (bits, blocks, values) in enumerate(roundings):
            first = me * part_blocks[bits]
            roundings[index] = Rounding(bits, Span(first + blocks.start, first + blocks.stop), values.mul_(len(team)))
        return Reply(header, range(self.nodes), self.node, mean=means, roundings=roundings)

    def _to_host(self, header: Tensor, sections: Sequence[Tensor], rows: int) -> Tensor:
        """Return (rows, bytes) in host memory: in each row the header, and then that row of every section."""
        room_for_headers = torch.empty(rows, header.nbytes, dtype=torch.uint8, device=self._device)
        outgoing = download(torch.cat([room_for_headers, *sections], 1))
        outgoing[:, : header.nbytes] = header.view(torch.uint8)
        return outgoing

    def _to_device(
        self, arrived: Tensor, like_header: Tensor, blocks: dict[int, int], codec: Codec
    ) -> tuple[Tensor, Encoded]:
        """Undo `_to_host`. Return the largest of the headers, and the sections as `_unpack` gives them."""
        headers = arrived[:, : like_header.nbytes].flatten().view(like_header.dtype).view(len(arrived), -1)
        sections = arrived.to(self._device, non_blocking=True)[:, like_header.nbytes :]
        return headers.amax(0), _unpack(sections, blocks, codec)

    def _all_to_all(self, name: str, rows: Tensor, team: range, tag: int) -> Tensor:
        """Row k goes to member k, and comes from it. Both are in host memory."""
        arrived, me = host_buffer(rows.shape, self._device), team.index(self.node)
        arrived[me] = rows[me]
        others = [(index, member) for index, member in enumerate(team) if index != me]
        outgoing, incoming = ({member: each[index] for index, member in others} for each in (rows, arrived))
        self._topology.counterparts.swap(outgoing, incoming, name, tag)
        return arrived


def _cut(blocks: Tensor, parts: int) -> Tensor:
    """(blocks, bytes) -> (parts, bytes of a part), padded with zeros."""
    missing = -len(blocks) % parts
    return (F.pad(blocks, (0, 0, 0, missing)) if missing else blocks).reshape(parts, -1)


def _unpack(rows: Tensor, blocks: dict[int, int], codec: Codec) -> Encoded:
    """(senders, bytes) -> for each number of bits, (senders, blocks, bytes)."""
    shapes = {bits: (count, codec.block_bytes(bits)) for bits, count in blocks.items()}
    parts = rows.split([count * width for count, width in shapes.values()], 1) if shapes else ()
    return {bits: part.unflatten(1, shape) for (bits, shape), part in zip(shapes.items(), parts)}
