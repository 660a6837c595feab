"""`"bits": "auto"` beside fixed budgets, on a link whose rate falls tenfold in mid-run and then recovers."""

import argparse
import json
import math
import subprocess
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.harness import real_runs
from benchmarks.harness.cluster import Cluster
from benchmarks.harness.network import Network, limit_command
from benchmarks.harness.panel.contestant import Run
from benchmarks.harness.panel.studies import SEEDS, shortened
from benchmarks.harness.panel.workload import Workload
from benchmarks.harness.real_runs import Trained
from benchmarks.harness.tables import markdown, publish
from lowrank_core.patches import Patches
from lowrank_core.planning import chunks
from lowrank_tools import units

RUN = Run(Workload("llama", 96, "prose", 1024, 140, 1024), "lowrank", 3e-3, 4.8e-2, beta1=0.65)
"""These are AdamW's best rates on the panel's Llama."""
PADDING, CHUNK_BYTES = 1.0, 4096
"""They give a small model a large one's proportions: a pass that dwarfs the optimizer's step, and four chunks."""
FAST, SLOW = 400e3, 40e3
"""Bytes a second. At the slow rate, about the fewest bits that "auto" chooses hide behind the compute."""
FALLS_AT, RECOVERS_AT, SETTLING = 20, 80, 30
PHASES = {
    "Fast link": slice(5, FALLS_AT),
    "Slow, from its step 30": slice(FALLS_AT + SETTLING, RECOVERS_AT),
    "Fast again, from its step 30": slice(RECOVERS_AT + SETTLING, None),
}
LIMIT_STEPS = 25
BUDGETS = ("auto", 1.07, 0.64, 0.32)


def _shape_own_link(step: int) -> None:
    if step in (0, FALLS_AT, RECOVERS_AT):
        subprocess.run(limit_command(SLOW if step == FALLS_AT else FAST).split(), check=True)


def _train(run: Run, novels: Path, is_timed: bool) -> Trained:
    with Patches() as patches:
        patches.replace(chunks, "CHUNK_BYTES", CHUNK_BYTES)
        return real_runs.train(run, novels, PADDING * is_timed, _shape_own_link if is_timed else None)


def _with(bits: object) -> Run:
    return replace(RUN, settings=json.dumps({"bits": bits}))


def _timed(run: Run, novels: Path) -> Trained:
    with Network(2) as network, Cluster(2, 1, network) as cluster:
        return cluster.run(_train, run, novels, True, seconds=3600)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    novels = parser.parse_args().data
    RUN.workload.corpus(novels, 0)  # The ranks find its tokens cached.
    alone = replace(RUN, contestant="limit", workload=replace(RUN.workload, steps=LIMIT_STEPS))
    limit, timed = fmean(_timed(alone, novels).seconds[5:]), [_timed(_with(bits), novels) for bits in BUDGETS]
    with Cluster(2) as cluster:
        replays = [[replace(_with(each.budgets), seed=seed) for seed in SEEDS[1:]] for each in timed]
        others = [[cluster.run(_train, run, novels, False)[0].loss for run in runs] for runs in replays]
        short = shortened(_with(BUDGETS[1]))
        fall = math.log(cluster.run(_train, short, novels, False)[0].loss / timed[1].loss)
    exponent, rows = fall / math.log(RUN.workload.steps / short.workload.steps), []
    for bits, each, losses in zip(BUDGETS, timed, others):
        pairs = zip([each.loss, *losses], [timed[1].loss, *others[1]])
        tokens = [(loss / base) ** (1 / exponent) for loss, base in pairs]
        time = fmean(each.seconds) / limit
        row = {"`bits`": bits} | {name: f"{fmean(each.seconds[steps]) / limit:.2f}" for name, steps in PHASES.items()}
        rows.append(
            row
            | {"Tokens": f"{fmean(tokens):.2f}"}
            | {"Time to the loss": f"{time * fmean(tokens):.2f} ± {time * stdev(tokens) / len(tokens) ** 0.5:.2f}"}
        )
    changes = ", ".join(f"{bits:g} after step {step}" for step, bits in timed[0].budgets.items() if step)
    link = f"The link fell from {units.rate(FAST)} after step {FALLS_AT}, and recovered after step {RECOVERS_AT}."
    publish("auto", f"{markdown(rows)}\n{link} `auto` chose {changes}.\n")


if __name__ == "__main__":
    main()
