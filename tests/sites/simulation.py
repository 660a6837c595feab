"""The real protocol of sites, on a store in memory and a clock that only jumps. One seed gives one order of events.

The model is a tally: each step adds a mark of its own to the delta of every part, so it shows what has counted.
"""

import asyncio
import copy
import json
import random
import selectors
import zlib
from collections import Counter
from datetime import datetime, timedelta
from itertools import pairwise
from types import SimpleNamespace

import msgspec
from obstore import exceptions

from lowrank_core import LowRankError
from lowrank_core.sites import snapshots
from lowrank_core.sites.pace import Pace
from lowrank_core.sites.ranks import Ranks
from lowrank_core.sites.records import Commit, Offer, commit_key, read_commit
from lowrank_core.sites.replica import Share
from lowrank_core.sites.site import Site
from lowrank_core.sites.store import Store

SECRET = b"only for the simulation"


class _Jumping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Nothing is left that could ever happen."
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(selector := _Jumping())
        self.time = lambda: selector.now

    def _write_to_self(self):
        """There is one thread, so nobody has to be woken."""


class Client:
    """One process's way to the objects, with obstore's methods."""

    def __init__(self, world, flakiness=0.0, bytes_a_second=1e9):
        self._world, self._flakiness, self._bytes_a_second = world, flakiness, bytes_a_second
        self.frozen_until = self.cut_until = 0.0
        self.requests = Counter()

    async def thaw(self):
        while (left := self.frozen_until - self._world.now()) > 0:
            await asyncio.sleep(left + 1e-6)

    async def _request(self, kind, effect, size=0):
        """It takes effect on its way, even if its sender has since died, given up or been told that it failed."""
        world, chance = self._world, self._world.chance
        await self.thaw()
        self.requests[kind] += 1
        there, back = (world.latency * chance.uniform(0.2, 0.8) for _ in range(2))
        fate = chance.choice(("lost", "no reply", "late")) if chance.random() < self._flakiness else ""
        if fate == "lost" or world.now() < max(self.cut_until, world.away_until):
            await asyncio.sleep(there + back)
            raise exceptions.GenericError("The connection was refused")
        reply = world.loop.create_future()

        def arrive():
            result = effect()
            if not reply.done():
                reply.set_result(result)

        world.loop.call_later(there + size / self._bytes_a_second + 15 * chance.random() * (fate == "late"), arrive)
        result = await reply
        await asyncio.sleep(back)
        await self.thaw()
        if fate == "no reply":
            raise exceptions.GenericError("The connection was reset")
        return result

    async def head_async(self, key):
        found = await self._request("read", lambda: self._world.objects.get(key))
        if found is None:
            raise FileNotFoundError(key)
        return found

    async def get_async(self, key):
        content, _ = await self.head_async(key)
        return SimpleNamespace(bytes_async=lambda: asyncio.sleep(len(content) / self._bytes_a_second, content))

    async def put_async(self, key, content, mode, use_multipart):
        def put():
            if mode == "create" and key in self._world.objects:
                return False
            self._world.objects[key] = content, datetime(2000, 1, 1) + timedelta(seconds=self._world.now())
            return True

        if not await self._request("write", put, len(content)):
            raise exceptions.AlreadyExistsError(key)

    async def delete_async(self, key):
        await self._request("delete", lambda: self._world.objects.pop(key, None))

    def list(self, folder):
        def find():
            objects = self._world.objects.items()
            return [{"path": key, "last_modified": time} for key, (_, time) in objects if key.startswith(f"{folder}/")]

        return SimpleNamespace(collect_async=lambda: self._request("list", find))


def add(tally, terms, sign=1):
    for content, weight in terms:
        for mark, amount in json.loads(content).items():
            tally[mark] = tally.get(mark, 0) + sign * weight * amount
    for mark in [mark for mark, amount in tally.items() if abs(amount) < 1e-9]:
        del tally[mark]
    return tally


def encoded(tally):
    return json.dumps(tally, sort_keys=True).encode()


class Tally:
    """A `Replica` with one chunk for each part."""

    syncs_an_average = 2.0

    def __init__(self, world):
        self._world, self.parts = world, world.parts
        self.shared, self.delta = [{} for _ in range(self.parts)], [{} for _ in range(self.parts)]
        self.offered, self.snapshots_loaded = {}, 0

    def share(self, slot, part):
        return Share(1, range(1), 0)

    def turns_a_snapshot(self, sites):
        return self._world.turns_a_snapshot

    async def encode_sum(self, slot, part, chunk, terms):
        return encoded(add({}, terms))

    def offer(self, slot):
        parts = slot.parts(self.parts)
        self.offered[slot] = [mark for part in parts for mark in self.delta[part]]
        chunks = {part: {0: encoded(self.delta[part]) + self._world.padding} for part in parts}
        return (
            Offer(len(self.offered[slot]), 1.0, 1.0, zlib.crc32(encoded(self.shared[parts.start : parts.stop]))),
            chunks,
            b"",
        )

    def land(self, slot, part, mean, sent):
        if mean is not None:
            after = encoded(add(self.shared[part], mean[0]))
            assert self._world.states.setdefault((slot, part), after) == after, "The shared weights differ."
        add(self.delta[part], sent[0] if sent else [], -1)

    def offer_ended(self, commit, offer, process):
        assert not commit.replicas_differ
        assert self._world.digests.setdefault(commit.number, commit.digest) == commit.digest, "The run has forked."

    def drop_delta(self, part):
        self.delta[part] = {}

    def read_snapshot(self, part):
        return {0: encoded(self.shared[part]) + self._world.snapshot_padding}

    def write_snapshot(self, part, chunks):
        self.shared[part] = json.loads(chunks[0])
        self.snapshots_loaded += 1


class Process:
    def __init__(self, world, name, step_seconds, resumes=False, **link):
        self.world, self.name, self.step_seconds = world, name, step_seconds
        self.client, self.replica = Client(world, **link), Tally(world)
        store = Store(self.client, "memory", SECRET)
        store.is_proven, self.pace = True, Pace(store, world.now, None)
        self._ranks = Ranks(world.loop, store, self.pace, lambda value: [value], 0)
        self.site = Site(name, self._ranks, self.replica, min(2, world.parts))
        self._saved = world.checkpoints.get(name) if resumes else None
        self.marks, self.times, self.run_steps, self.was_in_averages = [], [], [], []
        self.is_dead, self.stall, self.refusal = False, 0.0, ""
        world.processes.append(self)

    def start(self, *work):
        async def run():
            try:
                for each in work:
                    await each(self)
            except LowRankError as error:
                self.refusal = str(error)
                self.kill()

        self.task = self.world.loop.create_task(run())
        return self

    def kill(self):
        self.is_dead = True
        for job in self._ranks._jobs:
            job.cancel()
        if self.task is not asyncio.current_task():
            self.task.cancel()

    async def _wait(self, waits):
        try:
            while True:
                await self.client.thaw()
                next(waits)
                await asyncio.sleep(max(self.pace.poll_seconds(), min(self.step_seconds / 10, 0.2)))
        except StopIteration as end:
            self.pace.note("")
            return end.value

    async def join(self):
        start, steps = None, 0
        if self._saved:
            self.replica.shared, self.replica.delta, start, steps = copy.deepcopy(self._saved)
        await self._wait(self.site.join(start, steps))

    async def step(self):
        stall, self.stall = self.stall, 0.0
        await asyncio.sleep(self.step_seconds * self.world.chance.uniform(0.99, 1.01) + stall)
        await self.client.thaw()
        for part, delta in enumerate(self.replica.delta):
            self.marks.append(f"{self.site.process}.{len(self.times)}.{part}")
            delta[self.marks[-1]] = 1
        self.pace.step_ended()
        self.site.report = self.pace.report(1.0)
        await self._wait(self.site.advance())
        self.times.append(self.world.now())
        self.run_steps.append(self.site.steps)
        if self.world.chance.random() < 0.3:
            saved = self.replica.shared, self.replica.delta, self.site.follower.landed, self.site.steps
            self.world.checkpoints[self.name] = copy.deepcopy(saved)

    async def train(self):
        while self.site.steps < self.world.steps:
            await self.step()
            if self.world.chance.random() < self.world.averages_a_step:
                await self.finish()

    async def finish(self):
        self.was_in_averages.append(await self._wait(self.site.finish()))


class World:
    def __init__(self, seed=0, parts=4, steps=40, latency=0.02, turns_a_snapshot=2, averages_a_step=0.0, padding=0):
        self.chance, self.loop = random.Random(seed), VirtualLoop()
        self.now, self.parts, self.steps, self.latency = self.loop.time, parts, steps, latency
        self.turns_a_snapshot, self.averages_a_step, self.padding = turns_a_snapshot, averages_a_step, b" " * padding
        self.objects, self.checkpoints, self.states, self.digests, self.processes = {}, {}, {}, {}, []
        self.away_until, self.snapshot_padding = 0.0, b""

    def launch(self, name, step_seconds, resumes=False, **link):
        return Process(self, name, step_seconds, resumes, **link).start(Process.join, Process.train, Process.finish)

    def run(self, story, seconds=20_000):
        """Found a run, let `story` happen to it, wait for every process, and check what must always hold."""
        try:
            return self.loop.run_until_complete(asyncio.wait_for(self._run(story), seconds))
        finally:
            tasks = asyncio.all_tasks(self.loop)
            while tasks := {task for task in tasks if task.cancel()}:
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
                tasks = asyncio.all_tasks(self.loop)
            self.loop.close()

    async def wait_for_all(self):
        await asyncio.wait([process.task for process in self.processes])
        for process in self.processes:
            assert process.task.cancelled() or process.task.result() is None

    async def _run(self, story):
        store = Store(Client(self), "memory", SECRET)
        store.is_proven = True
        for part in range(self.parts):
            await snapshots.write_chunks(store, part, 0, {0: b"{}"})
            await store.write(snapshots.snapshot_key(part, 0), b"")
        await store.write(commit_key(0), msgspec.json.encode(Commit(0, "", 0, "")))
        await story(self)
        await self.wait_for_all()
        self.latency = self.away_until = 0.0
        self.commits = []
        while stored := await store.read(commit_key(len(self.commits))):
            self.commits.append(read_commit(stored))
        self._check_counts()

    def _check_counts(self):
        replicas = {process.site.process: process.replica for process in self.processes}
        counts, weights = Counter(), {}
        for commit in self.commits:
            assert self.digests.get(commit.number, commit.digest) == commit.digest
            assert sum(weight for _, weight in commit.weights) < 1 + 1e-9
            for process, weight in commit.weights:
                counts.update(replicas[process].offered[commit.slot])
                weights |= dict.fromkeys(replicas[process].offered[commit.slot], weight)
        for before, after in pairwise(self.commits):
            assert all(after.member(each.site).process >= each.process for each in before.members), "One came back."
        assert max(counts.values(), default=1) == 1, "A delta has counted twice."
        for process in self.processes:
            if process.is_dead:
                continue
            kept = Counter(mark for delta in process.replica.delta for mark in delta)
            assert all(counts[mark] + kept[mark] == 1 for mark in process.marks), "A delta is lost, or is still kept."
            assert not kept or not process.was_in_averages[-1]
            shared = {mark: amount for part in process.replica.shared for mark, amount in part.items()}
            assert all(abs(amount - weights[mark]) < 1e-9 for mark, amount in shared.items())
        self.counts = counts
