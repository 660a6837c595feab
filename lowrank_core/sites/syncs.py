"""Joins the engine's local steps to a run of sites: it founds or joins the run, and tells the user what happens."""

import asyncio
import math
import secrets
import threading
import time
import weakref
from typing import Any, TypeVar

import msgspec

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.engine.parts import Parts
from lowrank_core.errors import LowRankError
from lowrank_core.log import logger
from lowrank_core.planning.store_traffic import store_traffic
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.stats import Stats
from lowrank_core.strategies.local_steps.shared import SharedWeights
from lowrank_core.strategies.local_steps.syncs import Syncs

from . import identity, snapshots
from .batches import Batches
from .identity import Run
from .pace import Pace
from .ranks import Ranks, Waits
from .records import Commit, commit_key, digest, read_commit
from .sealing import read_secret
from .site import Site
from .store import Store, connect
from .weights import SiteWeights

T = TypeVar("T")
FIRST_COMPLAINT, LONGEST_SLEEP, SECONDS_TO_STOP = 30.0, 0.25, 5.0
_KINDS = {"offers": "deltas", "snapshots": "snapshots"}


class SiteSyncs(Syncs):
    """Every method but `abandon` and `saved` is collective in the site. `steps` are the run's."""

    def __init__(self, plan: SyncPlan, parts: Parts, shared: SharedWeights) -> None:
        super().__init__(plan, parts, shared)
        self._parts, self._settings, self.name = parts, parts.settings, str(parts.settings.site)
        self._is_first = parts.layout.topology.local_rank == 0
        with on_every_rank():
            self._secret, self._client = read_secret(), connect(str(parts.settings.store))
        self.facts = identity.facts_of(parts)
        self.last_step: int | None = None
        """A trainer that knows where the run ends sets it, so that nothing is offered for a later step."""
        self.left_out = 0
        """The steps of the run that this process has jumped over."""
        self.batches = Batches(self.name)
        self.site: Site | None = None
        self._place: dict[str, Any] = {}
        self._buffers_key, self._has_landed = "", False
        self._most_sites = self._averages = self._steps_past_the_end = 0

    def join(self) -> None:
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_serve, args=(loop,), name="lowrank-store", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, loop, thread)
        self._store = Store(self._client, str(self._settings.store), self._secret)
        self._pace = Pace(self._store, time.monotonic, self._settings.site_timeout)
        self._ranks = Ranks(loop, self._pace, gather_json, self._layout.topology.local_rank)
        self._weights = SiteWeights(self._plan, self._parts, self._shared, self.limits)
        self.site = Site(self.name, self._store, self._pace, self._ranks, self._weights, self._delay)
        self._has_landed = False
        self._wait(self._join(self.site))
        self._note_progress(self.site, self._parts.stats, own_steps=0)

    def advance(self, stats: Stats) -> None:
        site, weights = self.site, self._weights
        assert site is not None
        self._pace.step_ended()
        by_rank = gather_json([self._layout.tokens.take(), self.batches.take()])
        tokens = self._settings.site_tokens or sum(count for count, _ in by_rank) / self._layout.tensor_parallel
        self.batches.note_own_step(by_rank[0][1], tokens, site.process)
        weights.tokens = [each + tokens for each in weights.tokens]
        site.report = self._pace.report(tokens, self.batches.checksums)
        self._steps_past_the_end += self.steps == self.last_step
        if self._steps_past_the_end > 1:  # One such step is a trainer's that has come after the end.
            self.last_step, self._steps_past_the_end = None, 0
        self._wait(site.advance(self.last_step or math.inf))
        self._note_progress(site, stats, own_steps=1)
        self.batches.compare(site.landed.members)

    def finish(self, stats: Stats) -> None:
        assert self.site is not None
        if self._wait(self.site.finish()):
            self._shared.overwrite_own()
        else:
            self._shared.hide_delta(self.steps)
            self._warn("this site came too late for the average, and takes it. Its last work is sent if it trains on.")
        self._wait(self._take_buffers_of(self.site.landed))
        self._note_progress(self.site, stats, own_steps=0)

    @property
    def others_have_ended(self) -> bool:
        """Return whether all other sites have synchronized, or wait to, at a step that this one has reached."""
        assert self.site is not None
        known = self.site.known
        wishes = [each.wish for each in known.members if each.is_present and each.site != self.name]
        are_waiting = bool(wishes) and all(each.is_synchronizing and (each.until or 0) <= self.steps for each in wishes)
        return are_waiting or (known.is_level and known.averages > self._averages)

    def declare_stream(self, stream: int, is_its_start: bool) -> bool:
        """Return whether this is the first time that a site of this name reads that stream."""
        assert self.site is not None
        is_new = self.site.stream is None or (is_its_start and self.site.stream != stream)
        if is_new:
            self._wait(self.site.declare_stream(stream))
        return is_new

    def share_of_stream(self) -> tuple[int, int]:
        """Return this site's place among those that have declared the same stream, and their number."""
        assert self.site is not None
        readers = [each.site for each in self.site.known.members if each.wish.stream == self.site.stream]
        return readers.index(self.name), len(readers)

    def abandon(self) -> None:
        if self.site is not None:
            self._place, self.site = self.saved(), None
            self._stop()

    def saved(self) -> dict[str, Any]:
        if self.site is None or not self.site.has_joined:
            return self._place
        landed = self.site.landed
        return {"run": self.run.id, "site": self.name, "commit": landed.number, "digest": landed.digest}

    def resume(self, saved: dict[str, Any]) -> None:
        self._place = saved

    def _wait(self, waits: Waits[T]) -> T:
        began, complaints, pace = time.monotonic(), 0, self._pace
        try:
            while True:
                next(waits)
                with self.link.waits.running():
                    time.sleep(min(pace.poll_seconds(), LONGEST_SLEEP))
                if (waited := time.monotonic() - began) > FIRST_COMPLAINT * 2**complaints:
                    complaints, cause = complaints + 1, self._store.trouble and f" The store: {self._store.trouble}."
                    self._say("This site has been waiting for %.0f s, now for %s.%s", waited, pace.waiting_for, cause)
        except StopIteration as end:
            pace.note("")
            return end.value
        except BaseException:
            self.abandon()
            if self._place and self._has_landed:  # It may have stopped in the middle of a commit.
                self._place = {"run": self._place["run"]}
            raise

    def _join(self, site: Site) -> Waits[None]:
        ranks, store, own = self._ranks, self._store, self._own_run()
        yield from ranks.run_on_first(store.check_create, "the store")
        found = yield from ranks.run(identity.read_run(store), "the store")
        if not all(ranks.gather(found is not None)):
            yield from self._found(own) if own.founder == self.name else self._wait_for_founder(own)
            found = yield from ranks.run(identity.read_run(store), "the store")
        assert found is not None
        identity.require_to_belong(own, found, store.name)
        self.run, self._shared.outer, place = found, found.outer, self._place if own.origin == found.id else {}
        stored = yield from ranks.run(store.read(commit_key(place.get("commit", 0))), "the store")
        if stored is None or place.get("digest") not in (None, digest(stored)):
            raise LowRankError(
                f"{store.name} lacks commit {place.get('commit', 0)} as this site knows it, so it has lost a part of "
                "the run. Found a run in another store, from the newest checkpoint."
            )
        start, has_first_weights = read_commit(stored), own.first_weights == found.first_weights
        if not place and not has_first_weights:
            self._warn(
                f"this site's own weights give way to those of the run {found.id}, founded by {found.founder!r}."
            )
        if place.get("site") != self.name and found.id != own.id:  # A delta that it has loaded is not its own to send.
            self._shared.overwrite_own()
        self._buffers_key, self._has_landed = start.buffers if place else "", True
        yield from site.join(start if "commit" in place or has_first_weights else None, self.steps)
        changed = yield from self._take_buffers_of(site.landed)
        if changed:
            self._warn(f"this site's buffers give way to the run's: {', '.join(changed[:3])}{changed[3:] and ', ...'}.")
        self._say("The site %r is in the run %s, at step %d.", self.name, found.id, site.steps)

    def _own_run(self) -> Run:
        shared, layout, settings = self._shared, self._layout, self._settings
        shared.wait_for_copies()
        sums = [identity.checksums(tensors, layout) for tensors in (shared.weights, shared.momenta)]
        return Run(
            id=gather_json(secrets.token_hex(8))[0],
            founder=settings.founder or "",
            facts=self.facts,
            shapes={shard.name: shard.info.shape for shard in shared.weights},
            parts=[[(each.name, *each.span, each.bits, each.share) for each in part] for part in self._plan.parts],
            dtype=str(layout.dtype).removeprefix("torch."),
            outer=shared.outer_step_in_use(),
            first_weights=digest(msgspec.json.encode(sums)),
            frozen=identity.frozen_checksums(self._parts),
            origin=self._place.get("run"),
            last_step=self.last_step,
        )

    def _found(self, own: Run) -> Waits[None]:
        """The object `run` comes last, so a run exists only once it is whole."""
        ranks, store = self._ranks, self._store
        self._say("The site %r founds the run %s in %s, with its own weights.", self.name, own.id, store.name)
        store.prefix = f"{own.id}/"
        for part in range(self._weights.parts):
            upload = snapshots.write_chunks(store, part, 0, self._weights.read_snapshot(part))
            yield from ranks.run(upload, f"the upload of the first weights, part {part + 1} of {self._weights.parts}")

        async def complete() -> None:
            await asyncio.gather(*(store.write(snapshots.snapshot_key(part, 0), b"") for part in range(len(own.parts))))
            await store.write(key, buffers)
            await store.write(commit_key(0), msgspec.json.encode(Commit(0, own.id, self.steps, key)))
            store.prefix = ""
            await store.create("run", msgspec.json.encode(own))

        key, buffers = identity.pack_buffers(self._layout)
        yield from ranks.run_on_first(complete, "the store")

    def _wait_for_founder(self, own: Run) -> Waits[None]:
        if not own.founder:
            raise LowRankError(
                f"{self._store.name} holds no run. To begin one, set 'founder' at every site to the name of the site "
                "whose weights it is to begin from."
            )

        async def watch() -> None:
            while not await self._store.has("run"):
                await self._pace.pause()

        self._say("The site %r waits for %r to found the run in %s.", self.name, own.founder, self._store.name)
        yield from self._ranks.run_on_first(watch, f"the founder {own.founder!r}")

    def _take_buffers_of(self, commit: Commit) -> Waits[list[str]]:
        """A site that goes on from its checkpoint keeps its own buffers, unless an average has replaced them since."""
        if commit.buffers == self._buffers_key and not commit.is_level:
            return []
        content = yield from self._ranks.run(self._store.require(commit.buffers), "the run's buffers")
        with on_every_rank():
            return list(identity.take_buffers(content, self._layout))

    def _note_progress(self, site: Site, stats: Stats, own_steps: int) -> None:
        self.left_out += max(0, site.steps - self.steps - own_steps)
        self.steps = stats.run_steps = site.steps
        self._averages = self._averages if own_steps else site.landed.averages
        for commit, is_outlier in self._weights.ended:
            stats.sites, stats.rejected_syncs = len(commit.weights), stats.rejected_syncs + bool(commit.outliers)
            stats.repairs += commit.replicas_differ
            if is_outlier and commit.slot is not None:
                self._warn_of_outlier(commit.slot.parts(self._weights.parts)[0], f"the site {self.name!r}")
            if commit.replicas_differ:
                self._warn("the sites' shared weights differed, and were read from the store again. Suspect a device.")
        self._weights.ended.clear()
        for sent in gather_json(self._store.take_sent()):
            for folder, size in sent.items():
                kind = _KINDS.get(folder, "control")
                stats.bytes_by_kind[kind] = stats.bytes_by_kind.get(kind, 0.0) + size
        sites = max(2, sum(member.is_present for member in site.known.members))
        if site.report.step and sites > self._most_sites:
            self._most_sites, ranks = sites, self._layout.topology.node_size
            steps = [each.report.step for each in site.known.members if each.is_present and each.report.step]
            hour = store_traffic(self._plan, sites, ranks).times(3600 / min([site.report.step, *steps]))
            self._say("At this pace and with %d sites, this site will use in an hour about %s.", sites, hour)

    def _say(self, message: str, *arguments: object) -> None:
        if self._is_first:
            logger.info(message, *arguments)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    """It also runs when the program ends, since a request that outlived the interpreter would crash it."""

    async def cancel_all() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        loop.stop()

    asyncio.run_coroutine_threadsafe(cancel_all(), loop)
    if thread is not threading.current_thread():
        thread.join(SECONDS_TO_STOP)
