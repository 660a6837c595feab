"""DDP gives every rank the first rank's buffers. Here only those that have ever changed are sent, with a message."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lowrank_core.comm.collectives import all_gather, broadcast
from lowrank_core.comm.replicas import fingerprint
from lowrank_core.layout.shard import Layout
from lowrank_core.links.link import Link
from lowrank_core.spans import ceil_div, pad_to

KEY, BITS = "buffers", 32
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
"""A buffer of any other dtype travels as one number for each of its bytes, which a mean keeps exact."""


class Buffers:
    def __init__(self, layout: Layout) -> None:
        self._current, self._topology, self._device = layout.broadcast_buffers, layout.topology, layout.device
        self._at_first = {name: fingerprint(buffer) for name, buffer in self._current().items()}
        self.names = list(self._at_first)
        self.changing: list[str] = []
        """Those that have changed on any rank with which this one votes."""

    def add_changing(self, names: Collection[str]) -> None:
        self.changing = [name for name in self.names if name in names or name in self.changing]

    def any_other_changed(self) -> Tensor | None:
        """Return, on the device, whether one that is not in `changing` has changed on this rank."""
        current, others = self._current(), [name for name in self.names if name not in self.changing]
        if not others:
            return None
        now = torch.cat([fingerprint(current[name]).to(self._device) for name in others])
        return (now != torch.cat([self._at_first[name].to(self._device) for name in others])).any()

    def changed(self) -> list[bool]:
        """Return for each of `names` whether it has changed on this rank. This waits for the device."""
        current = self._current()
        return [not torch.equal(fingerprint(current[name]), before) for name, before in self._at_first.items()]

    def wire_bytes(self, names: Sequence[str]) -> int:
        return BITS // 8 * sum(self._lengths(names))

    def read(self, names: Sequence[str]) -> Tensor:
        """Return this rank's values, end to end."""
        current = self._current()
        return torch.cat([_as_numbers(current[name]).to(self._device, torch.float32) for name in names])

    def term(self, values: Tensor, link: Link) -> Tensor:
        """Return a term that makes the mean this rank's share of the first rank's values. Collective in the node."""
        topology, first = self._topology, values.clone()
        if topology.fast is not None:
            broadcast(first, topology.fast)
        shares = pad_to(first, ceil_div(len(first), topology.node_size) * topology.node_size)
        share = shares.view(topology.node_size, -1)[topology.local_rank]
        return (share * link.nodes if link.node == 0 else torch.zeros_like(share))[None]

    def write(self, names: Sequence[str], sent: Tensor, mean: Tensor) -> None:
        """Take the first rank's values, plus what has changed here since `sent` was read. Collective in the node."""
        current, lengths = self._current(), self._lengths(names)
        first = all_gather(mean.flatten(), self._topology.fast).flatten()[: len(sent)]
        for name, before, theirs in zip(names, sent.split(lengths), first.split(lengths)):
            buffer = current[name].detach()
            before, theirs = _from_numbers(before, buffer), _from_numbers(theirs, buffer)
            since = theirs if buffer.dtype == torch.bool else theirs + (buffer - before)
            buffer.copy_(torch.where(buffer == before, theirs, since))

    def _lengths(self, names: Sequence[str]) -> list[int]:
        buffers = map(self._current().__getitem__, names)
        return [buffer.numel() if buffer.dtype in _FLOATS else buffer.nbytes for buffer in buffers]


def _as_numbers(buffer: Tensor) -> Tensor:
    flat = buffer.detach().reshape(-1)
    return flat if flat.dtype in _FLOATS else flat.view(torch.uint8)


def _from_numbers(numbers: Tensor, like: Tensor) -> Tensor:
    flat = numbers.to(like.dtype) if like.dtype in _FLOATS else numbers.round().to(torch.uint8).view(like.dtype)
    return flat.view(like.shape).to(like.device)
