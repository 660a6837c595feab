"""The small objects of a store, and their keys. They are JSON, and docs/internals/formats.md describes them."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch
from msgspec import Struct

from lowrank_core.planning.payloads import MOST_SITES_IN_ONE_HOP, Payload
from lowrank_core.planning.syncs import Fragment, whole


class Slot(NamedTuple):
    """An occasion for offers: the sync after a step of the run, or one of its averages of the whole model."""

    is_average: bool
    number: int

    def parts(self, count: int) -> range:
        index = (self.number - 1) % count
        return range(count) if self.is_average else range(index, index + 1)

    def key(self, part: int, writer: int | str, chunk: int | str = "manifest") -> str:
        return f"offers/{part}/{'average' if self.is_average else 'step'}-{self.number}-{writer}-{chunk}"


class Report(Struct, frozen=True):
    """What a site has measured of itself. Times are in seconds, and are 0 until they are known."""

    step: float = 0.0
    slow_step: float = 0.0
    """The upper quartile of its steps."""
    transfer: float = 0.0
    """What its link adds to a sync, beyond the store's latency."""
    tokens_a_step: float = 0.0
    batches: tuple[int, ...] = ()
    """Checksums of its first few batches, and of its last few."""


class Wish(Struct, frozen=True):
    """What a site asks of the others."""

    until: int | None = None
    """It offers nothing for the steps after this one."""
    is_synchronizing: bool = False
    stream: int | None = None
    """A checksum of the start of its data, if that is a stream which it shares out with other sites."""


class Member(Struct, frozen=True):
    """A site as the log knows it. A *ticket* is one of these, by which a site asks to be known so."""

    site: str
    process: int
    """The number of its process's first ticket. Of two processes with one name, the later counts."""
    nonce: str
    wish: Wish
    report: Report
    is_present: bool = True
    """It is False once a sync has gone on without the site, until its next ticket."""
    tokens: float = 0.0
    """Those behind all of its offers that have counted."""
    step: int = 0
    """The last one whose sync it has taken part in."""

    def is_due(self, slot: Slot) -> bool:
        return self.is_present and (slot.is_average or self.wish.until is None or slot.number <= self.wish.until)


class Offer(Struct, frozen=True):
    """The manifest of a site's delta. It is written after the chunks, and is void in any slot but its own."""

    tokens: float
    norm: float
    limit: float
    """The most that the site's optimizer can have made of that norm."""
    fingerprint: int
    """It is taken of the site's shared weights, and is equal at all sites that give the same `version`."""
    version: int = 0
    buffers: str = ""
    report: Report = Report()


class Commit(Struct, frozen=True):
    """One decision, with all that a site must know to go on from it. It has no slot if it only admits tickets."""

    number: int
    previous: str
    step: int
    buffers: str
    """The key of the model's buffers."""
    averages: int = 0
    is_level: bool = False
    """Whether no sync has followed the last average."""
    tickets: int = 0
    members: tuple[Member, ...] = ()
    """Every name that the run has seen, in the order of their coming."""
    slot: Slot | None = None
    weights: tuple[tuple[int, float], ...] = ()
    """The processes whose offers count, each with its weight, in the order of the sum."""
    norm: float = 0.0
    """The mean delta's is at most this."""
    outliers: tuple[int, ...] = ()
    replicas_differ: bool = False
    digest: str = ""
    """The reader fills it in, from the stored bytes."""

    def member(self, site: str) -> Member | None:
        return next((member for member in self.members if member.site == site), None)

    def step_of_others(self, site: str) -> int:
        """Return how far the others have brought the run. A slow site offers for steps that it has yet to take."""
        return max((member.step for member in self.members if member.site != site), default=0)

    @property
    def has_second_hop(self) -> bool:
        return len(self.weights) > MOST_SITES_IN_ONE_HOP

    def averager(self, chunk: int) -> int:
        """Return the process that averages a chunk for all. Its weight is large enough to take on the rounding."""
        average_weight = sum(weight for _, weight in self.weights) / len(self.weights)
        large = [process for process, weight in self.weights if weight >= average_weight / 2]
        return large[(self.number + chunk) % len(large)]


class Word(Struct):
    """What a site last said of itself. This is the only object that is ever overwritten."""

    site: str
    doing: str
    pin: int | None = None
    """It is catching up from this commit, and needs what follows."""


def payload_of(parts: Sequence[Sequence[Fragment]], dtype: torch.dtype, slot: Slot | None, part: int) -> Payload:
    """A slot of `None` stands for a snapshot."""
    if slot is None:
        return Payload.of_snapshot(parts[part], dtype)
    if slot.is_average:
        return Payload.of_sync(whole(parts[part]), 0)
    return Payload.of_sync(parts[part], (slot.number - 1) // len(parts))


def read_commit(stored: bytes) -> Commit:
    return msgspec.structs.replace(msgspec.json.decode(stored, type=Commit), digest=digest(stored))


def commit_key(number: int) -> str:
    return f"commits/{number}"


def word_key(site: str) -> str:
    return f"words/{digest(site.encode())}"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
