"""Peak memory of a rank where the weights dominate, beside dense AdamW's."""

import argparse
import os
from dataclasses import replace

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import PRESETS

from .harness import job

LAYOUTS = [("zero2", 1), ("zero2", 2), ("zero3", 2), ("fsdp2", 2), ("fsdp1", 2), ("ddp", 1), ("ddp", 2)]
"""Each is a back end, and the ranks of a node."""
RULES = {"The default": "eigen", "`adam`": "adam", "`muon`": "muon"}
WITH_EVERY_RULE = {("zero2", 1), ("zero3", 2), ("fsdp2", 2)}


def peak(model: str, ranks: int, setup: Setup) -> int:
    with Cluster(ranks, timeout=600) as cluster:
        return max(cluster.run(job.peak_memory, setup, replace(PRESETS[model], sequence_length=16)))


def peak_of_adamw(model: str, backend: str, size: int) -> int:
    """Measure one node. Stock ZeRO has nothing to shard over on one rank, so stage 0 stands for it there."""
    return peak(model, size, Setup("zero0" if size == 1 and backend.startswith("zero") else backend, dense=True))


def _row(model: str, backend: str, size: int) -> dict[str, object]:
    dense = peak_of_adamw(model, backend, size)
    row: dict[str, object] = {"Back end": backend, "Ranks a node": size, "AdamW on one such node": units.size(dense)}
    for heading, rule in RULES.items():
        row[heading] = ""
        if rule == "eigen" or (backend, size) in WITH_EVERY_RULE:
            row[heading] = f"{peak(model, 2 * size, Setup(backend, {'node_size': size, 'rule': rule})) / dense:.2f}"
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="130m")
    model = parser.parse_args().model
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # In a virtual machine, faults of small pages would take most of the time.
    publish("memory", markdown([_row(model, *layout) for layout in LAYOUTS]))


if __name__ == "__main__":
    main()
