"""Sites against nodes and against one alone, their pace, their downloads, and their faults. It takes an hour."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.site_jobs import Job, train, train_with_trainer
from benchmarks.harness.sites import Sites
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units

SEEDS = range(3)
FAULTS = ("kill", "restart", "a second job of its name", "stop", "cut off", "kill all", "stop the store")
SHORTEST, LONGEST = 2.0, 12.0
"""The seconds that a fault lasts."""
FAR_LINK, FAR_ROUND_TRIP_MS = 1e6 / 8, 100
LONG_OUTAGE = 600


def _in_new_folder(job: Job, **changes: object) -> Job:
    return replace(job, folder=Path(tempfile.mkdtemp(dir=job.folder)), **changes)  # type: ignore[arg-type]


def _run(sites: Sites, jobs: Iterable[Job]) -> list[float]:
    jobs = list(jobs)
    for node, cluster in enumerate([sites.launch(node) for node in range(len(jobs))]):
        cluster.start(train, jobs[node], sites.settings(node))
    return sites.results(range(len(jobs)), 3600)


def _gaps(label: str, losses: list[tuple[float, float]], against: str) -> dict[str, str]:
    by_seed = ", ".join(f"{ours / theirs - 1:+.2%}" for ours, theirs in losses)
    ours, theirs = map(fmean, zip(*losses))
    figures = {"Loss": f"{ours:.3f}", "Against": f"{against}: {theirs:.3f}", "Gap": f"{ours / theirs - 1:+.2%}"}
    return {"Run": label} | figures | {"By seed": by_seed}


def quality(job: Job) -> None:
    in_step, late = [], []
    for seed in SEEDS:
        its = _in_new_folder(job, steps=600, seconds_a_step=0.1, together=4, seed=seed)
        with Sites(4, its.folder / "store") as sites, Cluster(4) as nodes:
            in_step.append((_run(sites, [its] * 4)[0], nodes.run(train, replace(its, seconds_a_step=0), {})[0]))
        its = _in_new_folder(job, steps=600, seconds_a_step=0.05, seed=seed)
        with Sites(2, its.folder / "store") as sites, Cluster(1) as alone:
            for node, cluster in enumerate([sites.launch(0), sites.launch(1)]):
                cluster.start(train_with_trainer, its, sites.settings(node), node * its.steps // 3)
            first, second = sites.results((0, 1), 3600)
            assert first == second
            late.append((first, alone.run(train_with_trainer, replace(its, seconds_a_step=0), {})[0]))
        print(in_step[-1], late[-1], flush=True)
    rows = [_gaps("Four sites in step", in_step, "four nodes")]
    rows += [_gaps("Two Trainer sites, one from a third of the run on", late, "one job with AdamW")]
    publish("sites: quality", markdown(rows))


def pace(job: Job) -> None:
    rows, first_pace = [], None
    for label, slowness, request_seconds in (("As fast", 1, 0.0), ("As fast", 1, 0.15), ("Half as fast", 2, 0.15)):
        its = _in_new_folder(job, steps=120, seconds_a_step=0.25, together=3)
        with Sites(3, its.folder / "store") as sites:
            sites.request_seconds = request_seconds
            _run(sites, [its, its, replace(its, seconds_a_step=slowness * its.seconds_a_step)])
        steps = [its.journal.rows("step", node)[10:] for node in range(3)]
        *others, third = [(len(each) - 1) / (each[-1]["time"] - each[0]["time"]) for each in steps]
        first_pace = first_pace or fmean(others)
        row = {"A request takes": f"+{request_seconds * 1000:.0f} ms", "Third site": label}
        row |= {
            "Its steps a second": f"{third:.2f}",
            "The others'": f"{fmean(others):.2f} ({fmean(others) / first_pace:.0%})",
        }
        rows.append(row | {"Sites in a sync": f"{fmean(each['sites'] for each in steps[0]):.2f}"})
    publish("sites: pace", markdown(rows))


def downloads(job: Job) -> None:
    rows = []
    for count in (4, 8):
        its = _in_new_folder(job, steps=60, seconds_a_step=2.0, together=count, width=384)
        with Sites(count) as sites:
            for node, cluster in enumerate([sites.launch(node) for node in range(count)]):
                cluster.start(train, its, sites.settings(node))
            marks = []
            for step in (10, 50):
                while len(its.journal.rows("step", 0)) < step:
                    time.sleep(0.05)
                marks.append([sites.network.received(node) for node in range(count)])
            present = fmean(row["sites"] for row in its.journal.rows("step", 0)[10:50])
        received = [(after - before) / 40 for before, after in zip(*marks)]
        row = {
            "Sites": str(count),
            "In a sync": f"{present:.2f}",
            "A site's download a step": units.size(fmean(received)),
        }
        rows.append(row | {"The largest": units.size(max(received))})
    publish("sites: downloads", markdown(rows))


def _strike(sites: Sites, start: Callable[[int, bool], None], fault: str, node: int, seconds: float) -> None:
    if fault == "a second job of its name":
        replaced = sites.jobs[node]
        start(node, True)
        assert "has taken this one's place" in str(replaced.result(0))
        replaced.close()
    elif fault in ("kill", "restart", "kill all"):
        victims = range(sites.count) if fault == "kill all" else [node]
        for victim in victims:
            sites.kill(victim)
        time.sleep(0 if fault == "restart" else seconds)
        for victim in victims:
            start(victim, fault == "restart" or victim != node)
    else:
        switches = {"stop": lambda on: sites.freeze(node, on), "cut off": lambda on: sites.cut_off(node, on)}
        switch = switches.get(fault, sites.server.freeze)
        switch(True)
        time.sleep(seconds)
        switch(False)


def faults(job: Job, count: int) -> None:
    """The founder is on a slow link, and the last site can only connect outwards."""
    job = _in_new_folder(job, steps=10**5, seconds_a_step=0.5, resumes=True, settings={"bits": 0.06})
    chance, journal, everyone = random.Random(0), job.journal, [0, 1, 2]
    kinds = [FAULTS[index % len(FAULTS)] for index in range(count - 1)]
    chance.shuffle(kinds)
    kinds.insert(count // 2, f"stop the store for {LONG_OUTAGE // 60} minutes")
    pauses: dict[str, list[float]] = {fault: [] for fault in (*FAULTS, kinds[count // 2])}
    returns, far_faults = {fault: list[float]() for fault in pauses}, 0
    with Sites(3, round_trip_ms=FAR_ROUND_TRIP_MS) as sites:
        sites.network.limit_both_ways(0, FAR_LINK)
        sites.network.allow_only_outbound(2)

        def start(node: int, has_its_disk: bool) -> None:
            if not has_its_disk and (saved := job.folder / f"site {node}").exists():
                saved.rename(tempfile.mktemp(dir=job.folder))
            sites.launch(node).start(train, replace(job, first_weights=chance.randrange(10**6)), sites.settings(node))

        for node in everyone:
            start(node, False)
        journal.wait_for(everyone, 3, 300)
        for fault in kinds:
            began, node = time.monotonic(), chance.choice(everyone)
            seconds = chance.uniform(SHORTEST, LONGEST) if fault in FAULTS else LONG_OUTAGE
            _strike(sites, start, fault, node, seconds)
            returns[fault].append(journal.wait_for(everyone, 3, 600))
            if fault in FAULTS[:5]:
                times = [[row["time"] for row in journal.rows("step", each)] for each in everyone if each != node]
                pauses[fault].append(max(b - a for its in times for a, b in pairwise(its) if b > began))
                far_faults += node == 0
            print(fault, node, pauses[fault][-1:], returns[fault][-1], journal.rows("step")[-1]["step"], flush=True)
        (job.folder / "end").touch()
        losses = sites.results(everyone, 600)
    rows = [
        {
            "Fault": fault,
            "Times": len(returns[fault]),
            "Survivors' longest pause": f"{max(pauses[fault]):.1f} s" if pauses[fault] else "–",
            "All back in a sync, mean": f"{fmean(returns[fault]):.0f} s",
            "Longest": f"{max(returns[fault]):.0f} s",
        }
        for fault in pauses
        if returns[fault]
    ]
    syncs, repairs = len({row["sync"] for row in journal.rows("sync")}), max(r["repairs"] for r in journal.rows("step"))
    ending = (
        f"Of {syncs:,} syncs, {journal.disagreements()} left two sites with different shared weights, and {repairs} "
        f"were repaired. The sites ended with {len(set(losses))} model. Of the faults that struck one site, "
        f"{far_faults} struck the one on the slow link."
    )
    publish("sites: faults", f"{markdown(rows)}\n{ending}\n")


def main() -> None:
    parts = {"quality": quality, "pace": pace, "downloads": downloads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--only", nargs="+", choices=[*parts, "faults"], default=[*parts, "faults"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = Job(args.data, Path(folder), 0)
        job.workload.corpus(args.data, 0)  # It makes the tokens, once.
        for name in args.only:
            parts.get(name, partial(faults, count=args.faults))(job)


if __name__ == "__main__":
    main()
