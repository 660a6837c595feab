"""One site's side of the protocol, on the training thread: what it offers, what it asks for, and when it waits."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future

import msgspec
from msgspec.structs import replace

from .follower import Follower
from .pace import LEAST_PATIENCE
from .proposer import Proposer, require_newest
from .ranks import Ranks, Waits
from .records import Commit, Report, Slot, Wish, Word, word_key
from .replica import Replica
from .transfers import OwnOffer, Transfers

WORD_SECONDS = 15.0


class Site:
    """Every method is collective in the site."""

    def __init__(self, name: str, ranks: Ranks, replica: Replica, least_delay: int) -> None:
        self.name, self._ranks, self._pace, self._replica = name, ranks, ranks.pace, replica
        self._parts, self._least_delay = replica.parts, least_delay
        self._transfers = Transfers(ranks, replica)
        self.follower = Follower(name, ranks, replica, self._transfers)
        self._proposer = Proposer(name, ranks, replica, lambda: self.follower.log)
        self.steps = 0
        """The run's, of which a site that is slow or late leaves some out."""
        self.report = Report()
        self.stream: int | None = None
        self._ticket: Future[None] | None = None
        self._has_synchronized = False
        self._one_word_at_a_time = asyncio.Lock()

    @property
    def process(self) -> int:
        return self._transfers.process

    def join(self, start: Commit | None, steps: int) -> Waits[None]:
        """Catch up from `start`, or else from the snapshots, and be admitted. `steps` are those of a checkpoint."""
        self._pace.note("the run's weights")
        if self._ranks.is_first:
            self._ranks.start(self._send_words())
        yield from self.follower.begin(start)
        if self._ranks.is_first:
            self._ranks.start(self._proposer.run())
        yield from self._be_admitted(None, "its admission")
        self.follower.has_inherited_delta = False
        # The syncs that were under way at a checkpoint were never decided, and the next step offers them again.
        run_steps = self.follower.landed.step
        self.steps = steps if 0 < steps - run_steps <= self._parts else run_steps

    def declare_stream(self, stream: int) -> Waits[None]:
        yield from self._be_admitted(Wish(stream=stream), "its share of the data")

    def advance(self, last_step: float = math.inf) -> Waits[None]:
        """After a step, offer for it, and land what is due. A site that has fallen behind jumps to the run's step.

        It jumps once. If it followed the run for as long as it waited, it might never get back to its work.
        """
        follower, has_jumped, self._has_synchronized = self.follower, False, False
        self.steps += self.steps < last_step
        self._pace.note(purpose := "the other sites' offers")
        delay, ahead, is_far_slower = self._ranks.gather(self._timing())[0]
        follower.log.prefetch = max(follower.log.prefetch, delay + 1)

        def is_due(commit: Commit) -> bool:
            steps = self.steps if has_jumped else max(self.steps, follower.known.step_of_others(self.name))
            return not (follower.is_current and follower.is_whole) or commit.step <= steps - delay

        while True:
            yield from self._land_arrivals(is_due, purpose)
            has_jumped &= follower.is_current
            if follower.is_whole and (follower.is_nearly_level or has_jumped):
                reached = follower.landed if has_jumped else follower.known
                self.steps, has_jumped = max(self.steps, reached.step_of_others(self.name)), True
                last = int(min(self.steps + ahead, last_step))
                for step in range(follower.known.step + 1, min(last, follower.landed.step + self._parts) + 1):
                    self._offer(Slot(False, step))
                self._ask(Wish(last if is_far_slower else None, False, self.stream))
                has_more = follower.next_commit is not None and is_due(follower.next_commit)
                if follower.landed.step >= self.steps - delay and not has_more:
                    return
            yield

    def finish(self) -> Waits[bool]:
        """Take part in an average of the whole model. Return False if that has come about without this site."""
        follower, offers = self.follower, self._transfers.open
        wish = Wish(max([follower.known.step, *(slot.number for slot in offers)]), True, self.stream)
        yield from self._be_admitted(wish, "the last syncs", lambda: not offers)
        slot = Slot(True, follower.landed.averages)
        if not follower.landed.is_level:
            self._offer(slot)
        self._pace.note(purpose := "the other sites to synchronize")
        while offers or not follower.is_whole:
            yield
            if follower.known.averages == slot.number:
                self._ask(wish)
            yield from self._land_arrivals(lambda commit: bool(offers) or not follower.is_whole, purpose)
        self.steps, self._has_synchronized = max(self.steps, follower.landed.step), True
        yield from self._ranks.run_on_first(self._send_word, "")
        return follower.landed.slot == slot and self.process in dict(follower.landed.weights)

    def _timing(self) -> tuple[int, int, bool]:
        """Return a sync's delay, for how many steps ahead to offer, and whether others must not wait for more.

        A slow site offers now for the steps that faster ones will take while it takes its next.
        """
        members = self.follower.known.members
        delay = min(max(self._least_delay, self._pace.delay(members)), self._parts)
        slowness, fastest_step = self._pace.slowness(each for each in members if each.site != self.name)
        if slowness == 1:
            return delay, 0, False
        ahead = min(math.ceil(slowness) + delay, self._parts)
        return min(delay, self._parts - ahead), ahead, (slowness - ahead) * fastest_step > LEAST_PATIENCE / 2

    def _land_arrivals(self, is_due: Callable[[Commit], bool], purpose: str) -> Waits[None]:
        yield from self.follower.land_arrivals(is_due)
        catching_up = f"its link to catch up with the run, from step {self.follower.landed.step:,}"
        self._pace.waiting_for = purpose if self.follower.is_nearly_level else catching_up
        require_newest(self.name, self.process, self.follower.known.member(self.name))

    def _is_known_as(self, commit: Commit, wish: Wish) -> bool:
        member = commit.member(self.name)
        return member is not None and member.process == self.process and member.is_present and member.wish == wish

    def _ask(self, wish: Wish) -> None:
        """Take a ticket, unless the log has this site as it wishes. Once it is admitted, the others wait for it."""
        known, is_taking_one = self.follower.known, self._ticket is not None and not self._ticket.done()
        if not self._ranks.is_first or is_taking_one or self._proposer.last_ticket > known.tickets:
            return
        if self.follower.is_nearly_level and not self._is_known_as(known, wish):
            self._ticket = self._ranks.start(self._proposer.take_ticket(wish, self.report))

    def _be_admitted(self, wish: Wish | None, purpose: str, also: Callable[[], bool] = lambda: True) -> Waits[None]:
        """With no wish, the site keeps the stream that the log has for its name: a resumed one would not show it."""

        def wanted() -> Wish:
            namesake = self.follower.known.member(self.name)
            return wish or Wish(stream=namesake.wish.stream if namesake else None)

        def is_done() -> bool:
            return self.follower.is_whole and self._is_known_as(self.follower.landed, wanted()) and also()

        self._pace.note(purpose)
        while True:
            self._transfers.process = self.process or self._ranks.gather(self._proposer.process)[0]
            yield from self._land_arrivals(lambda commit: not is_done(), purpose)
            if is_done():
                self.stream = wanted().stream
                return
            self._ask(wanted())
            yield

    def _offer(self, slot: Slot) -> None:
        if slot in self._transfers.open:
            return
        manifest, chunks, buffers = self._replica.offer(slot)
        # A sync's part has had the same syncs at every site, and an average comes after the same averages.
        version = self.follower.landed.step if slot.is_average else self.follower.landed.averages
        manifest = replace(manifest, version=version, report=self.report)
        self._transfers.open[slot] = OwnOffer(manifest, chunks)
        new_buffers = b"" if manifest.buffers == self.follower.known.buffers else buffers

        async def send(offer: OwnOffer) -> None:
            if await self._transfers.send(slot, offer, new_buffers):
                self._proposer.offers.setdefault(slot, {})[self.process] = manifest

        self._ranks.start(send(OwnOffer(manifest, dict(chunks))))

    async def _send_words(self) -> None:
        while True:
            await self._send_word()
            await asyncio.sleep(WORD_SECONDS)

    async def _send_word(self) -> None:
        async with self._one_word_at_a_time:
            await self._ranks.store.write(word_key(self.name), msgspec.json.encode(self._word()))

    def _word(self) -> Word:
        if self._has_synchronized:
            return Word(self.name, f"synchronized at step {self.steps:,}")
        if waiting_for := self._pace.waiting_for:
            return Word(self.name, f"waiting for {waiting_for}", self.follower.pin)
        is_idle = self._pace.clock() - self._pace.since > WORD_SECONDS + 4 * self.report.step
        return Word(self.name, "idle" if is_idle else "training")
