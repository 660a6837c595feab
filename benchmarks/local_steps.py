"""Local steps between real processes: bytes by the kernel's count, step time on a slow and distant link, and memory."""

import argparse
import json
import os
from statistics import fmean

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.contestants import CLIP, CONTESTANTS, LIMIT, OURS, POWER_SGD
from benchmarks.harness.network import Network
from benchmarks.harness.tables import TOKENS_FILE, markdown, publish
from lowrank_tools import units
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import PRESETS

from . import memory, speed, traffic
from .harness import job

LOCAL_STEPS, COMPRESSION = 10, 500
LOCAL = CLIP | {"local_steps": LOCAL_STEPS, "compression": COMPRESSION}
SLOWNESS, ROUND_TRIP_MS, ROUNDS = 100, 100, 2
"""A dense all-reduce takes this many times the compute."""
MEMORY_MODEL = "60m"
WARM_STEPS = 2
"""Of a run of steps, those in which no sync of that run lands."""
RACED = {
    "local steps, AdamW, DeepSpeed": ("local AdamW", Setup("zero2", LOCAL)),
    "local steps, AdamW, FSDP2": ("local AdamW", Setup("fsdp2", LOCAL)),
    "local steps, Muon, DeepSpeed": ("local Muon", Setup("zero2", LOCAL | {"rule": "muon"})),
}
"""Each with the run of the quality benchmark that says how many tokens it needs."""


def over_budget(cluster: Cluster, backend: str, model: str, steps: int) -> tuple[float, float]:
    """The bytes that one of two nodes sends in a step, and their share of the budget."""
    sent = traffic.measure(cluster, Setup(backend, LOCAL), model, steps).kernel
    return sent, sent / (4 * describe_model(model).numel / COMPRESSION)


def count_bytes() -> None:
    with Network(2) as network, Cluster(2, 2, network) as cluster:
        found = {backend: over_budget(cluster, backend, speed.MODEL, 2 * LOCAL_STEPS) for backend in ("zero3", "fsdp2")}
    rows = [
        {"Back end": backend, "Bytes a step": units.size(sent), "Against the budget": f"{share - 1:+.1%}"}
        for backend, (sent, share) in found.items()
    ]
    publish("local steps: bytes", markdown(rows))


def _seconds(cluster: Cluster, name: str, count: int, warm: int) -> list[float]:
    """Steps in one go: between two calls, a sync would travel unseen."""
    by_rank = cluster.run(job.steps, name, warm + count)
    return [max(step.seconds for step in steps) for steps in zip(*by_rank)][warm:]


def race() -> None:
    rivals = {OURS[0]: "eigen", POWER_SGD: "PowerSGD"}
    contestants = {name: CONTESTANTS[name] for name in (LIMIT, *rivals)}
    contestants |= {name: (job.Job, setup) for name, (_, setup) in RACED.items()}
    ratios: dict[str, list[float]] = {name: [] for name in (*RACED, *rivals)}
    with Network(2, ROUND_TRIP_MS) as network, Cluster(2, 1, network, timeout=600) as cluster:
        facts = speed.start(cluster, contestants, PRESETS[speed.MODEL], speed.TOKENS)
        network.restart_idle_connections(1)
        limit = fmean(_seconds(cluster, LIMIT, 3, 0))
        network.limit(rate := 4 * facts["parameters"] / (SLOWNESS * limit))
        for name in (*ROUNDS * list(RACED), *rivals):
            taken = _seconds(cluster, name, LOCAL_STEPS, WARM_STEPS) if name in RACED else _seconds(cluster, name, 3, 0)
            before, limit = limit, fmean(_seconds(cluster, LIMIT, 3, 1))
            ratios[name].append(fmean(taken) / fmean([before, limit]))
    tokens = json.loads(TOKENS_FILE.read_text())["Long run"]
    needed = {name: tokens[run] for name, run in (rivals | {name: run for name, (run, _) in RACED.items()}).items()}
    rows = [
        {
            "Contestant": name,
            "Step time": " and ".join(f"{ratio:.2f}" for ratio in its),
            "Tokens": f"{needed[name]:.2f}",
            "Time to the loss": f"{fmean(its) * needed[name]:.2f}",
        }
        for name, its in ratios.items()
    ]
    setting = (
        f"The limit's step, on {facts['tokens']:,} tokens, took {limit:.1f} s, and the link had {units.rate(rate)}."
    )
    publish("local steps: speed", f"{markdown(rows)}\n{setting}\n")


def peaks() -> None:
    rows = []
    for backend, size in (("zero2", 1), ("fsdp2", 2)):
        dense = memory.peak_of_adamw(MEMORY_MODEL, backend, size)
        row = {"Back end": backend, "Ranks a node": size, "AdamW on one such node": units.size(dense)}
        for rule, heading in (("adam", "Local AdamW"), ("muon", "Local Muon")):
            setup = Setup(backend, LOCAL | {"node_size": size, "rule": rule})
            row[heading] = f"{memory.peak(MEMORY_MODEL, 2 * size, setup) / dense:.2f}"
        rows.append(row)
    publish("local steps: memory", markdown(rows))


def main() -> None:
    parts = {"bytes": count_bytes, "memory": peaks, "speed": race}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="speed needs both cores to itself")
    os.environ |= {"MALLOC_ARENA_MAX": "1", "THP_MEM_ALLOC_ENABLE": "1"}  # As in the speed and memory benchmarks.
    for part in parser.parse_args().only:
        parts[part]()


if __name__ == "__main__":
    main()
