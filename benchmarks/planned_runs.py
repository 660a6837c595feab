"""`lowrank plan` against runs that it was not made from: another model, accumulation, local steps and other layouts."""

import argparse
import math
import os
import tempfile
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.contestants import CLIP, NoCommunication
from benchmarks.harness.network import Network
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.planner.estimate import Hardware, Workload
from lowrank_tools.planner.shapes import ModelShape, describe_model
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import Preset, llama_config

from .harness import job
from .planned_time import MEMORY_SPEED

MODEL = Preset(width=256, intermediate=704, heads=4, layers=5, vocabulary=2048, sequence_length=256)
SEQUENCES = 4
"""Of a rank in a step."""
WARM_STEPS, STEPS = 6, 12
LIMIT_STEPS = 8
HEAP = 1 << 30


@dataclass(frozen=True)
class Case:
    backend: str
    load: float
    """The link is such that the planned transfer takes this many times the compute."""
    settings: dict[str, Any] = field(default_factory=dict)
    machines: int = 2
    ranks: int = 1
    accumulation: int = 1
    round_trip_ms: float = 0

    @property
    def planned_as(self) -> str:
        """FSDP2 on a mesh of replicas alone shards nothing."""
        return "ddp" if self.backend == "fsdp2" and self.ranks == 1 else self.backend


LOCAL = {"local_steps": 6, "compression": 200}
CASES = {
    "0.53 bits": Case("zero2", 1, {"bits": 0.53}),
    "Four micro-batches": Case("ddp", 1, accumulation=4),
    "Muon": Case("fsdp2", 2, {"rule": "muon"}),
    "Three nodes": Case("zero2", 2, machines=3),
    "Two nodes on each machine": Case("ddp", 2, {"node_size": 1}, ranks=2),
    "Local steps, 100 ms away": Case("zero2", 0.3, LOCAL, round_trip_ms=100),
    "Local steps, too slow a link": Case("fsdp2", 2, LOCAL),
    "Local steps, two ranks a node": Case("zero3", 2, LOCAL | {"node_size": 2}, ranks=2),
}


def _workload(case: Case, shape: ModelShape, link: float, flops: float) -> Workload:
    node_size = case.settings.get("node_size", case.ranks)
    hardware = Hardware(
        nodes=case.machines * case.ranks // node_size,
        node_size=node_size,
        link=link,
        round_trip=case.round_trip_ms / 1000,
        flops=flops,
        tensor_flops=flops,
        plain_flops=flops,
        fp64_flops=flops,
        memory_speed=MEMORY_SPEED,
        memory=math.inf,
        node_link=math.inf,
        kernel_seconds=0,
        sizes=(case.ranks,) * case.machines,
    )
    return Workload(shape, SEQUENCES * MODEL.sequence_length, 4, hardware, case.accumulation)


def _mean_seconds(by_rank: list[list[job.Step]]) -> float:
    return max(fmean(step.seconds for step in steps) for steps in by_rank)


def _row(case: Case, shape: ModelShape) -> dict[str, str]:
    """The planner is told how fast the compute was, just before and after the run."""
    settings, sequences = CLIP | case.settings, SEQUENCES // case.accumulation
    setup = Setup(case.backend, settings, accumulation=case.accumulation, replicate=True)
    with Network(case.machines, case.round_trip_ms) as network, Cluster(case.machines, case.ranks, network) as cluster:
        cluster.run(job.reserve_memory, HEAP)
        limit = Setup("ddp", CLIP, dense=True, accumulation=case.accumulation)
        cluster.run(job.start, "limit", NoCommunication, limit, MODEL, sequences)
        cluster.run(job.start, "ours", job.Job, setup, MODEL, sequences)
        cluster.run(job.steps, "limit", 2)
        cluster.run(job.whole_steps, "ours", WARM_STEPS)
        before = _mean_seconds(cluster.run(job.steps, "limit", LIMIT_STEPS))
        unit = _workload(case, shape, 1, 1)
        network.limit(link := unit.lowrank(case.planned_as, settings).sent / (case.load * before))
        sent_before, steps = network.sent(), cluster.run(job.steps, "ours", STEPS)
        compute = fmean([before, _mean_seconds(cluster.run(job.steps, "limit", LIMIT_STEPS))])
        cluster.run(job.finish_sending, "ours")
        sent = network.sent() - sent_before
    planned = _workload(case, shape, link, unit.pass_seconds / compute).lowrank(case.planned_as, settings)
    seconds = _mean_seconds([each[settings.get("local_steps", 0) // 2 :] for each in steps])
    return {
        "Layout": f"{case.backend}, {case.machines} × {case.ranks}",
        "Link": units.rate(link),
        "Bytes a step": units.size(sent / STEPS),
        "Planned payload": f"{planned.sent * STEPS / sent - 1:+.1%}",
        "With headers": f"{planned.sent_with_headers * STEPS / sent - 1:+.1%}",
        "Step time": units.duration(seconds),
        "Planned time": f"{planned.seconds / seconds - 1:+.0%}",
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["MALLOC_ARENA_MAX"] = "1"  # All threads of a rank use the reserved heap.
    with tempfile.TemporaryDirectory() as folder:
        llama_config(MODEL).save_pretrained(folder)
        shape = describe_model(folder)
    publish("planned runs", markdown([{"Run": name} | _row(case, shape) for name, case in CASES.items()]))


if __name__ == "__main__":
    main()
