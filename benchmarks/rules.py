"""A step of each rule on the speed benchmark's slowest link, in one run. It needs both cores to itself."""

import argparse
import os
from statistics import fmean, stdev

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.contestants import CLIP, CONTESTANTS, LIMIT, OURS, POWER_SGD
from benchmarks.harness.network import Network
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import PRESETS

from .harness import job
from .speed import CYCLE, MODEL, STEPS, TOKENS_PER_RANK, in_turns, start

SLOWEST, DENSE = max(STEPS), "DDP, 16-bit hook"
DEFAULTS = {
    "The default, DeepSpeed": (job.Job, Setup("zero2", CLIP)),
    "The default, FSDP2": (job.Job, Setup("fsdp2", CLIP, replicate=True)),
}
LABELS = {OURS[0]: "The rule `adam`, DeepSpeed", LIMIT: "No communication"}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["MALLOC_ARENA_MAX"] = "1"  # All threads of a rank use the reserved heap.
    contestants = DEFAULTS | {name: CONTESTANTS[name] for name in (OURS[0], POWER_SGD, DENSE, LIMIT)}
    dense_steps, compressed_steps = STEPS[SLOWEST]
    with Network(2) as network, Cluster(2, 1, network, timeout=600) as cluster:
        facts = start(cluster, contestants, PRESETS[MODEL], TOKENS_PER_RANK)
        compute = fmean(step.seconds for step in in_turns(cluster, {LIMIT: CYCLE})[LIMIT])
        network.limit(rate := 4 * facts["parameters"] / (SLOWEST * compute))
        steps = in_turns(cluster, dict.fromkeys(contestants, compressed_steps) | {DENSE: dense_steps})
    rows = []
    for name, its_steps in steps.items():
        seconds, limits = ([step.seconds for step in each[: len(its_steps)]] for each in (its_steps, steps[LIMIT]))
        spread = stdev(own / limit for own, limit in zip(seconds, limits))
        rows.append(
            {
                "Contestant": LABELS.get(name, name),
                f"A step at {units.rate(rate)}": units.duration(fmean(seconds)),
                "Over the limit's": f"{fmean(seconds) / fmean(limits):.2f} ± {spread:.2f}",
                "Of which waiting": f"{fmean(taken - busy for taken, busy in its_steps) / fmean(limits):.2f}",
            }
        )
    publish("rules", markdown(rows))


if __name__ == "__main__":
    main()
