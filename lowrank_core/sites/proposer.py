"""A site's part in deciding: it takes tickets, looks for offers, and tries to create the next commit.

Whoever creates a commit first has decided. So timing changes who is in a sync, and never whether sites agree.
"""

import asyncio
import secrets
from collections.abc import Callable

import msgspec

from lowrank_core.errors import LowRankError

from . import decisions
from .log import Log
from .ranks import Ranks
from .records import Commit, Member, Offer, Report, Slot, Wish, commit_key, read_commit
from .replica import Replica

TICKET_POLL, STEPS_AT_ONCE = 1.0, 4
LEAST_TURN, MOST_TURNS = 0.25, 4
"""Contended creates are slow, so members try one after another, with at least these seconds between them."""


def require_newest(site: str, process: int, member: Member | None) -> None:
    if member is not None and member.site == site and 0 < process < member.process:
        raise LowRankError(
            f"Another job has since joined the run as the site {site!r}, and has taken this one's place. If both are "
            "to train, give each a 'site' of its own."
        )


class Proposer:
    """It runs on a site's first rank."""

    def __init__(self, site: str, ranks: Ranks, replica: Replica, log: Callable[[], Log]) -> None:
        self._site, self._store, self._pace, self._log = site, ranks.store, ranks.pace, log
        self._parts, self._syncs_an_average, self._nonce = replica.parts, replica.syncs_an_average, secrets.token_hex(8)
        self.process = self.last_ticket = 0
        self.offers: dict[Slot, dict[int, Offer]] = {}
        """Those that have been seen, for the slots that are not decided yet."""
        self._tickets: dict[int, Member] = {}
        self._tickets_read_at = 0.0
        self._slots: tuple[Slot, ...] = ()
        self._held_up = self._complete_for = 0.0
        """For how long the training thread has waited for those slots, and one of them could have been decided."""

    async def take_ticket(self, wish: Wish, report: Report) -> None:
        """A process reads all tickets before its own, so it can never come back after a later one of its name."""
        head = self._log().head
        require_newest(self._site, self.process, head.member(self._site))
        number = max(head.tickets, self.last_ticket)
        while True:
            number += 1
            own = Member(self._site, self.process or number, self._nonce, wish, report)
            stored = await self._store.create(f"tickets/{number}", msgspec.json.encode(own))
            self._tickets[number] = ticket = msgspec.json.decode(stored, type=Member)
            if ticket.nonce == self._nonce:
                self.process, self.last_ticket = own.process, number
                return
            require_newest(self._site, self.process, ticket)

    async def run(self) -> None:
        """Looking goes on while a commit is being created, so that a commit takes one request and not two."""
        creating = asyncio.create_task(self._create())
        try:
            while True:
                began = self._pace.clock()
                await self._look()
                if creating.done():
                    creating.result()
                    creating = asyncio.create_task(self._create())
                await self._pace.pause()
                # A long silence was the store's or this process's own, and does not count against the others.
                self._count_wait(min(self._pace.clock() - began, 1.0 + 4 * self._store.latency))
        finally:
            creating.cancel()

    def _count_wait(self, seconds: float) -> None:
        draft = self._draft()
        if any(self.process in self.offers.get(slot, ()) for slot in self._slots):
            self._held_up += seconds if self._pace.waiting_for else 0.0
            self._complete_for += seconds if self._ready_slot(draft) else 0.0

    def _draft(self) -> Commit:
        """Return the next commit, without its sync. If the run has got on since the last call, waits begin anew."""
        head, tickets = self._log().head, list[Member]()
        if self._slots != decisions.next_slots(head):
            self._slots, self._held_up, self._complete_for = decisions.next_slots(head), 0.0, 0.0
        while ticket := self._tickets.get(head.tickets + len(tickets) + 1):
            tickets.append(ticket)
        return decisions.admit(head, tickets)

    def _turn(self, draft: Commit) -> float:
        """Return the seconds for which to leave the next commit to the members that came earlier."""
        _, slot = decisions.next_slots(draft)
        active = [each.process for each in draft.members if each.is_due(slot)]
        active = active or [each.process for each in draft.members if each.is_present]
        place = active.index(self.process) if self.process in active else len(active)
        return min(place, MOST_TURNS) * max(LEAST_TURN, 3 * self._store.latency)

    async def _look(self) -> None:
        draft = self._draft()
        average, step = decisions.next_slots(draft)
        self._tickets = {number: each for number, each in self._tickets.items() if number > self._log().head.tickets}
        for slot in [slot for slot in self.offers if slot.number < (average if slot.is_average else step).number]:
            del self.offers[slot]
        if not self.offers or self._held_up < self._turn(draft):
            return
        wanted = [(average, each) for each in draft.members if each.is_present and each.wish.is_synchronizing]
        steps = sorted(slot for slot in self.offers if not slot.is_average)[:STEPS_AT_ONCE]
        wanted += [(slot, each) for slot in steps for each in draft.members if each.is_due(slot)]
        unseen = [(slot, each.process) for slot, each in wanted if each.process not in self.offers.get(slot, ())]
        await asyncio.gather(self._read_tickets(draft), *(self._read_offer(*each) for each in unseen))

    async def _read_tickets(self, draft: Commit) -> None:
        if self._pace.clock() - self._tickets_read_at < (LEAST_TURN if self._held_up else TICKET_POLL):
            return
        self._tickets_read_at, number = self._pace.clock(), draft.tickets + 1
        if stored := await self._store.read(f"tickets/{number}"):
            self._tickets[number], self._tickets_read_at = msgspec.json.decode(stored, type=Member), 0.0

    async def _read_offer(self, slot: Slot, process: int) -> None:
        stored = await self._store.read(slot.key(slot.parts(self._parts)[0], process))
        if stored is not None:
            self.offers.setdefault(slot, {})[process] = msgspec.json.decode(stored, type=Offer)

    def _ready_slot(self, draft: Commit) -> Slot | None:
        for slot in decisions.next_slots(draft):
            offers = self.offers.get(slot, {})
            if not any(each.is_present and each.process in offers for each in draft.members):
                continue
            absent = decisions.absent(draft, slot, offers, self._parts)
            has_offered = self.process in offers
            if all(has_offered and self._held_up > self._patience(slot, member) for member in absent):
                return slot
        return None

    def _patience(self, slot: Slot, member: Member) -> float:
        if not slot.is_average:
            return self._pace.patience(member)
        return self._pace.patience(member, self._syncs_an_average if member.wish.is_synchronizing else 1.0, steps=1.0)

    async def _create(self) -> None:
        while True:
            log, draft = self._log(), self._draft()
            slot = self._ready_slot(draft)
            if slot is not None and self._complete_for >= self._turn(draft):
                draft = decisions.decide(draft, slot, self.offers[slot], self._parts)
            elif log.head.tickets >= self.last_ticket or log.is_behind:
                return
            stored = await self._store.create(commit_key(draft.number), msgspec.json.encode(draft))
            log.add(read_commit(stored))
