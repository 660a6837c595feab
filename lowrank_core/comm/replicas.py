"""Finds out from checksums whether replicas agree, and copies from the first node only what differs."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lowrank_core.devices import tactics_for

from .collectives import Group, all_gather, collective_device

_RUN = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGEST_TEMPORARY = 1 << 25


def checksum(tensor: Tensor) -> Tensor:
    """Integer arithmetic on the bits, so that every kind of device gets the same sum. It depends on the order."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    odd = torch.arange(1, 2 * min(len(bits), _RUN) + 1, 2, device=tensor.device)
    whole_runs, rest = bits.split([len(bits) - len(bits) % _RUN, len(bits) % _RUN])
    total = (rest * odd[: len(rest)]).sum()
    if not len(whole_runs):
        return total
    runs_at_once = max(1, min(tactics_for(tensor.device).block_elements, _LARGEST_TEMPORARY) // _RUN)
    sums = [(runs * odd).sum(1) for runs in whole_runs.view(-1, _RUN).split(runs_at_once)]
    return total + 1_000_003 * checksum(torch.cat(sums))


@torch.no_grad()
def reconcile(tensors: Sequence[Tensor], group: Group, source: int = 0) -> tuple[int, int]:
    """Make `tensors` equal to those of the group's `source`. Returns how many differed, and the bytes a rank sent."""
    if group is None or not tensors:
        return 0, 0
    device, others = collective_device(), group.size() - 1
    sums = torch.stack([checksum(tensor).to(device) for tensor in tensors])
    overall = all_gather(checksum(sums)[None], group)
    if bool((overall == overall[0]).all()):
        return 0, 8 * others
    everyone = all_gather(sums, group)
    differing = [tensor for tensor, differs in zip(tensors, (everyone != everyone[0]).any(0).tolist()) if differs]
    for tensor in differing:
        copy = tensor.detach().to(device).contiguous()
        dist.broadcast(copy.view(-1).view(torch.uint8), dist.get_global_rank(group, source), group=group)
        tensor.copy_(copy)
    return len(differing), others * (sums.nbytes + sum(tensor.nbytes for tensor in differing) // group.size())
