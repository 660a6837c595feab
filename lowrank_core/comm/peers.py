"""Ranks that exchange tensors in host memory, over Gloo connections of lowrank's own.

The timeout counts a peer's silence, and never the length of a transfer: large tensors go in pieces, and every piece
that arrives or leaves is a sign of life.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from lowrank_core.errors import LostPeer, explain_failure
from lowrank_core.log import logger

from .collectives import world_rank

PIECE_BYTES = 1 << 20
FIRST_WARNING_SECONDS = 60.0
"""A silent peer is reported after this long, and again whenever the silence has doubled."""
WATCH_SECONDS = 0.5
NEVER = timedelta(days=365)
"""Gloo's own timeout would count from the start of a wait."""
UNUSED_TAG = 2**31 - 1


@dataclass(eq=False)
class _Wait:
    purpose: str
    since: float
    peer: int = 0
    warnings: int = 0


class Peers:
    """With no arguments, this rank is alone. Threads may use it at once, each with a tag of its own."""

    def __init__(
        self, backend: Any = None, names: Sequence[str] = ("this rank",), position: int = 0, timeout: float = 0.0
    ) -> None:
        self._backend, self._names = backend, names
        self.size, self.position = len(names), position
        self.timeout = self.default_timeout = timeout
        """The seconds for which a peer may be silent."""
        self._waits: list[_Wait] = []
        self._heard_at = [0.0] * self.size
        self._timed_out: str | None = None
        if backend is not None:
            threading.Thread(target=self._watch, name="lowrank-timeout", daemon=True).start()

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], purpose: str, tag: int = 0) -> None:
        """Send and receive contiguous tensors, by the position of the peer. `purpose` is for messages to the user.

        Gloo sends only once the peer has said that it is ready. On a slow link that word would wait behind the data,
        and the two directions would take turns. So the receives are posted first.
        """
        if not outgoing and not incoming:
            return
        wait, posted = _Wait(purpose, time.monotonic()), []
        self._waits.append(wait)
        try:
            for post, tensors in ((self._backend.recv, incoming), (self._backend.send, outgoing)):
                for wait.peer, tensor in tensors.items():
                    posted += [(n, wait.peer, post([piece], wait.peer, tag)) for n, piece in enumerate(_pieces(tensor))]
            for _, wait.peer, work in sorted(posted, key=lambda each: each[0]):
                work.wait(NEVER)
                self._heard_at[wait.peer] = time.monotonic()
        except RuntimeError as error:
            if self._timed_out is not None:
                raise LostPeer(self._timed_out) from None
            raise explain_failure(error, world_rank(), self._names[wait.peer], purpose) from error
        finally:
            self._waits.remove(wait)

    def all_gather(self, part: Tensor, purpose: str) -> Tensor:
        """(...) on each rank -> (ranks, ...), in one hop."""
        parts = part.expand(self.size, *part.shape).clone(memory_format=torch.contiguous_format)
        others = {peer: parts[peer] for peer in range(self.size) if peer != self.position}
        self.swap(dict.fromkeys(others, parts[self.position]), others, purpose)
        return parts

    def gather_lists(self, part: Tensor, purpose: str) -> list[Any]:
        """Return every rank's `part` as Python's numbers."""
        return self.all_gather(part, purpose).numpy().tolist()

    def gather_numbers(self, number: int, purpose: str) -> list[int]:
        return self.gather_lists(torch.tensor(number, dtype=torch.int64, device="cpu"), purpose)

    def barrier(self, purpose: str) -> None:
        self.gather_numbers(0, purpose)

    def _watch(self) -> None:
        while self._timed_out is None:
            time.sleep(WATCH_SECONDS)
            if waits := list(self._waits):
                self._look_at(max(waits, key=self._silence))

    def _silence(self, wait: _Wait) -> float:
        return time.monotonic() - max(wait.since, self._heard_at[wait.peer])

    def _look_at(self, wait: _Wait) -> None:
        silence, peer = self._silence(wait), wait.peer
        report = f"{self._names[peer]} has been silent for {silence:.0f} s, in {wait.purpose}"
        if silence > self.timeout:
            self._timed_out = (
                f"Rank {world_rank()} lost a peer: {report}. Its log will show whether it is stuck or cut off. Restart "
                "from the last checkpoint. If it was only busy, raise 'link_timeout' and the process group's timeout."
            )
            # When a wait runs out, Gloo closes all connections of the group, and that wakes every other wait.
            with suppress(RuntimeError):
                self._backend.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))
        elif silence > FIRST_WARNING_SECONDS * 2**wait.warnings:
            wait.warnings += 1
            logger.warning("Rank %d is waiting: %s. It gives up at %g s.", world_rank(), report, self.timeout)


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).view(torch.uint8).split(PIECE_BYTES) if tensor.numel() else ()
