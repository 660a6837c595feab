"""One site's side of the protocol, on the training thread: what it offers, what it lands, and when it waits.

Every method is collective in the site. `Replica` has the tensors, and `Log` and `Proposer` work in the background.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from lowrank_core.errors import LowRankError

from . import snapshots
from .log import Landing, Log
from .pace import LEAST_PATIENCE, Pace
from .proposer import Proposer, require_newest
from .ranks import Ranks, Waits
from .records import Commit, Member, Offer, Report, Slot, Wish, commit_key, read_commit
from .replica import Replica
from .store import Missing, Store
from .transfers import OwnOffer, Transfers

LOST_AFTER = 30.0
"""The seconds for which an object may be missing, although no snapshot replaces it."""


class Site:
    landed: Commit
    """The last commit that the shared weights have in them."""
    known: Commit
    """The last commit that all ranks have read."""

    def __init__(self, name: str, store: Store, pace: Pace, ranks: Ranks, replica: Replica, least_delay: int) -> None:
        self.name, self._store, self._pace, self._ranks, self._replica = name, store, pace, ranks, replica
        self._parts, self._least_delay = replica.parts, least_delay
        self.steps = 0
        self.report = Report()
        self.stream: int | None = None
        self._open: dict[Slot, OwnOffer] = {}
        self._transfers = Transfers(store, pace, replica, self._open)
        self._proposer = Proposer(name, store, pace, self._parts, replica.syncs_an_average)
        self._snapshots = snapshots.Writer(store, ranks, replica)
        self._as_of = [-1] * self._parts
        """For each part, the last commit that it is known to have in it."""
        self._following: list[Future[None]] = []
        self._ticket: Future[None] | None = None
        self._pin: int | None = 0
        self._is_current = self.has_joined = False
        self._missing: tuple[str, float] | None = None

    @property
    def process(self) -> int:
        return self._transfers.process

    def join(self, start: Commit | None, steps: int) -> Waits[None]:
        """Catch up and be admitted, from the commit that the shared weights are at, or else from the snapshots."""
        self._pace.note("the run's weights")
        if self._ranks.is_first:
            self._ranks.start(self._send_words())
        if start is None:
            yield from self._reload(range(self._parts))
        else:
            self._as_of = [start.number] * self._parts
            self._follow(start)
        yield from self._be_admitted(None, "the run's commits since its weights")
        self.has_joined = True
        # The syncs that were under way at a checkpoint were never decided, and the next step offers them again.
        self.steps = steps if 0 < steps - self.landed.step <= self._parts else self.landed.step

    def declare_stream(self, stream: int) -> Waits[None]:
        yield from self._be_admitted(Wish(stream=stream), "its share of the data")

    def advance(self, last_step: float = math.inf) -> Waits[None]:
        """After a step, offer for it, and land what is due. A site that has fallen behind jumps to the run's step."""
        self.steps += self.steps < last_step
        self._pace.note("the other sites' offers")
        delay, ahead, is_far_slower = self._ranks.gather(self._timing())[0]
        self._log.prefetch, has_jumped = max(self._log.prefetch, delay + 1), False

        def is_due(commit: Commit) -> bool:
            steps = self.steps if has_jumped else max(self.steps, self.known.step)
            return not (self._is_current and self._is_whole) or commit.step <= steps - delay

        while True:
            yield from self._land_arrivals(is_due)
            has_jumped &= self._is_current
            if self._is_whole and (self._is_nearly_level or has_jumped):
                self.steps, has_jumped = max(self.steps, (self.landed if has_jumped else self.known).step), True
                last = int(min(self.steps + ahead, last_step))
                for step in range(self.known.step + 1, min(last, self.landed.step + self._parts) + 1):
                    self._offer(Slot(False, step))
                self._ask(Wish(last if is_far_slower else None, False, self.stream))
                has_more = self.landed is not self.known and is_due(self._log.commits[self.landed.number + 1])
                if self.landed.step >= self.steps - delay and not has_more:
                    return
            yield

    def finish(self) -> Waits[bool]:
        """Take part in an average of the whole model. Return False if that has come about without this site."""
        wish = Wish(max([self.known.step, *(slot.number for slot in self._open)]), True, self.stream)
        yield from self._be_admitted(wish, "the last syncs", lambda: not self._open)
        slot = Slot(True, self.landed.averages)
        if not self.landed.is_level:
            self._offer(slot)
        self._pace.note("the other sites to synchronize")
        while self._open or not self._is_whole:
            yield
            if self.known.averages == slot.number:
                self._ask(wish)
            yield from self._land_arrivals(lambda commit: bool(self._open) or not self._is_whole)
        self.steps = max(self.steps, self.landed.step)
        return self.landed.slot == slot and self.process in dict(self.landed.weights)

    @property
    def _is_whole(self) -> bool:
        """Return whether all parts are at the same commit."""
        return self.landed.number >= max(self._as_of)

    @property
    def _is_nearly_level(self) -> bool:
        """Return whether the site could soon offer for the run's next step. Once it asks to, others wait for it."""
        return self._is_current and self.known.step - self.landed.step <= self._parts

    def _timing(self) -> tuple[int, int, bool]:
        """Return a sync's delay, for how many steps ahead to offer, and whether others must not wait for more.

        A slow site offers now for the steps that faster ones will take while it takes its next.
        """
        delay = min(max(self._least_delay, self._pace.delay(self.known.members)), self._parts)
        slowness, fastest_step = self._pace.slowness(each for each in self.known.members if each.site != self.name)
        if slowness == 1:
            return delay, 0, False
        ahead = min(math.ceil(slowness) + delay, self._parts)
        return min(delay, self._parts - ahead), ahead, (slowness - ahead) * fastest_step > LEAST_PATIENCE / 2

    def _is_known_as(self, member: Member | None, wish: Wish) -> bool:
        return member is not None and member.process == self.process and member.is_present and member.wish == wish

    def _ask(self, wish: Wish) -> None:
        """Take a ticket, unless the log has this site as it wishes, or has yet to admit its last ticket."""
        is_waiting = self._ticket is not None and not self._ticket.done()
        if not self._ranks.is_first or is_waiting or self._proposer.last_ticket > self.known.tickets:
            return
        if self._is_nearly_level and not self._is_known_as(self.known.member(self.name), wish):
            self._ticket = self._ranks.start(self._proposer.take_ticket(wish, self.report))

    def _be_admitted(self, wish: Wish | None, purpose: str, also: Callable[[], bool] = lambda: True) -> Waits[None]:
        """With no wish, the site keeps the stream that the log has for its name: a resumed one would not show it."""

        def wanted() -> Wish:
            namesake = self.known.member(self.name)
            return wish or Wish(stream=namesake.wish.stream if namesake else None)

        def is_done() -> bool:
            return self._is_whole and self._is_known_as(self.landed.member(self.name), wanted()) and also()

        self._pace.note(purpose)
        while True:
            yield from self._land_arrivals(lambda commit: not is_done())
            if is_done():
                self.stream = wanted().stream
                return
            self._ask(wanted())
            yield

    def _offer(self, slot: Slot) -> None:
        if slot in self._open:
            return
        manifest, chunks, buffers = self._replica.offer(slot)
        manifest = replace(manifest, averages=self.landed.averages, report=self.report)
        self._open[slot] = OwnOffer(manifest, chunks)
        self._ranks.start(self._send(slot, manifest, dict(chunks), buffers))

    async def _send(self, slot: Slot, manifest: Offer, chunks: dict[int, dict[int, bytes]], buffers: bytes) -> None:
        await self._transfers.send(slot, chunks)
        parts = slot.parts(self._parts)
        if self._ranks.is_first and await self._transfers.wait_for_other_ranks(slot, parts):
            if manifest.buffers not in ("", self.known.buffers):
                await self._store.write(manifest.buffers, buffers)
            await self._store.write(slot.key(parts[0], self.process), msgspec.json.encode(manifest))
            self._proposer.offers.setdefault(slot, {})[self.process] = manifest

    def _land_arrivals(self, is_due: Callable[[Commit], bool]) -> Waits[None]:
        """Agree on what all ranks have, and land it for as long as it is due. It waits only to load snapshots."""
        log = self._log
        arrived = list(takewhile(lambda each: each.has_arrived, list(log.landings)))
        sound = list(takewhile(lambda each: not each.error, arrived))
        error = arrived[len(sound)].error if len(sound) < len(arrived) else None
        own = [len(sound), log.head.number, not log.is_behind, self._snapshots.is_idle]
        views = self._ranks.gather([own, self._proposer.process, error and str(error)], error)
        count, known, self._is_current, is_idle = map(min, zip(*(view for view, _, _ in views)))
        self.known, self._transfers.process = log.commits[known], views[0][1]
        require_newest(self.name, self.process, self.known.member(self.name))
        self._pin = None if self._is_current and self.has_joined else self.landed.number
        for _ in range(count):
            if not is_due(log.landings[0].commit):
                break
            if self._land(landing := log.landings.popleft()) and landing.part is not None:
                yield from self._reload([landing.part])
                return
        if is_idle:
            self._snapshots.go_on(self._as_of)
        for key in (key for _, _, key in views if key):
            yield from self._reload((), key)
            return

    def _land(self, landing: Landing) -> bool:
        """Return whether the sites' shared weights of this part have turned out to differ."""
        commit, part, slot, weights = landing.commit, landing.part, landing.commit.slot, dict(landing.commit.weights)
        own = self._open.get(slot) if slot else None
        if slot is not None and part is not None:
            arrivals, sent = landing.download.result() if landing.download else {}, None
            chunks = own.chunks.pop(part, None) if own else None
            if chunks is not None and self.process in weights:
                sent = {index: [(each, 1.0)] for index, each in chunks.items()}
                for index, arrival in arrivals.items():
                    sent[index] += [(each, -weight / weights[self.process]) for each, weight in arrival.rounded_off]
            mean = {index: arrival.mean for index, arrival in arrivals.items()} if landing.is_needed else None
            if mean is not None or sent is not None:
                self._replica.land(slot, part, mean, sent)
            self._as_of[part] = max(self._as_of[part], commit.number)
            namesake = commit.member(self.name)
            if not self.has_joined and namesake is not None and namesake.process in weights:
                self._replica.drop_delta(part)  # The process that saved this delta has gone on to send it.
            if own is not None and not slot.is_average:
                self._snapshots.note_sync(commit, part, self.process)
        self._pace.note(self._pace.waiting_for)
        if not landing.is_last:
            return False
        del self._log.commits[self.landed.number]
        self.landed = commit
        if slot is not None and own is not None:
            self._replica.offer_ended(commit, self._open.pop(slot).manifest, self.process)
        return own is not None and commit.replicas_differ

    def _follow(self, start: Commit) -> None:
        self.landed = self.known = start
        self._log = self._proposer.log = Log(self._store, self._pace, start, self._as_of, self._transfers.fetch)
        self._is_current = False
        self._following = [self._ranks.start(self._log.follow())]
        if self._ranks.is_first:
            self._following.append(self._ranks.start(self._proposer.run()))

    def _reload(self, parts: Sequence[int], missing: str = "") -> Waits[None]:
        """Take these parts from their last snapshots, and any other part whose snapshot is further than this site."""
        purpose, at = self._pace.waiting_for, self.landed.number if self._following else -1
        for job in self._following:
            job.cancel()
        self._as_of = [max(each, at) for each in self._as_of]
        self._pin, left = max(at, 0), set(parts)
        while True:
            try:
                yield from self._load_snapshots(left, missing)
                first = min([*self._as_of, *([at] if self._open else [])])
                start = yield from self._ranks.run(self._store.require(commit_key(first)), purpose)
                break
            except Missing as error:
                missing = str(error)
        self._follow(read_commit(start))

    def _load_snapshots(self, left: set[int], missing: str) -> Waits[None]:
        async def newest() -> list[int]:
            await asyncio.sleep(1.0 if self._missing and self._missing[0] == missing else 0.0)
            if self._missing is None or self._missing[0] != missing:
                self._missing = missing, self._pace.clock()
            elif missing and self._pace.clock() - self._missing[1] > LOST_AFTER:
                raise LowRankError(
                    f"The store {self._store.name} has lost {missing}, and no snapshot replaces it. Turn off any rule "
                    "that expires objects there, and found a run in another store from a checkpoint."
                )
            return await asyncio.gather(*(snapshots.newest(self._store, part) for part in range(self._parts)))

        commits = yield from self._ranks.run_on_first(newest, "the run's weights")
        self._pin = min(commits)
        for part, commit in enumerate(commits):
            if part in left or commit > self._as_of[part]:
                indices, size = self._replica.own_chunks(None, part), self._replica.chunk_bytes(None, part)
                download = snapshots.read_chunks(self._store, part, commit, indices, size)
                purpose = f"the run's weights, part {part + 1} of {self._parts}"
                self._replica.write_snapshot(part, (yield from self._ranks.run(download, purpose)))
                self._as_of[part] = commit
                left.discard(part)
                if not self.has_joined:
                    self._replica.drop_delta(part)

    async def _send_words(self) -> None:
        while True:
            pace = self._pace
            is_idle = not pace.waiting_for and pace.clock() - pace.since > snapshots.WORD_SECONDS + 4 * self.report.step
            doing = f"waiting for {pace.waiting_for}" if pace.waiting_for else "idle" if is_idle else "training"
            word = snapshots.Word(self.name, doing, self._pin if pace.waiting_for else None)
            await self._store.write(snapshots.word_key(self.name), msgspec.json.encode(word))
            await asyncio.sleep(snapshots.WORD_SECONDS)
