"""Three sites under random faults, beside a calm run; and their pace when one is slow. It takes 15 minutes."""

import argparse
import random
import tempfile
import time
import zlib
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.harness.panel.workload import Workload
from benchmarks.harness.sites import Journal, Sites
from benchmarks.harness.tables import markdown, publish
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare

SITES, SEQUENCES, SAVE_EVERY = 3, 4, 50
WORKLOAD = Workload("llama", 64, "prose", 1024, 0, 0)
SETTINGS = {"lr": 4e-3, "betas": (0.8, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0, "local_steps": 10}
FAULTS = ("kill", "restart", "stop", "partition", "partition from the sites alone", "kill the lighthouse")
SHORTEST, LONGEST = 2.0, 8.0
"""Seconds that a fault lasts."""
STEPS_A_FAULT = 70


@dataclass(frozen=True)
class Job:
    data: Path
    folder: Path
    steps: int
    seconds_a_step: float = 0.0
    """It sleeps for the rest, so that two cores serve for all sites."""
    resumes: bool = False

    @property
    def journal(self) -> Journal:
        return Journal(self.folder / "journal.jsonl")


def train(job: Job, site: dict[str, str]) -> float:
    """Returns the validation loss."""
    corpus, saved = WORKLOAD.corpus(job.data, zlib.crc32(site["site"].encode())), job.folder / site["site"]
    trainee = prepare(WORKLOAD.model(zlib.crc32(str(time.time()).encode())), Setup("ddp", SETTINGS | site))
    optimizer = trainee.optimizer
    if job.resumes and saved.exists():
        trainee.load(saved)
    job.journal.watch(optimizer)
    optimizer.synchronize()
    while (step := optimizer.stats.run_steps) < job.steps:
        began, windows = time.monotonic(), corpus.train.take(range(step * SEQUENCES, (step + 1) * SEQUENCES))
        optimizer.param_groups[0]["lr"] = models.lr_factor(step, job.steps) * optimizer.settings.lr
        trainee.backward(lambda model, windows=windows: models.next_token_loss(model, windows))  # type: ignore[misc]
        time.sleep(max(0, began + job.seconds_a_step - time.monotonic()))
        trainee.step()
        job.journal.write_step(optimizer)
        if optimizer.stats.steps % SAVE_EVERY == 0:
            trainee.save(saved, {})
    optimizer.synchronize()
    with torch.no_grad():
        loss = fmean(float(models.next_token_loss(trainee, part)) for part in corpus.valid.take(range(512)).split(32))
    trainee.close()
    return loss


def _start(sites: Sites, node: int, job: Job) -> None:
    sites.launch(node).start(train, job, sites.settings(node))


def _losses(sites: Sites) -> list[float]:
    return [float(sites.jobs[node].result(0)) for node in range(SITES)]


def _strike(sites: Sites, job: Job, fault: str, node: int, seconds: float) -> None:
    if fault in ("kill", "restart"):
        sites.kill(node)
        time.sleep(seconds if fault == "kill" else 0)
        _start(sites, node, replace(job, resumes=fault == "restart"))
    elif fault == "stop":
        sites.freeze(node)
        time.sleep(seconds)
        sites.freeze(node, False)
    elif fault == "kill the lighthouse":
        sites.kill(SITES)
        time.sleep(seconds)
        sites.start_lighthouse()
    else:
        sites.cut_off(node, True, fault == "partition")
        time.sleep(seconds)
        sites.cut_off(node, False, fault == "partition")


def faults(job: Job, count: int) -> None:
    job, chance = replace(job, steps=(count + 3) * STEPS_A_FAULT, seconds_a_step=0.1), random.Random(0)
    kinds, journal, everyone = [FAULTS[index % len(FAULTS)] for index in range(count)], job.journal, list(range(SITES))
    chance.shuffle(kinds)
    pauses: dict[str, list[float]] = {fault: [] for fault in FAULTS}
    with Sites(SITES) as sites:
        for node in everyone:
            _start(sites, node, job)
        journal.wait_for(everyone, SITES)
        for fault in kinds:
            began, node = time.monotonic(), SITES if "lighthouse" in fault else chance.randrange(SITES)
            _strike(sites, job, fault, node, chance.uniform(SHORTEST, LONGEST))
            time.sleep(1)
            journal.wait_for(everyone, SITES)
            times = [[row["time"] for row in journal.rows("step", each)] for each in everyone if each != node]
            pauses[fault].append(max(b - a for its in times for a, b in pairwise(its) if b > began))
            print(fault, node, f"{pauses[fault][-1]:.1f} s, at step {journal.rows('step')[-1]['step']}", flush=True)
        losses = _losses(sites)
    calm = replace(job, folder=job.folder / "calm", steps=len(journal.rows("step")) // SITES)
    calm.folder.mkdir()
    with Sites(SITES) as sites:
        for node in everyone:
            _start(sites, node, calm)
        calm_loss = fmean(_losses(sites))
    rows = [
        {"Fault": fault, "Times": len(its), "Mean pause": f"{fmean(its):.1f} s", "Longest": f"{max(its):.1f} s"}
        for fault, its in pauses.items()
        if its
    ]
    ending = (
        f"Of {journal.rows('entry')[-1]['entry']:,} syncs, {journal.disagreements()} left two sites with different "
        f"shared weights. The sites took {len(journal.rows('step')):,} steps and ended at a loss of "
        f"{fmean(losses):.3f}; in a calm run, {len(calm.journal.rows('step')):,} steps ended at {calm_loss:.3f} "
        f"({fmean(losses) / calm_loss - 1:+.1%})."
    )
    publish("sites: faults", f"{markdown(rows)}\n{ending}\n")


def pace(job: Job) -> None:
    rates = []
    for slowness in (1, 2):
        its = replace(job, folder=job.folder / f"pace {slowness}", steps=100, seconds_a_step=0.25)
        its.folder.mkdir()
        with Sites(SITES) as sites:
            for node in range(SITES):
                _start(sites, node, replace(its, seconds_a_step=its.seconds_a_step * (1 if node else slowness)))
            _losses(sites)
        steps = [its.journal.rows("step", node)[5:] for node in range(SITES)]
        slow, *others = [(len(rows) - 1) / (rows[-1]["time"] - rows[0]["time"]) for rows in steps]
        rates.append((slow, fmean(others), fmean(row["sites"] for row in steps[1])))
    rows = [
        {
            "First site": label,
            "Its steps a second": f"{slow:.2f}",
            "The others'": f"{others:.2f} ({others / rates[0][1]:.0%})",
            "Sites in a sync": f"{present:.2f}",
        }
        for label, (slow, others, present) in zip(("as fast", "half as fast"), rates)
    ]
    publish("sites: pace", markdown(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--only", nargs="+", choices=("pace", "faults"), default=("pace", "faults"))
    args = parser.parse_args()
    WORKLOAD.corpus(args.data, 0)  # Makes the tokens, once.
    with tempfile.TemporaryDirectory() as folder:
        job = Job(args.data, Path(folder), 0)
        if "pace" in args.only:
            pace(job)
        if "faults" in args.only:
            faults(job, args.faults)


if __name__ == "__main__":
    main()
