"""Peak memory of a rank where the weights dominate, beside dense AdamW's."""

import argparse
import os
from dataclasses import replace

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.contestants import CORES
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import PRESETS

from .harness import job

TIGHTEST = [("fsdp2", 2), ("ddp", 2), ("ddp", 1)]
"""Layouts on which lowrank comes near AdamW."""
WITH_MUON = {("zero2", 1), ("zero2", 2), ("zero2", 4), ("zero3", 2), ("fsdp2", 2)}


def peak(model: str, ranks: int, setup: Setup) -> int:
    with Cluster(ranks, timeout=600) as cluster:
        return max(cluster.run(job.peak_memory, job.Job, setup, replace(PRESETS[model], sequence_length=16), 1))


def of_the_default(model: str) -> str:
    rows = []
    for backend, size in TIGHTEST:
        ours = peak(model, 2 * size, Setup(backend, {"node_size": size}))
        dense = peak(model, size, Setup(backend, dense=True))
        rows.append({"Back end": backend, "Ranks a node": size} | _beside_adamw(ours, dense))
        print(rows[-1], flush=True)
    return markdown(rows)


def _beside_adamw(ours: int, dense: int) -> dict[str, str]:
    return {"lowrank": units.size(ours), "AdamW on one such node": units.size(dense), "Ratio": f"{ours / dense:.2f}"}


def of_the_other_rules(model: str) -> str:
    rows = []
    unsharded = peak(model, 1, Setup("zero0", dense=True))
    layouts: list[tuple[str, int, dict[str, bool]]] = [("zero2", 1, {}), ("zero2", 1, {"residual": False})]
    layouts += [("zero2", 2, {}), ("zero2", 4, {}), ("zero3", 2, {}), ("fsdp2", 2, {}), ("fsdp1", 2, {})]
    layouts += [("zero1", 2, {}), ("ddp", 1, {}), ("ddp", 2, {}), ("fsdp2", 1, {})]
    for backend, size, settings in layouts:
        ours = peak(model, 2 * size, Setup(backend, CORES | {"node_size": size} | settings))
        is_zero0 = size == 1 and backend.startswith("zero")
        dense = unsharded if is_zero0 else peak(model, size, Setup(backend, dense=True))
        has_muon = not settings and (backend, size) in WITH_MUON
        muon = peak(model, 2 * size, Setup(backend, {"node_size": size, "rule": "muon"})) if has_muon else None
        rows.append(
            {
                "Back end": backend + (", no residual" if settings else ""),
                "Ranks a node": size,
                **_beside_adamw(ours, dense),
                "With Muon's rule": "" if muon is None else f"{muon / dense:.2f}",
            }
        )
        print(rows[-1], flush=True)
    return markdown(rows)


def main() -> None:
    parts = {"default": of_the_default, "others": of_the_other_rules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="130m")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the rules to measure")
    args = parser.parse_args()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # In a virtual machine, faults of small pages would take most of the time.
    for part in args.only:
        publish(f"memory: {part}", parts[part](args.model))


if __name__ == "__main__":
    main()
