"""What a site's training and its network side share. It is used only on the network side's event loop."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from . import timing
from .channel import Payload
from .log import Head, Log, Offer
from .payloads import Payloads


class State(NamedTuple):
    """The shared weights and the outer momentum at a place in the log."""

    head: Head
    payload: Payload


class Desk:
    def __init__(self, site: str, run: float | None, head: Head, payloads: Payloads) -> None:
        self.site, self.run, self.payloads = site, run, payloads
        self.log = Log(head)
        self.landed = head.entries
        """The entries that training has taken."""
        self.clock = head.step
        """The step that the fastest site is at."""
        self.offers: dict[str, Offer] = {}
        """This site's, until they are settled."""
        self.is_finishing = False
        """Whether this site is in a last average, and so takes no steps."""
        self.is_level = False
        """Whether it has all that a hub has released."""
        self.state_to_adopt: State | None = None
        self.state_to_give: State | None = None
        self.state_is_wanted = False
        self.sent = {"deltas": 0, "control": 0}
        self.notes: list[str] = []
        """For the user."""
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self, seconds: float | None = None) -> None:
        """Waits for `notify`, or for a short time."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timing.POLL / 2 if seconds is None else seconds)

    def release(self, entries: int) -> None:
        log = self.log
        while log.released < min(entries, log.held.entries):
            log.released += 1
            entry = log.entry(log.released)
            settled = {*entry.verdict.accepted, *entry.verdict.outliers}
            self.offers = {
                key: offer
                for key, offer in self.offers.items()
                if key not in settled and (offer.slot.is_last or offer.slot.number > entry.head.step)
            }
            self.notify()

    def adopt(self, state: State) -> None:
        self.log, self.landed, self.state_to_adopt, self.offers = Log(state.head), state.head.entries, state, {}

    def trim(self, needed_after: int) -> None:
        """Replaying more than the state's bytes would save nothing."""
        self.log.trim(self.payloads.state_bytes, min(needed_after, self.landed))

    def count_sent(self, payload: int, framing: int) -> None:
        self.sent["deltas"] += payload
        self.sent["control"] += framing
