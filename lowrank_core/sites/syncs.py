"""The syncs of a site, as the engine and the trainers see them. It tells the user what happens."""

import math
from typing import Any

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.engine.parts import Parts
from lowrank_core.links.gauge import BACKGROUND_SHARE, Reading
from lowrank_core.planning.store_traffic import store_traffic
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.stats import Stats
from lowrank_core.strategies.local_steps.shared import SharedWeights
from lowrank_core.strategies.local_steps.syncs import Syncs

from . import identity, joining
from .batches import Batches
from .driver import Driver
from .ranks import T, Waits
from .records import Report
from .sealing import read_secret
from .site import Site
from .store import Store, connect
from .weights import SiteWeights

_KINDS = {"offers": "deltas", "snapshots": "snapshots"}


class SiteSyncs(Syncs):
    """`steps` are the run's. Every method that may wait is collective in the site."""

    def __init__(self, plan: SyncPlan, parts: Parts, shared: SharedWeights) -> None:
        super().__init__(plan, parts, shared)
        self._parts, self._settings, self._name = parts, parts.settings, str(parts.settings.site)
        with on_every_rank():
            self._secret, self._client = read_secret(), connect(str(parts.settings.store))
        self.facts = identity.facts_of(parts)
        self.last_step: int | None = None
        """A trainer that knows where the run ends sets it, so that nothing is offered for a later step."""
        self.left_out = 0
        """The steps of the run that this process has jumped over."""
        self.batches = Batches(self._name)
        self.has_joined = False
        self._place: dict[str, Any] = {}
        """What a checkpoint says of the run that the shared weights are from, while the site is not in it."""
        self._most_sites = self._averages = self._steps_past_the_end = 0

    def join(self) -> None:
        store = Store(self._client, str(self._settings.store), self._secret)
        self._driver = Driver(store, self._settings.site_timeout, self.link.waits)
        self._weights = SiteWeights(self._plan, self._parts, self._shared, self.limits)
        self._site = Site(self._name, self._driver.ranks, self._weights, self._delay)
        self._follower = self._site.follower
        self._wait(self._join())
        self.has_joined = True
        self._note_progress(own_steps=0)

    def advance(self, stats: Stats) -> None:
        site, pace = self._site, self._driver.ranks.pace
        pace.step_ended()
        counts, checksums = zip(*gather_json([self._layout.tokens.take(), self.batches.take()]))
        tokens = self._settings.site_tokens or sum(counts) / self._layout.tensor_parallel
        self.batches.note_own_step(checksums[0], tokens)
        self._weights.tokens = [each + tokens for each in self._weights.tokens]
        site.report = pace.report(tokens, self.batches.checksums)
        self._note_link(site.report)
        self._steps_past_the_end += self.steps == self.last_step
        if self._steps_past_the_end > 1:  # One such step is that of a trainer which has come after the end.
            self.last_step, self._steps_past_the_end = None, 0
        self._wait(site.advance(self.last_step or math.inf))
        self._note_progress(own_steps=1)
        self.batches.compare(self._follower.landed.members, site.process)

    def finish(self, stats: Stats) -> None:
        if self._wait(self._site.finish()):
            self._shared.overwrite_own()
        else:
            self._shared.hide_delta(self.steps)
            self._warn("this site came too late for the average, and takes it. Its last work is sent if it trains on.")
        self._wait(self._take_the_runs_buffers())
        self._note_progress(own_steps=0)

    def notice_others_ending(self) -> bool:
        """Return True once, when all others have synchronized, or wait to, at a step that this site has reached."""
        known = self._follower.known
        wishes = [each.wish for each in known.members if each.is_present and each.site != self._name]
        are_waiting = bool(wishes) and all(each.is_synchronizing and (each.until or 0) <= self.steps for each in wishes)
        averages = known.averages + 1 if are_waiting else known.averages if known.is_level else 0
        is_new, self._averages = averages > self._averages, max(averages, self._averages)
        return is_new

    def declare_stream(self, stream: int, is_its_start: bool) -> bool:
        """Return whether this is the first time that a site of this name reads that stream."""
        is_new = self._site.stream is None or (is_its_start and self._site.stream != stream)
        if is_new:
            self._wait(self._site.declare_stream(stream))
        return is_new

    def share_of_stream(self) -> tuple[int, int]:
        """Return this site's place among those that have declared the same stream, and their number."""
        readers = [each.site for each in self._follower.known.members if each.wish.stream == self._site.stream]
        return readers.index(self._name), len(readers)

    def abandon(self) -> None:
        if self.has_joined:
            self._place, self.has_joined = self.saved(), False
            self._driver.stop()

    def saved(self) -> dict[str, Any]:
        if not self.has_joined:
            return self._place
        landed = self._follower.landed
        return {"run": self.run.id, "site": self._name, "commit": landed.number, "digest": landed.digest}

    def resume(self, saved: dict[str, Any]) -> None:
        self._place = saved

    def _wait(self, waits: Waits[T]) -> T:
        try:
            return self._driver.wait(waits)
        except BaseException:
            self._driver.stop()
            if self.has_joined:  # It may have stopped in the middle of a commit.
                self._place, self.has_joined = {"run": self.run.id}, False
            raise

    def _join(self) -> Waits[None]:
        ranks, own = self._driver.ranks, identity.own_run(self._parts, self._shared, self.facts, self._place.get("run"))
        own.last_step, buffers = self.last_step, identity.pack_buffers(self._layout)
        self.run = run = yield from joining.find_run(ranks, own, self._name, self._weights, buffers, self.steps)
        place, has_first_weights = self._place if own.origin == run.id else {}, own.first_weights == run.first_weights
        start = yield from joining.find_commit(ranks, place)
        if not place and not has_first_weights:
            self._warn(f"this site's own weights give way to those of the run {run.id}, founded by {run.founder!r}.")
        if place.get("site") not in (None, self._name):
            ranks.say(f"The checkpoint is the site {place['site']!r}'s, so this one takes only its shared weights.")
        if place.get("site") != self._name and run.id != own.id:  # A delta that it has loaded is not its own to send.
            self._shared.overwrite_own()
        self._shared.outer, self._place = run.outer, {"run": run.id}
        yield from self._site.join(start if "commit" in place or has_first_weights else None, self.steps)
        # A site that goes on from its checkpoint keeps its buffers, unless an average has replaced them since.
        keeps_buffers = "commit" in place and start.buffers == self._follower.landed.buffers
        if not keeps_buffers and (changed := (yield from self._take_the_runs_buffers())):
            self._warn(
                f"this site's buffers give way to the run's: {', '.join(changed[:3])}{', ...' * bool(changed[3:])}."
            )
        ranks.say(f"The site {self._name!r} is in the run {run.id}, at step {self._site.steps}.")

    def _take_the_runs_buffers(self) -> Waits[list[str]]:
        ranks = self._driver.ranks
        content = yield from ranks.run(ranks.store.require(self._follower.landed.buffers), "the run's buffers")
        with on_every_rank():
            return identity.take_buffers(content, self._layout)

    def _note_progress(self, own_steps: int) -> None:
        site, stats = self._site, self._parts.stats
        self.left_out += max(0, site.steps - self.steps - own_steps)
        self.steps = stats.run_steps = site.steps
        self._averages = self._averages if own_steps else self._follower.landed.averages
        for commit, outlying_parts in self._weights.take_ended():
            stats.sites = len(commit.weights)
            stats.site_names = tuple(each.site for each in commit.members if each.process in dict(commit.weights))
            stats.rejected_syncs += bool(commit.outliers)
            stats.repairs += commit.replicas_differ
            for part in outlying_parts:
                self._warn_of_outlier(part, f"the site {self._name!r}")
            if commit.replicas_differ:
                self._warn("the sites' shared weights differed, and were read from the store again. Suspect a device.")
        for sent in gather_json(self._driver.ranks.store.take_sent()):
            for folder, size in sent.items():
                kind = _KINDS.get(folder, "control")
                stats.bytes_by_kind[kind] = stats.bytes_by_kind.get(kind, 0.0) + size
        self._announce_traffic()

    def _note_link(self, report: Report) -> None:
        if report.step:
            traffic = store_traffic(self._plan, max(2, self._parts.stats.sites), self._layout.topology.node_size)
            moved, cover = traffic.uploaded + traffic.downloaded, BACKGROUND_SHARE * report.step
            self.link.gauge.agreed = Reading(report.step, moved, report.transfer, cover=cover)

    def _announce_traffic(self) -> None:
        """It does so once its pace is known, and again when the run has more sites than ever before."""
        present = [each for each in self._follower.known.members if each.is_present]
        if self._site.report.step and max(2, len(present)) > self._most_sites:
            self._most_sites = sites = max(2, len(present))
            step = min([self._site.report.step, *(each.report.step for each in present if each.report.step)])
            an_hour = store_traffic(self._plan, sites, self._layout.topology.node_size).times(3600 / step)
            self._driver.ranks.say(f"At this pace and with {sites} sites, this site will use about {an_hour} an hour.")
