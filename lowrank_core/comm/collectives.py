"""Collectives that behave alike on Gloo and NCCL, and that do nothing in a group of one (`None`)."""

import json
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from lowrank_core.spans import ceil_div, pad_to

Group = dist.ProcessGroup | None


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> Group:
    return dist.group.WORLD if world_size() > 1 else None


def size(group: Group) -> int:
    return 1 if group is None else group.size()


def position(group: Group) -> int:
    return 0 if group is None else group.rank()


def collective_device() -> torch.device:
    """Where a tensor must be for the default process group to send it."""
    backend = str(dist.get_backend()) if dist.is_initialized() else "gloo"
    accelerator = torch.accelerator.current_accelerator()
    if "gloo" in backend or accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def all_gather(part: Tensor, group: Group) -> Tensor:
    """(...) on each rank -> (ranks, ...)."""
    if group is None:
        return part[None]
    parts = part.new_empty(group.size(), *part.shape)
    dist.all_gather(list(parts), part.contiguous(), group=group)
    return parts


def share_rows(matrices: Tensor, group: Group) -> Tensor:
    """(b, m, r), the same on each rank -> this rank's even share of the rows, with zeros where they run out."""
    count = ceil_div(matrices.shape[1], size(group))
    return pad_to(matrices[:, position(group) * count :][:, :count].mT, count).mT


def gather_rows(share: Tensor, rows: int, group: Group) -> Tensor:
    """Undoes `share_rows`."""
    return all_gather(share, group).transpose(0, 1).flatten(1, 2)[:, :rows].contiguous()


def reduce_scatter(parts: Tensor, group: Group) -> Tensor:
    """(ranks, ...) on each rank -> the sum of everyone's part for this rank.

    Built on all-to-all: Gloo's own reduce-scatter sends twice as much.
    """
    if group is None:
        return parts[0]
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return received.sum(0)


class Trade:
    """An all-to-all that runs in the background: row k of `outgoing` is for rank k. In a pair, a lone row is for the
    other rank.

    Gloo sends only once the peer has said that it is ready, and its own all-to-all says so after sending. On a slow
    link that word waits behind the data, and the two directions take turns. So on CPU the receives are posted first.
    """

    POINT_TO_POINT = ("cpu",)
    _unfinished: ClassVar[set["Trade"]] = set()
    """Gloo's connection stalls if the tensors of a transfer are freed."""

    def __init__(self, outgoing: Tensor, group: dist.ProcessGroup) -> None:
        me, ranks, lone = group.rank(), group.size(), len(outgoing) < group.size()
        self._incoming = incoming = torch.empty_like(outgoing)
        if outgoing.device.type not in self.POINT_TO_POINT:
            rows = [me, 1 - me] if lone else None
            self._works = [dist.all_to_all_single(incoming, outgoing, rows, rows, group=group, async_op=True)]
            return
        peers = {peer % ranks: 0 if lone else peer % ranks for peer in range(me + 1, me + ranks)}
        self._works = [dist.irecv(incoming[row], group=group, group_src=peer) for peer, row in peers.items()]
        self._works += [dist.isend(outgoing[row], group=group, group_dst=peer) for peer, row in peers.items()]
        self._unfinished.add(self)
        if not lone:
            incoming[me] = outgoing[me]

    def wait(self) -> Tensor:
        """The rows that came."""
        while self._works:
            self._works.pop().wait()
        self._unfinished.discard(self)
        return self._incoming


def gather_json(value: Any) -> list[Any]:
    """Every rank's value. JSON rather than `all_gather_object`, which would unpickle what peers send."""
    text, group, device = json.dumps(value).encode(), world(), collective_device()
    if group is None:
        return [json.loads(text)]
    longest = int(all_gather(torch.tensor([len(text)], device=device), group).max())
    mine = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8).to(device)
    return [json.loads(bytes(row)) for row in all_gather(mine, group).tolist()]
