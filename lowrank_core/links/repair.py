"""Copies tensors that differ from one node to all others. That may be a whole model, over a slow link.

The bytes go in pieces, down a chain of the nodes, so each sends them once and needs little host memory. The ranks of a
node keep in step, so none of them goes on to a collective of the devices while another is still copying.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lowrank_core.comm.peers import Peers
from lowrank_core.comm.replicas import as_bytes, find_differing, reconcile_in_node
from lowrank_core.comm.topology import Topology
from lowrank_core.devices import host_buffer
from lowrank_core.log import logger

PIECE_BYTES = 1 << 23
PROGRESS_SECONDS = 10.0


def reconcile(
    tensors: Sequence[Tensor], topology: Topology, device: torch.device, purpose: str, source: int = 0
) -> tuple[int, int]:
    """Make `tensors` equal to those on the node `source`. Return how many differed, and the bytes that a rank sent.

    Every rank calls this, each with tensors of its own.
    """
    neighbours, counterparts = topology.neighbours, topology.counterparts
    if counterparts.size == 1:
        return 0, 0
    differing, sent = find_differing(tensors, counterparts, device, purpose)
    own_bytes = sum(tensor.nbytes for tensor in differing)
    if total := sum(neighbours.gather_numbers(own_bytes, purpose)):
        progress = _Progress(purpose, source, total, is_shown=neighbours.position == 0 and total > PIECE_BYTES)
        with ExitStack() as stack:
            flats = [stack.enter_context(as_bytes(tensor, tensor.device)) for tensor in differing]
            copied = _pass_down_the_chain(_pieces(flats), counterparts, source, device, purpose)
            while in_this_round := sum(neighbours.gather_numbers(next(copied, 0), purpose)):
                progress.add(in_this_round)
        counterparts.barrier(purpose)
    return len(differing), sent + own_bytes * (counterparts.size - 1) // counterparts.size


def reconcile_buffers(buffers: Sequence[Tensor], topology: Topology, device: torch.device) -> None:
    """Make tensors that every rank holds whole equal to rank 0's. They cross the link once. Collective."""
    reconcile(buffers if topology.local_rank == 0 else [], topology, device, "the start-up check of buffers")
    reconcile_in_node(buffers, topology, device)


def _pieces(flats: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Cut large tensors and join small ones, since every piece costs a round trip."""
    piece: list[Tensor] = []
    room = PIECE_BYTES
    for run in (run for flat in flats for run in flat.split(PIECE_BYTES)):
        if len(run) > room:
            yield piece
            piece, room = [], PIECE_BYTES
        piece.append(run)
        room -= len(run)
    if piece:
        yield piece


def _pass_down_the_chain(
    pieces: Iterator[list[Tensor]], nodes: Peers, source: int, device: torch.device, purpose: str
) -> Iterator[int]:
    """Yield the bytes of each piece once this node has it. A node passes one piece on while it receives the next."""
    before, after = (nodes.position - 1) % nodes.size, (nodes.position + 1) % nodes.size
    to_pass_on: dict[int, Tensor] = {}
    for runs in pieces:
        buffer = host_buffer([sum(map(len, runs))], device)
        places = buffer.split([len(run) for run in runs])
        if nodes.position == source:
            for place, run in zip(places, runs):
                place.copy_(run)
            nodes.swap({after: buffer}, {}, purpose)
        else:
            nodes.swap(to_pass_on, {before: buffer}, purpose)
            for place, run in zip(places, runs):
                run.copy_(place)
            to_pass_on = {} if after == source else {after: buffer}
        yield len(buffer)
    nodes.swap(to_pass_on, {}, purpose)


class _Progress:
    def __init__(self, purpose: str, source: int, total: int, is_shown: bool) -> None:
        self._total, self._is_shown, self._copied = total, is_shown, 0
        self._began = self._shown_at = time.monotonic()
        if is_shown:
            logger.info("lowrank is copying %.0f MB from node %d, which differed in %s.", total / 1e6, source, purpose)

    def add(self, copied: int) -> None:
        self._copied += copied
        now = time.monotonic()
        if self._is_shown and now - self._shown_at >= PROGRESS_SECONDS:
            self._shown_at, share = now, self._copied / self._total
            seconds_left = (now - self._began) * (1 / share - 1)
            logger.info("lowrank has copied %.0f%% of that, and needs about %.0f s more.", 100 * share, seconds_left)
