"""The run's log. The shared weights are what its entries make of the first ones, so sites that have it agree."""

import hashlib
import json
from collections import deque
from dataclasses import asdict, dataclass
from typing import NamedTuple

from .channel import Header, Payload


class Slot(NamedTuple):
    """What an entry is for: the sync after a step of the run, or one part of a last average."""

    is_last: bool
    number: int


class Head(NamedTuple):
    """A place in the log."""

    entries: int
    step: int
    """The last that has had its sync."""
    chain: str
    """A digest of all entries so far."""


@dataclass(frozen=True)
class Offer:
    """One site's delta for a slot."""

    id: str
    site: str
    slot: Slot
    tokens: float
    since: int
    """The entries that had landed when this delta began."""
    norm: float
    limit: float
    """The most that the site's optimizer can have made of that norm."""
    version: int | None
    """The entry that last changed this part of the shared weights, if the site knows."""
    fingerprint: int
    """Of that part."""
    clock: int
    """The step of the run that the site is at."""
    payload: Payload

    @property
    def header(self) -> Header:
        return {name: value for name, value in vars(self).items() if name != "payload"}

    @classmethod
    def read(cls, header: Header, payload: Payload) -> "Offer":
        fields: Header = header | {"slot": Slot(*header["slot"]), "payload": payload}
        return cls(**fields)


@dataclass(frozen=True)
class Verdict:
    slot: Slot
    accepted: list[str]
    """The offers that are in the mean."""
    outliers: list[str]
    tokens: float
    """That the accepted offers have come from."""
    corrects: int | None
    """The entry of the last average that they came too late for, if any."""


@dataclass(frozen=True)
class Entry:
    head: Head
    """After it."""
    verdict: Verdict
    payload: Payload
    """The mean; or nothing, if no offer was accepted."""

    @property
    def header(self) -> Header:
        return {"head": self.head, "verdict": asdict(self.verdict)}

    @classmethod
    def read(cls, header: Header, payload: Payload) -> "Entry":
        verdict: Header = header["verdict"] | {"slot": Slot(*header["verdict"]["slot"])}
        return cls(Head(*header["head"]), Verdict(**verdict), payload)

    @classmethod
    def after(cls, head: Head, verdict: Verdict, payload: Payload) -> "Entry":
        chain = hashlib.sha256(json.dumps([head.chain, asdict(verdict)]).encode())
        chain.update(payload)
        step = head.step if verdict.slot.is_last else verdict.slot.number
        return cls(Head(head.entries + 1, step, chain.hexdigest()[:32]), verdict, payload)


class Log:
    """The latest entries. One is *held* once it has arrived, and may land only once it is *released*."""

    def __init__(self, base: Head) -> None:
        self.base, self.released = base, base.entries
        self.entries: deque[Entry] = deque()
        self._bytes = 0

    @property
    def held(self) -> Head:
        return self.entries[-1].head if self.entries else self.base

    def entry(self, number: int) -> Entry:
        """Counted from 1."""
        return self.entries[number - self.base.entries - 1]

    def head(self, entries: int) -> Head | None:
        if not self.base.entries <= entries <= self.held.entries:
            return None
        return self.base if entries == self.base.entries else self.entry(entries).head

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self._bytes += len(entry.payload)

    def drop_unreleased(self) -> None:
        while self.held.entries > self.released:
            self._bytes -= len(self.entries.pop().payload)

    def trim(self, most_bytes: int, needed_after: int) -> None:
        while self._bytes > most_bytes and self.base.entries < needed_after:
            oldest = self.entries.popleft()
            self.base, self._bytes = oldest.head, self._bytes - len(oldest.payload)
