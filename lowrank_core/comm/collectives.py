"""Collectives among the devices of a node. They behave alike on Gloo and NCCL, and do nothing in a group of one."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lowrank_core.errors import explaining_failures

Group = dist.ProcessGroup | None
"""`None` is a group of one."""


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


def can_carry(group: Group, device: torch.device) -> bool:
    return group is None or f"{device.type}:" in dist.get_backend_config(group)


def over_gloo(group: Group, device: torch.device) -> bool:
    """Gloo works in host memory and holds up its caller. NCCL only queues work on a stream."""
    return group is not None and (device.type == "cpu" or f"{device.type}:gloo" in dist.get_backend_config(group))


def _sendable(tensor: Tensor, group: Group) -> Tensor:
    is_staged = tensor.device.type != "cpu" and over_gloo(group, tensor.device)
    return (tensor.cpu() if is_staged else tensor).contiguous()


def all_gather(part: Tensor, group: Group) -> Tensor:
    """(...) on each rank -> (ranks, ...)."""
    if group is None:
        return part[None]
    parts = part.new_empty(group.size(), *part.shape)
    all_gather_into(parts.view(-1), part.reshape(-1), group)
    return parts


def all_gather_into(whole: Tensor, part: Tensor, group: dist.ProcessGroup) -> None:
    """Both are flat. `part` may be this rank's own part of `whole`."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Renamed in torch 2.13.
    outgoing = _sendable(part, group)
    incoming = whole if outgoing.device == whole.device else outgoing.new_empty(whole.shape)
    with explaining_failures(world_rank()):
        gather(incoming, outgoing, group=group)
    if incoming is not whole:
        whole.copy_(incoming)


def reduce_scatter(parts: Tensor, group: Group, mean: bool = False) -> Tensor:
    """(ranks, ...) on each rank -> the sum, or the mean, of everyone's part for this rank. Uses up `parts`."""
    if group is None:
        return parts[0]
    if over_gloo(group, parts.device):  # Its own reduce-scatter sends twice as much as an all-to-all.
        sizes = [parts[0].numel()] * len(parts)
        terms = parts.div_(len(parts)) if mean else parts
        return all_to_all(terms.reshape(-1), sizes, sizes, group).view(parts.shape).sum(0)
    reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # Renamed in torch 2.13.
    total = parts.new_empty(parts.shape[1:])
    with explaining_failures(world_rank()):
        reduce(total.view(-1), parts.reshape(-1), dist.ReduceOp.AVG if mean else dist.ReduceOp.SUM, group=group)
    return total


def all_to_all(flat: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """`sent[k]` elements go to rank k, and `received[k]` come from it."""
    outgoing = _sendable(flat, group)
    incoming = outgoing.new_empty(sum(received))
    with explaining_failures(world_rank()):
        dist.all_to_all_single(incoming, outgoing, list(received), list(sent), group=group)
    return incoming.to(flat.device)


def broadcast(flat: Tensor, group: dist.ProcessGroup) -> None:
    """Overwrite a contiguous tensor with that of the group's first rank."""
    staged = _sendable(flat, group)
    with explaining_failures(world_rank()):
        dist.broadcast(staged, group=group, group_src=0)
    if staged is not flat:
        flat.copy_(staged)
