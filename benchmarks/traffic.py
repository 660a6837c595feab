"""Bytes a step between nodes, by the kernel's counters, for every layout beside its stock dense twin."""

import argparse
from dataclasses import dataclass, replace

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.network import Network
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.planner.estimate import sent_bytes
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.training.backends import BACKENDS, DTYPES, Setup
from lowrank_tools.training.models import PRESETS

from .harness import job


@dataclass
class Traffic:
    """Bytes that a node sends in a step."""

    kernel: float
    own: float
    gathers: float


def measure(cluster: Cluster, setup: Setup, model: str, steps: int) -> Traffic:
    """After two steps, which set frameworks up. Bytes do not depend on the batch, so it is tiny."""
    cluster.run(job.start, "traffic", job.Job, setup, replace(PRESETS[model], sequence_length=8), 1)
    cluster.run(job.whole_steps, "traffic", 2)
    before = cluster.run(job.own_bytes, "traffic")[0]
    kernel, _ = cluster.count(job.whole_steps, "traffic", steps)
    own = {kind: size - before[kind] for kind, size in cluster.run(job.own_bytes, "traffic")[0].items()}
    cluster.run(job.stop, "traffic")
    return Traffic(kernel / steps, sum(own.values()) / steps, own.get("gathers", 0) / steps)


def _row(cluster: Cluster, setup: Setup, model: str, nodes: int) -> dict[str, str]:
    node_size, ours = cluster.size // nodes, measure(cluster, setup, model, 6)
    stock = measure(cluster, replace(setup, dense=True), model, 1)
    planned = sent_bytes(describe_model(model), {}, DTYPES[setup.dtype].itemsize, nodes, node_size, setup.backend)
    return {
        "Nodes × ranks": f"{nodes} × {node_size}",
        "Back end": setup.backend + ("" if setup.dtype == "fp32" else f", {setup.dtype}"),
        "Stock": units.size(stock.kernel),
        "lowrank": units.size(ours.kernel),
        "Saving": f"{stock.kernel / ours.kernel:.1f}×",
        "Against a plain all-reduce": f"{planned.all_reduce / ours.kernel:.1f}×",
        "Over gathers alone": f"{ours.kernel / ours.gathers:.2f}×" if ours.gathers else "",
        "Own count": f"{ours.own / ours.kernel - 1:+.1%}",
        "`lowrank plan`": f"{planned.total / ours.kernel - 1:+.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="10m")
    model, rows = parser.parse_args().model, []
    every = [Setup(backend, {"max_grad_norm": 1.0}) for backend in BACKENDS]
    layouts = {(2, 1): [*every, replace(every[2], dtype="bf16")], (2, 2): every, (4, 1): every[-1:], (8, 1): every[-1:]}
    for (nodes, node_size), setups in layouts.items():
        with Network(nodes) as network, Cluster(nodes, node_size, network) as cluster:
            rows += [_row(cluster, setup, model, nodes) for setup in setups]
    publish("traffic", markdown(rows))


if __name__ == "__main__":
    main()
