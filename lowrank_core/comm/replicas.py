"""Finds out from checksums whether replicas agree, so that only what differs has to be copied."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowrank_core.devices import tactics_for

from .collectives import broadcast
from .peers import Peers
from .topology import Topology

_RUN = 1 << 18
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGEST_TEMPORARY = 1 << 25


def checksum(tensor: Tensor) -> Tensor:
    """Integer arithmetic on the bits, so that every kind of device gets the same sum. It depends on the order."""
    bits = tensor.detach().reshape(-1).view(INTEGERS[tensor.element_size()])
    odd = torch.arange(1, 2 * min(len(bits), _RUN) + 1, 2, device=tensor.device)
    whole_runs, rest = bits.split([len(bits) - len(bits) % _RUN, len(bits) % _RUN])
    total = (rest * odd[: len(rest)]).sum()
    if not len(whole_runs):
        return total
    runs_at_once = max(1, min(tactics_for(tensor.device).block_elements, _LARGEST_TEMPORARY) // _RUN)
    sums = [(runs * odd).sum(1) for runs in whole_runs.view(-1, _RUN).split(runs_at_once)]
    return total + 1_000_003 * checksum(torch.cat(sums))


def fingerprint(tensor: Tensor) -> Tensor:
    """Return up to 64 sums of the tensor's bits, in one kernel. Scaling, masking or negating it changes them."""
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    size = flat.element_size()
    is_aligned = flat.nbytes % 8 == 0 and flat.storage_offset() * size % 8 == 0 and flat.stride() == (1,)
    words = flat.view(torch.int64 if is_aligned else INTEGERS[size])
    runs = math.gcd(len(words), 64)
    return words.reshape(runs, len(words) // runs).sum(1)


def find_differing(
    tensors: Sequence[Tensor], peers: Peers, device: torch.device, purpose: str
) -> tuple[list[Tensor], int]:
    """Return the tensors that are not the same on all of `peers`, and the bytes that a rank sent to find out."""
    if peers.size == 1 or not tensors:
        return [], 0
    sums = torch.stack([checksum(tensor).to(device) for tensor in tensors]).cpu()
    if len(set(peers.gather_numbers(int(checksum(sums)), purpose))) == 1:
        return [], 8 * (peers.size - 1)
    everyones = peers.all_gather(sums, purpose)
    differences = (everyones != everyones[0]).any(0).tolist()
    return [tensor for tensor, differs in zip(tensors, differences) if differs], sums.nbytes * (peers.size - 1)


def reconcile_in_node(tensors: Sequence[Tensor], topology: Topology, device: torch.device) -> None:
    """Make `tensors` equal to those of the node's first rank. Collective in the node."""
    differing, _ = find_differing(tensors, topology.neighbours, device, "the comparison of weights inside the node")
    for tensor in differing:
        assert topology.fast is not None
        with as_bytes(tensor, device) as flat:
            broadcast(flat, topology.fast)


@contextmanager
def as_bytes(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Give the tensor's bytes on `device`, to change in place. They are a copy only if they have to be."""
    original = tensor.detach()
    contiguous = original.to(device).contiguous()
    yield contiguous.view(-1).view(torch.uint8)
    if contiguous is not original:
        original.copy_(contiguous)
