"""Keeps a site's shared weights on the run's log: it lands commits, and loads snapshots where it cannot."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import takewhile

from lowrank_core.errors import LowRankError

from . import snapshots
from .log import Landing, Log
from .ranks import Ranks, Waits
from .records import Commit, Slot, commit_key, read_commit
from .replica import Replica
from .store import Missing
from .transfers import Transfers

LOST_AFTER = 30
"""The seconds for which an object may be missing, although no snapshot replaces it."""


class Follower:
    """Every method is collective in the site."""

    log: Log
    landed: Commit
    """The last commit that the shared weights have in them."""
    known: Commit
    """The last commit that all ranks have read."""

    def __init__(self, site: str, ranks: Ranks, replica: Replica, transfers: Transfers) -> None:
        self._site, self._ranks, self._replica, self._transfers = site, ranks, replica, transfers
        self._store, self._pace, self._open = ranks.store, ranks.pace, transfers.open
        self._snapshots = snapshots.Writer(ranks, replica)
        self.is_current = False
        """Whether `known` is the run's last commit, or nearly."""
        self.has_inherited_delta = True
        """Until the site is admitted, its delta is from a checkpoint, and an earlier process may yet send the same."""
        self.pin: int | None = 0
        """The commit from which the site needs what the store has, while it is catching up."""
        self._as_of = [-1] * replica.parts
        """For each part, the last commit that it is known to have in it."""
        self._left_at = -1
        """The furthest commit at which it has left the log, to load snapshots."""
        self._following: Future[None] | None = None
        self._missing, self._times_missed = "", 0

    @property
    def is_whole(self) -> bool:
        """Return whether all parts are at the same commit, and none is further back than it has been."""
        return self.landed.number >= max(self._left_at, *self._as_of)

    @property
    def is_nearly_level(self) -> bool:
        """Return whether the site could soon offer for the run's next step."""
        return self.is_current and self.known.step - self.landed.step <= self._replica.parts

    @property
    def next_commit(self) -> Commit | None:
        return None if self.landed is self.known else self.log.commits[self.landed.number + 1]

    def begin(self, start: Commit | None) -> Waits[None]:
        """Follow the log from the commit that the shared weights are at, or else from the snapshots."""
        if start is None:
            yield from self._reload(range(self._replica.parts))
        else:
            self._as_of = [start.number] * self._replica.parts
            self._follow(start)

    def land_arrivals(self, is_due: Callable[[Commit], bool]) -> Waits[None]:
        """Agree on what all ranks have, and land it for as long as it is due. It waits only to load snapshots."""
        log = self.log
        arrived = list(takewhile(lambda each: each.has_arrived, list(log.landings)))
        sound = list(takewhile(lambda each: not each.error, arrived))
        error = arrived[len(sound)].error if len(sound) < len(arrived) else None
        own = [len(sound), log.head.number, not log.is_behind, self._snapshots.is_idle]
        views, errors = zip(*self._ranks.gather([own, error and str(error)], error))
        count, known, self.is_current, may_snapshot = map(min, zip(*views))
        self.known = log.commits[known]
        self.pin = None if self.is_current and not self.has_inherited_delta else self.landed.number
        for _ in range(count):
            if not is_due(log.landings[0].commit):
                break
            if differing := self._land(log.landings.popleft()):
                yield from self._reload(differing)
                return
        if any(errors):
            yield from self._reload((), missing=next(filter(None, errors)))
        elif may_snapshot:
            self._snapshots.go_on(self._as_of)

    def _land(self, landing: Landing) -> Sequence[int]:
        """Return the parts whose shared weights have turned out to differ between the sites."""
        commit, slot = landing.commit, landing.commit.slot
        self._pace.note(self._pace.waiting_for)
        if slot is not None and landing.part is not None:
            self._land_part(landing, slot, landing.part)
        if not landing.is_last:
            return ()
        del self.log.commits[self.landed.number]
        self.landed = commit
        if slot is None or slot not in self._open:
            return ()
        self._replica.offer_ended(commit, self._open.pop(slot).manifest, self._transfers.process)
        return slot.parts(self._replica.parts) if commit.replicas_differ else ()

    def _land_part(self, landing: Landing, slot: Slot, part: int) -> None:
        commit, weights, process = landing.commit, dict(landing.commit.weights), self._transfers.process
        arrivals = landing.download.result() if landing.download else {}
        mean = {index: arrival.mean for index, arrival in arrivals.items()} if landing.is_needed else None
        own_chunks, sent = self._open[slot].chunks.pop(part, None) if slot in self._open else None, None
        if own_chunks is not None and process in weights:
            sent = {index: [(chunk, 1.0)] for index, chunk in own_chunks.items()}
            for index, arrival in arrivals.items():  # Error feedback: what the mean lacks stays in this delta.
                sent[index] += [(chunk, -weight / weights[process]) for chunk, weight in arrival.rounded_off]
            self._snapshots.note_sync(commit, part, process)
        if mean is not None or sent is not None:
            self._replica.land(slot, part, mean, sent)
        self._as_of[part] = max(self._as_of[part], commit.number)
        namesake = commit.member(self._site)
        if self.has_inherited_delta and namesake is not None and namesake.process in weights:
            self._replica.drop_delta(part)

    def _follow(self, start: Commit) -> None:
        self.landed = self.known = start
        self.log, self.is_current = Log(self._store, self._pace, start, self._as_of, self._transfers.fetch), False
        self._following = self._ranks.start(self.log.follow())

    def _reload(self, parts: Sequence[int], missing: str = "") -> Waits[None]:
        """Take these parts from their last snapshots, and any other part whose snapshot is further than this site.

        Open offers are settled by the commits that decided them, so the log is then read from where it was left.
        """
        purpose, left_at, wanted = self._pace.waiting_for, -1, set(parts)
        if self._following is not None:
            self._following.cancel()
            left_at = self.landed.number
        self._left_at = max(self._left_at, left_at)
        self._as_of = [max(each, left_at) for each in self._as_of]
        while True:
            try:
                yield from self._load_snapshots(wanted, missing)
                first = min([*self._as_of, *([left_at] if self._open else [])])
                self._follow(read_commit((yield from self._ranks.run(self._store.require(commit_key(first)), purpose))))
                return
            except Missing as error:
                missing = str(error)

    def _load_snapshots(self, wanted: set[int], missing: str) -> Waits[None]:
        replica = self._replica
        self._missing, self._times_missed = missing, self._times_missed + 1 if missing == self._missing != "" else 0
        if self._times_missed > LOST_AFTER:
            raise LowRankError(
                f"The store {self._store.name} has lost {missing}, and no snapshot replaces it. Turn off any rule that "
                "expires objects there, and found a run in another store from a checkpoint."
            )

        async def newest() -> list[int]:
            await asyncio.sleep(min(1, self._times_missed))
            return await asyncio.gather(*(snapshots.newest(self._store, part) for part in range(replica.parts)))

        commits = yield from self._ranks.run_on_first(newest, "the run's weights")
        self.pin = min(commits)
        for part, commit in enumerate(commits):
            if part in wanted or commit > self._as_of[part]:
                download = snapshots.read_chunks(self._store, part, commit, *replica.share(None, part)[1:])
                purpose = f"the run's weights, part {part + 1} of {replica.parts}"
                replica.write_snapshot(part, (yield from self._ranks.run(download, purpose)))
                self._as_of[part] = commit
                wanted.discard(part)
                if self.has_inherited_delta:
                    replica.drop_delta(part)
