"""The site that writes the log: it collects offers, averages them, and releases an entry once the others hold it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from . import timing
from .averager import Averager
from .channel import Channel, Header, Pings, until_one_ends
from .desk import Desk, State
from .election import Card
from .log import Entry, Head, Offer, Slot


@dataclass
class _Follower:
    channel: Channel
    sent: int
    """The entries that it has been sent, or had before."""
    held: int = -1
    released: int = -1
    is_finishing: bool = False


class Hub:
    def __init__(self, desk: Desk, timeout: float, cards: Sequence[Card], confirmed_at: float) -> None:
        """`timeout` is how long one site may hold the others back."""
        self._desk, self._timeout, self._confirmed_at = desk, timeout, confirmed_at
        self._followers: dict[str, _Follower] = {}
        self._expected = {card.id for card in cards}
        """The sites that a sync waits for."""
        self._voters = {card.id for card in cards if card.id != desk.site and card.held >= desk.log.released}
        """Those that must hold an entry before it is released, because any of them may be the next hub."""
        self._offers: dict[Slot, dict[str, Offer]] = {}
        self._opened_at: dict[Slot, float] = {}
        self._averager = Averager(desk.payloads)
        self._own_seen: set[str] = set()
        self._unreleased_since = time.monotonic()
        self._diverged: set[str] = set()
        self._waiting_for_state = 0

    @property
    def has_told_all(self) -> bool:
        """Whether every site that is level knows of all that is released."""
        level = [follower for site, follower in self._followers.items() if site in self._voters]
        return all(follower.released >= self._desk.log.released for follower in level)

    def confirm(self, cards: Sequence[Card], asked_at: float, term: int) -> None:
        """A quorum has this site as its hub. Only that can say that another site is no longer to be waited for."""
        self._confirmed_at, log = asked_at, self._desk.log
        present = {card.id for card in cards}
        cut_off = {card.id for card in cards if card.is_cut_off and card.term == term} - self._followers.keys()
        for site in (self._expected | self._voters | self._followers.keys()) - present | cut_off:
            self._voters.discard(site)
            self._disconnect(site)
        if log.released < log.held.entries and asked_at - self._unreleased_since > self._timeout:
            for site in [site for site in self._voters if self._held_by(site) <= log.released]:
                self._voters.remove(site)
                self._leave_out(site)
        self._desk.notify()

    async def run(self) -> None:
        desk = self._desk
        try:
            while True:
                desk.is_level = True
                for offer in [offer for key, offer in desk.offers.items() if key not in self._own_seen]:
                    self._take(offer)
                self._own_seen = set(desk.offers)
                has_lease = time.monotonic() - self._confirmed_at < timing.LEASE
                if has_lease:
                    self._release()
                if has_lease and (slot := self._slot_that_is_due()):
                    await self._close(slot)
                else:
                    await desk.change()
        finally:
            desk.state_is_wanted, desk.state_to_give = False, None
            for site in list(self._followers):
                self._disconnect(site)

    async def serve(self, channel: Channel) -> None:
        """One other site, for as long as its connection lasts."""
        hello, _ = await channel.receive(lambda header: 0)
        site, head = hello["site"], Head(*hello["head"])
        can_replay = self._desk.log.head(head.entries) == head and site not in self._diverged
        self._disconnect(site)
        follower = self._followers[site] = _Follower(channel, head.entries if can_replay else self._desk.landed)
        if can_replay:
            self._expected.add(site)
        else:
            self._voters.discard(site)
        self._diverged.discard(site)
        try:
            await until_one_ends(self._listen(site, follower), self._tell(follower, can_replay))
        finally:
            if self._followers.get(site) is follower:
                self._disconnect(site)

    def _disconnect(self, site: str) -> None:
        if follower := self._followers.pop(site, None):
            follower.channel.close()
        self._expected.discard(site)
        self._desk.notify()

    def _leave_out(self, site: str) -> None:
        if site in self._expected:
            self._expected.remove(site)
            name = site.rpartition("/")[0]
            self._desk.notes.append(
                f"The site {name!r} has held the others back for {self._timeout:g} s ('site_timeout'). Syncs go on "
                "without it until it has caught up."
            )

    async def _listen(self, site: str, follower: _Follower) -> None:
        desk = self._desk

        def size_of(header: Header) -> int:
            return desk.payloads.size(Slot(*header["offer"]["slot"])) if "offer" in header else 0

        while True:
            header, payload = await follower.channel.receive(size_of)
            follower.held, follower.released = int(header["held"]), int(header["released"])
            follower.is_finishing = bool(header["is_finishing"])
            if follower.held >= desk.log.released:
                self._voters.add(site)
            if "offer" in header:
                self._take(Offer.read(header["offer"] | {"site": site}, payload))
            desk.notify()

    async def _tell(self, follower: _Follower, can_replay: bool) -> None:
        desk, pings = self._desk, Pings()
        if not can_replay:
            state = await self._state(follower.channel)
            follower.sent = state.head.entries
            await follower.channel.send(self._status() | {"state": state.head}, state.payload)
            del state
        while True:
            status = self._status() | {"is_level": follower.sent >= desk.log.released}
            if follower.sent < desk.log.held.entries:
                entry = desk.log.entry(follower.sent + 1)
                await follower.channel.send(status | {"entry": entry.header}, entry.payload)
                follower.sent += 1
            elif pings.is_due(status):
                await follower.channel.send(status)
            else:
                await desk.change()

    async def _state(self, channel: Channel) -> State:
        """Training copies it at the end of its next step."""
        desk, pings = self._desk, Pings()
        self._waiting_for_state += 1
        try:
            while desk.state_to_give is None or desk.state_to_give.head.entries < desk.log.base.entries:
                desk.state_is_wanted = True
                desk.notify()
                if pings.is_due(None):
                    await channel.send({})
                await asyncio.sleep(timing.POLL / 10)
            return desk.state_to_give
        finally:
            self._waiting_for_state -= 1
            if not self._waiting_for_state:
                desk.state_is_wanted, desk.state_to_give = False, None

    def _status(self) -> Header:
        return {"run": self._desk.run, "released": self._desk.log.released, "clock": self._desk.clock}

    def _take(self, offer: Offer) -> None:
        """One that comes too late stays in its site's weights. After a change of hub, one may come twice."""
        desk = self._desk
        self._expected.add(offer.site)
        desk.clock = max(desk.clock, int(offer.clock))
        if offer.slot.is_last:
            verdicts = (entry.verdict for entry in desk.log.entries)
            is_open = all(offer.id not in (*verdict.accepted, *verdict.outliers) for verdict in verdicts)
        else:
            is_open = 0 < offer.slot.number - desk.log.held.step <= desk.payloads.parts
        if is_open:
            self._offers.setdefault(offer.slot, {})[offer.site] = offer
            self._opened_at.setdefault(offer.slot, time.monotonic())

    def _slot_that_is_due(self) -> Slot | None:
        desk = self._desk
        steps = sorted(slot for slot in self._offers if not slot.is_last)
        for slot in (*steps[:1], *sorted(slot for slot in self._offers if slot.is_last)):
            missing = {site for site in self._expected if slot.is_last or not self._is_finishing(site)}
            missing -= self._offers[slot].keys()
            if missing and time.monotonic() - self._opened_at[slot] < self._timeout:
                continue
            for site in missing:
                self._leave_out(site)
            # A step that nobody has an offer for gets an empty entry.
            return slot if slot.is_last else Slot(False, desk.log.held.step + 1)
        return None

    def _is_finishing(self, site: str) -> bool:
        if site == self._desk.site:
            return self._desk.is_finishing
        return site in self._followers and self._followers[site].is_finishing

    async def _close(self, slot: Slot) -> None:
        desk, offers = self._desk, self._offers.pop(slot, {})
        self._opened_at.pop(slot, None)
        for site in _diverged(offers, offers.get(desk.site)):
            del offers[site]
            self._diverged.add(site)
            self._disconnect(site)
            desk.notes.append(
                f"The shared weights of the site {site.rpartition('/')[0]!r} differed, and are sent again."
            )
        head, entries = desk.log.held, list(desk.log.entries) if slot.is_last else []

        def write() -> Entry:
            return Entry.after(head, *self._averager.average(slot, list(offers.values()), entries))

        entry = await asyncio.to_thread(write)
        if desk.log.released == head.entries:
            self._unreleased_since = time.monotonic()
        desk.log.append(entry)
        if not slot.is_last:
            self._offers.pop(slot, None)  # What came while it was being averaged is too late.
        self._opened_at = {each: at for each, at in self._opened_at.items() if each in self._offers}
        desk.trim(min((follower.sent for follower in self._followers.values()), default=desk.landed))
        desk.notify()

    def _release(self) -> None:
        log = self._desk.log
        held_by_all = min([log.held.entries, *map(self._held_by, self._voters)])
        if held_by_all > log.released:
            self._unreleased_since = time.monotonic()
            self._desk.release(held_by_all)

    def _held_by(self, site: str) -> int:
        return self._followers[site].held if site in self._followers else -1


def _diverged(offers: dict[str, Offer], own: Offer | None) -> list[str]:
    """The sites whose shared weights are not the hub's after the same entries."""
    if own is None or own.version is None:
        return []
    return [
        site for site, offer in offers.items() if offer.version == own.version and offer.fingerprint != own.fingerprint
    ]
