"""The protocol under faults and at any pace, in simulated time. `World.run` checks what must always hold."""

import asyncio
from collections import Counter
from datetime import timedelta
from itertools import pairwise

import pytest

from lowrank_core.sites import pace, records, snapshots
from lowrank_core.sites.pace import LEAST_PATIENCE
from tests.sites.simulation import Process, World

FAULTS = ("kill", "restart", "namesake", "freeze", "cut off", "stall", "outage", "kill all")


async def random_faults(world):
    chance, names = world.chance, ["paris", "lima", "oslo"][: world.chance.randint(2, 3)]

    def launch(name, resumes):
        return world.launch(name, chance.choice((2, 2, 2, 3, 9)), resumes, flakiness=chance.choice((0, 0.02, 0.1)))

    newest = {name: launch(name, False) for name in names}
    for _ in range(chance.randint(1, 4)):
        await asyncio.sleep(chance.uniform(0, 12))
        fault, name, seconds = chance.choice(FAULTS), chance.choice(names), chance.choice((3, 10, 40))
        for each in names if fault == "kill all" else [name] if fault in ("kill", "restart", "namesake") else ():
            if fault != "namesake":
                newest[each].kill()
            newest[each] = launch(each, resumes=fault != "kill" and chance.random() < 0.8)
        newest[name].client.frozen_until += (world.now() + seconds) * (fault == "freeze")
        newest[name].client.cut_until += (world.now() + seconds) * (fault == "cut off")
        newest[name].stall += seconds * (fault == "stall")
        world.away_until = world.now() + seconds if fault == "outage" else world.away_until
    await world.wait_for_all()
    world.averages_a_step = 0
    for process in world.processes:  # One that was too late for the last average sends its delta if it trains on.
        for _ in range(5):
            if not process.is_dead and any(process.replica.delta):
                await process.start(Process.step, Process.finish).task


def simulate(seeds, monkeypatch):
    monkeypatch.setattr(snapshots, "PIN_LASTS", timedelta(seconds=5))
    monkeypatch.setattr(pace, "SHORTEST_POLL", 0.3)  # Polls that find nothing would take most of the time.
    seen = Counter()
    for seed in seeds:
        monkeypatch.setattr(records, "MOST_SITES_IN_ONE_HOP", 1 + seed % 3)
        world = World(seed, 1 + seed // 3 % 3, steps=12, latency=(0.05, 0.4)[seed // 9 % 2], averages_a_step=0.03)
        try:
            world.run(random_faults)
            living = [process for process in world.processes if not process.is_dead]
            assert all(world.counts[mark] == 1 for process in living for mark in process.marks)
            assert {process.name for process in living} == {process.name for process in world.processes}
            assert all("has taken this one's place" in each.refusal for each in world.processes if each.refusal)
        except Exception as error:
            raise AssertionError(f"With the seed {seed}") from error
        seen["replaced"] += any(process.refusal for process in world.processes)
        seen["deleted"] += "snapshots/0/0-manifest" not in world.objects
        seen["reloaded"] += any(process.replica.snapshots_loaded > world.parts for process in world.processes)
        seen["late"] += any(False in process.was_in_averages for process in world.processes)
        seen["second hop"] += any(commit.has_second_hop for commit in world.commits)
    assert min(seen.values()) > len(seeds) / 50, f"The faults no longer reach every case: {seen}"


def test_all_sites_apply_the_same_commits_and_a_delta_counts_once(monkeypatch):
    simulate(range(40), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("first", [1000, 2000])
def test_the_same_in_a_thousand_more_orders(monkeypatch, first):
    simulate(range(first, first + 1000), monkeypatch)


def train(step_seconds, faults=None, links=(), **options):
    async def story(world):
        processes = [
            Process(world, f"site {index}", seconds, **(links[index] if links else {}))
            for index, seconds in enumerate(step_seconds)
        ]
        await asyncio.gather(*(each.start(Process.join).task for each in processes))
        for each in processes:
            each.start(Process.train, Process.finish)
        if faults:
            await faults(world, *processes)

    world = World(**{"parts": 10, "turns_a_snapshot": 50} | options)
    world.run(story)
    return world, *world.processes


def longest_pause(process):
    return max(after - before for before, after in pairwise(process.times)) - process.step_seconds


def run_steps_a_second(process):
    return (process.run_steps[-1] - process.run_steps[10]) / (process.times[-1] - process.times[10])


def test_sites_with_long_steps_stay_in_step_when_one_loses_half_a_step():
    async def faults(world, first, second):
        await asyncio.sleep(30)
        second.stall = 12

    world, *sites = train([24, 24], faults, steps=12)
    assert all(each.run_steps == list(range(1, 13)) and each.was_in_averages == [True] for each in sites)
    assert all(len(commit.weights) == 2 for commit in world.commits if commit.slot)


@pytest.mark.slow
@pytest.mark.parametrize("sites", [2, 4, 8])
def test_a_slow_store_costs_no_pace_and_no_step(sites):
    _, *sites = train([0.3] * sites, latency=0.15, steps=100)
    assert all(run_steps_a_second(each) > 0.97 / 0.3 and len(each.times) == 100 for each in sites)


@pytest.mark.slow
@pytest.mark.parametrize("slowness", [1.2, 2, 6, 60])
def test_a_slow_site_adds_its_work_and_holds_nobody_up(slowness):
    world, fast, _, slow = train([1, 1, slowness], steps=200)
    assert run_steps_a_second(fast) > 0.97 and len(fast.times) >= 198
    assert len(slow.times) >= 200 // slowness and longest_pause(slow) < 1 + slowness / 20
    assert sum(world.counts[mark] for mark in slow.marks) >= len(slow.marks) - 2 * world.parts
    assert slowness > world.parts or fast.replica.shared == slow.replica.shared


@pytest.mark.slow
def test_the_run_follows_a_site_whose_link_takes_longer_than_the_least_patience():
    links = [{}, {}, {"bytes_a_second": 20_000 / (1.5 * LEAST_PATIENCE)}]
    world, *_ = train([4, 4, 4], links=links, padding=20_000, steps=60)
    assert all(len(commit.weights) == 3 for commit in world.commits[-30:] if commit.slot)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("count", [3, 8])
def test_a_death_holds_the_others_up_once_and_briefly(victim, count):
    async def faults(world, *sites):
        await asyncio.sleep(10)
        sites[victim].kill()

    _, *sites = train([0.5] * count, faults, latency=0.1, steps=80)
    for each in (each for each in sites if not each.is_dead):
        assert LEAST_PATIENCE - 1 < longest_pause(each) < 10 and each.times[-1] - each.times[0] < 80 * 0.5 + 12
        assert len(each.times) == 80 and each.was_in_averages == [True]


def test_a_store_that_is_away_for_ten_minutes_pauses_the_run_and_loses_nothing():
    async def faults(world, *sites):
        await asyncio.sleep(20)
        world.away_until = world.now() + 600

    world, *sites = train([1, 1, 1], faults)
    assert all(595 < longest_pause(each) < 610 and len(each.times) == 40 for each in sites)
    assert all(len(commit.weights) == 3 for commit in world.commits if commit.slot)


@pytest.mark.slow
def test_an_idle_site_blocks_no_join_and_neither_grows_nor_asks():
    async def story(world):
        idle = Process(world, "idle", 0.5).start(Process.join, Process.step, Process.finish)
        await idle.task
        world.launch("second", 0.5)
        await asyncio.sleep(60)
        world.launch("third", 0.5)
        world.reads_so_far = idle.client.requests["read"]

    world = World(steps=300)
    world.run(story)
    idle, second, third = world.processes
    assert third.replica.shared == second.replica.shared and len(third.times) > 100
    assert len(idle.site.follower.log.commits) < 60 and idle.client.requests["read"] == world.reads_so_far


@pytest.mark.slow
def test_old_offers_and_snapshots_are_deleted_and_commits_never():
    world, *_ = train([1, 1], steps=400, parts=4, turns_a_snapshot=5)
    folders = Counter(key.partition("/")[0] for key in world.objects)
    assert folders["commits"] == len(world.commits) > 400
    assert folders["snapshots"] <= 4 * 3 * 2 and folders["offers"] <= 4 * (2 * 5 + 1) * 2 * 2


@pytest.mark.slow
def test_a_joiner_on_a_slow_link_pins_its_snapshot_and_loads_it_once():
    async def story(world):
        world.launch("first", 1)
        await asyncio.sleep(100)
        world.launch("far", 1, bytes_a_second=20_000)

    world = World(steps=600, turns_a_snapshot=3)
    world.snapshot_padding = b" " * 100_000
    world.run(story)
    far = world.processes[1]
    assert far.replica.snapshots_loaded == world.parts and far.times[0] > 120


def test_a_site_that_ends_early_adds_its_last_work_at_its_share():
    """Each site has learnt the same in the same steps, so that work must move the weights once and not twice."""

    async def story(world):
        early, other = Process(world, "early", 1), Process(world, "other", 1)
        await asyncio.gather(early.start(Process.join).task, other.start(Process.join).task)
        early.start(*[Process.step] * 20, Process.finish)
        other.start(Process.train, Process.finish)

    world = World(steps=50)
    world.run(story)
    early, other = world.processes
    shared = {mark: amount for part in other.replica.shared for mark, amount in part.items()}
    sums = [shared[its] + shared[others] for its, others in zip(early.marks, other.marks)]
    assert sums == pytest.approx([1] * 80, abs=0.05)
