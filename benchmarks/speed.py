"""Step time on shaped links, for lowrank and its rivals: two nodes of one rank. It needs both cores to itself."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.contestants import CONTESTANTS, LIMIT, OURS, POWER_SGD, WITH_ADAM
from benchmarks.harness.network import Network
from benchmarks.harness.speed_report import RESULTS_FILE, ROUND_TRIP_MS, write_report
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import PRESETS, Preset

from .harness import job

MODEL, TOKENS = "10m", 4096
HEAP = 6 << 30
CYCLE = 6
"""Steps in which every basis is refreshed a whole number of times."""
STEPS = {0.1: (CYCLE, 2 * CYCLE), 1: (4, 2 * CYCLE), 10: (2, 2 * CYCLE)}
"""By a dense all-reduce's time over the compute: the steps that are timed of a dense contestant, and of the others."""
WIDE_BLOCK = replace(PRESETS["350m"], layers=1, vocabulary=32000 // 24)
"""This 24th of the model has a large model's proportions."""


def start(
    cluster: Cluster, names: Mapping[str, tuple[type[job.Job], Setup]], preset: Preset, tokens: int
) -> dict[str, int]:
    cluster.run(job.reserve_memory, HEAP)
    for name in names:
        parameters = cluster.run(job.start, name, *names[name], preset, 1)[0]
        cluster.run(job.steps, name, 3)  # Frameworks set themselves up in these.
    for name in names:
        cluster.run(job.resize, name, tokens // preset.sequence_length)
        cluster.run(job.steps, name, 1)
    return {"parameters": parameters, "tokens": tokens}


def _named(names: Iterable[str]) -> dict[str, tuple[type[job.Job], Setup]]:
    return {name: CONTESTANTS[name] for name in names}


def in_turns(cluster: Cluster, counts: dict[str, int]) -> dict[str, list[job.Step]]:
    """Each step, on its slowest rank. Taking turns evens out the machine's changes of pace."""
    steps: dict[str, list[job.Step]] = {name: [] for name in counts}
    for turn in range(max(counts.values())):
        for name in (name for name, count in counts.items() if turn < count):
            ranks = [step for (step,) in cluster.run(job.steps, name, 1)]
            steps[name].append(job.Step(*map(max, zip(*ranks))))
    return steps


def on_links() -> dict[str, Any]:
    with Network(2) as network, Cluster(2, 1, network, timeout=600) as cluster:
        facts = start(cluster, CONTESTANTS, PRESETS[MODEL], TOKENS)
        compute, links = fmean(step.seconds for step in in_turns(cluster, {LIMIT: CYCLE})[LIMIT]), {}
        for multiple, (dense, compressed) in STEPS.items():
            network.limit(rate := 4 * facts["parameters"] / (multiple * compute))
            counts = dict.fromkeys(CONTESTANTS, dense) | dict.fromkeys((LIMIT, *OURS, WITH_ADAM, POWER_SGD), compressed)
            links[str(multiple)] = {"rate": rate, "steps": in_turns(cluster, counts)}
    return {"model": MODEL, **facts, "links": links}


def on_a_fast_link(tokens: int) -> dict[str, Any]:
    """Each contestant, the limit too, is paced by a second copy of the limit, so that the method's bias cancels."""
    counts = {LIMIT: CYCLE // 2} | dict.fromkeys((OURS[0], WITH_ADAM), CYCLE)
    with Network(2) as network, Cluster(2, 1, network) as cluster:
        facts = start(cluster, _named(counts), WIDE_BLOCK, tokens)
        cluster.run(job.start, "pace", *CONTESTANTS[LIMIT], WIDE_BLOCK, tokens // WIDE_BLOCK.sequence_length)
        work = {name: cluster.run(job.side_by_side, name, "pace", count) for name, count in counts.items()}
        return {**facts, "work": work, "steps": in_turns(cluster, dict.fromkeys(counts, CYCLE // 2))}


def with_delay() -> dict[str, dict[str, list[job.Step]]]:
    """By the value of tcp_slow_start_after_idle. The base has no delay, but goes through the same slow relay."""
    cases = {}
    for delay, restarts in ((0.01, {"base": 0}), (ROUND_TRIP_MS, {"0": 0, "1": 1})):
        with Network(2, delay) as network, Cluster(2, 1, network) as cluster:
            network.restart_idle_connections(0)
            start(cluster, _named(OURS[:1]), PRESETS[MODEL], TOKENS)
            for case, restart in restarts.items():
                network.restart_idle_connections(restart)
                cases[case] = in_turns(cluster, {OURS[0]: 2 * CYCLE})
    return cases


def main() -> None:
    os.environ["MALLOC_ARENA_MAX"] = "1"  # All threads of a rank use the reserved heap.
    results = json.loads(RESULTS_FILE.read_text()) if RESULTS_FILE.exists() else {}
    parts = {
        "shaped": on_links,
        "unshaped": lambda: [on_a_fast_link(tokens) for tokens in (TOKENS, 2 * TOKENS)],
        "delayed": with_delay,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=parts, default=parts, help="the rest comes from stored results")
    for part in parser.parse_args().only:
        results[part] = parts[part]()
        RESULTS_FILE.write_text(json.dumps(results) + "\n")
    write_report(results)


if __name__ == "__main__":
    main()
