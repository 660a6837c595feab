"""All that crosses between nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_core.devices import has_streams
from lowrank_core.spans import Span, ceil_div

from . import codec
from .background import Background
from .collectives import Group, over_gloo, position, size, swap
from .message import Encoded, Message, Reply, Rounding
from .replicas import reconcile
from .stopwatch import Stopwatch

CHANNELS = 4
"""The most messages that are under way at once."""
LARGEST_TEAM = 16
"""More nodes than this average in stages, so that a rank has few connections."""
TAGS_A_CHANNEL = 64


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


class Link(ABC):
    """Joins this rank to its counterpart on every other node."""

    nodes: int
    node: int
    waits: Stopwatch

    @abstractmethod
    def start(self, message: Message, channel: int) -> Callable[[], None]:
        """Begin to average `message`, and give what waits for its reply. Those under way have different channels."""

    @abstractmethod
    def wait(self) -> None:
        """Afterwards, every message that was started has its reply."""

    @abstractmethod
    def reconcile(self, tensors: Sequence[Tensor]) -> tuple[int, int]:
        """Make `tensors` equal to the first node's. Returns how many differed, and the bytes that a rank sent."""


class ProcessGroupLink(Link):
    """Among the fixed members of a process group."""

    def __init__(self, group: Group, device: torch.device, dtype: torch.dtype, channels: int = CHANNELS) -> None:
        self.nodes, self.node = size(group), position(group)
        self._group, self._dtype = group, dtype
        self._background = Background(device, threads=channels if over_gloo(group, device) else 0)
        self.waits = Stopwatch()
        is_queued = has_streams(device) and not over_gloo(group, device)
        self._timed = partial(self.waits.on_stream, device) if is_queued else self.waits.on_host
        self._teams, stride = [], 1
        for members in team_sizes(self.nodes):
            first = self.node - self.node // stride % members * stride
            self._teams.append(range(first, first + members * stride, stride))
            stride *= members

    def start(self, message: Message, channel: int) -> Callable[[], None]:
        job = partial(self._exchange, message, message.encoded(), channel * TAGS_A_CHANNEL)
        submitted = self._background.submit(job)

        def wait() -> None:
            with self._timed():
                self._background.wait_for(submitted)

        return wait

    def wait(self) -> None:
        with self._timed():
            self._background.wait()

    def reconcile(self, tensors: Sequence[Tensor]) -> tuple[int, int]:
        return reconcile(tensors, self._group)

    def _exchange(self, message: Message, own: Encoded, tag: int) -> None:
        if self.nodes == 1:
            message.reply = Reply(message.header)
        elif self.nodes == 2:
            message.reply = self._swap_whole(message.header, own, tag)
        else:
            message.reply = self._average(message.header, own, self._teams, tag)

    def _swap_whole(self, header: Tensor, own: Encoded, tag: int) -> Reply:
        """Two nodes need one hop."""
        assert self._group is not None
        other = 1 - self.node
        outgoing = torch.cat([header.view(torch.uint8), *(blocks.flatten() for blocks in own.values())])
        arrived = swap({other: outgoing}, self._group, tag)[other]
        theirs = _unpack(arrived[None, header.nbytes :], {bits: len(blocks) for bits, blocks in own.items()})
        largest = torch.maximum(header, arrived[: header.nbytes].view(header.dtype))
        return Reply(largest, theirs={bits: blocks[0] for bits, blocks in theirs.items()})

    def _average(self, header: Tensor, own: Encoded, teams: Sequence[range], tag: int) -> Reply:
        """Each member of the first team averages a part, with the later teams, and sends it to all: a ring's bytes."""
        team, later_teams = teams[0], teams[1:]
        part_blocks = {bits: ceil_div(len(blocks), len(team)) for bits, blocks in own.items()}
        parts = [_cut(blocks, len(team)) for blocks in own.values()]
        headers = header.view(torch.uint8).expand(len(team), -1)
        arrived = self._all_to_all(torch.cat([headers, *parts], 1), team, tag)
        header = arrived[:, : header.nbytes].contiguous().view(header.dtype).amax(0)

        part, roundings = {}, []
        for bits, terms in _unpack(arrived[:, header.nbytes :], part_blocks).items():
            mean = codec.decode(terms, bits, self._dtype).mean(0)
            part[bits] = codec.encode(mean, bits)
            roundings.append(Rounding(bits, Span(0, len(mean)), mean - codec.decode(part[bits], bits, self._dtype)))
        if later_teams:
            later = self._average(header, part, later_teams, tag + 2)
            assert later.mean is not None
            header, part = later.header, later.mean
            roundings += later.roundings
        if not own:
            return Reply(header, mean={})

        outgoing = torch.cat([blocks.flatten() for blocks in part.values()])
        arrived = self._all_to_all(outgoing.expand(len(team), -1), team, tag + 1)
        means = {bits: blocks.flatten(0, 1)[: len(own[bits])] for bits, blocks in _unpack(arrived, part_blocks).items()}
        for index, (bits, blocks, values) in enumerate(roundings):
            first = team.index(self.node) * part_blocks[bits]
            roundings[index] = Rounding(bits, Span(first + blocks.start, first + blocks.stop), values.mul_(len(team)))
        return Reply(header, mean=means, roundings=roundings)

    def _all_to_all(self, rows: Tensor, team: range, tag: int) -> Tensor:
        """Row k goes to member k, and comes from it."""
        assert self._group is not None
        arrived = swap({member: row for member, row in zip(team, rows) if member != self.node}, self._group, tag)
        return torch.stack([arrived.get(member, row) for member, row in zip(team, rows)])


def _cut(blocks: Tensor, parts: int) -> Tensor:
    """(blocks, bytes) -> (parts, bytes of a part), padded with zeros."""
    missing = -len(blocks) % parts
    return (F.pad(blocks, (0, 0, 0, missing)) if missing else blocks).reshape(parts, -1)


def _unpack(rows: Tensor, blocks: dict[int, int]) -> Encoded:
    """(senders, bytes) -> for each number of bits, (senders, blocks, bytes)."""
    shapes = {bits: (count, codec.block_bytes(bits)) for bits, count in blocks.items()}
    parts = rows.split([count * width for count, width in shapes.values()], 1) if shapes else ()
    return {bits: part.unflatten(1, shape) for (bits, shape), part in zip(shapes.items(), parts)}
