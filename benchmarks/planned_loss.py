"""The time to AdamW's loss that `lowrank plan` predicts, against six real runs that it was not made from."""

import argparse
import json
import math
import tempfile
import timeit
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from benchmarks.harness import real_runs
from benchmarks.harness.cluster import Cluster
from benchmarks.harness.ledger import Ledger
from benchmarks.harness.network import Network
from benchmarks.harness.panel.contestant import Run
from benchmarks.harness.panel.studies import tuned_adamw
from benchmarks.harness.panel.workload import SEQUENCE_LENGTH, Workload
from benchmarks.harness.tables import RESULTS, markdown, publish
from lowrank_tools import units
from lowrank_tools.planner import estimate
from lowrank_tools.planner.choice import choose
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.planner.to_the_loss import Goal, best_dense

from .planned_time import MEMORY_SPEED

RESULTS_FILE = RESULTS / "planned_loss.json"
STARTS = {
    "Llama": Run(Workload("llama", 128, "code", 1024, 160, 1024), "dense", 2e-3, 2.4e-2, beta1=0.65),
    "GPT-2": Run(Workload("gpt2", 64, "prose", 1024, 160, 2048), "dense", 4e-3, 2.4e-2, beta1=0.65),
}
"""Neither is on the panel. AdamW's search begins at these rates."""
TIMED_STEPS, WARM_STEPS = 30, 4
OTHER_LENGTH = 1.3


class Case(NamedTuple):
    workload: str
    settings: dict[str, Any]
    link: str
    padding: float = 0.25


CASES = [
    Case("Llama", {"bits": 1.07, "rule": "eigen"}, "10Mbps"),
    Case("Llama", {"bits": 0.32, "rule": "eigen"}, "2Mbps"),
    Case("Llama", {"bits": 1.07, "rule": "adam"}, "4Mbps"),
    Case("GPT-2", {"bits": 0.53, "rule": "eigen"}, "1Mbps"),
    Case("GPT-2", {"bits": 0.24, "local_steps": 10}, "500kbps"),
    Case("GPT-2", {"bits": 1.07, "rule": "eigen"}, "1Gbps", padding=0),
]


@dataclass(frozen=True)
class Padded(estimate.Workload):
    """The sleep lengthens the pass, and does not slow the optimizer's matmuls."""

    padding: float = 0.0

    @property
    def pass_seconds(self) -> float:
        return super().pass_seconds + self.padding


def _for_steps(run: Run, steps: float, **changes: Any) -> Run:
    return replace(run, workload=replace(run.workload, steps=round(steps)), **changes)


def _measure(case: Case, adamw: Run, target: float, novels: Path, cluster: Cluster) -> dict[str, float]:
    """A schedule fixes a run's length, so the steps for the loss come from a power law through two whole runs."""
    assert cluster.network is not None

    def step_seconds(contestant: str, steps: int) -> float:
        run = _for_steps(adamw, WARM_STEPS + steps, contestant=contestant, settings=json.dumps(case.settings))
        return fmean(cluster.run(real_runs.train, run, novels, case.padding)[0].seconds[WARM_STEPS:])

    def loss(steps: float) -> float:
        run = _for_steps(adamw, steps, contestant="lowrank", settings=json.dumps(case.settings))
        return cluster.run(real_runs.train, run, novels)[0].loss

    cluster.network.limit(None)
    first = loss(steps := adamw.workload.steps)
    ratio = OTHER_LENGTH if first > target else 1 / OTHER_LENGTH
    needed = steps * ratio ** (math.log(target / first) / math.log(loss(ratio * steps) / first))
    times = {"limit": step_seconds("limit", TIMED_STEPS // 2)}
    cluster.network.limit(units.read_rate(case.link))
    return times | {"steps": needed, "lowrank": step_seconds("lowrank", TIMED_STEPS), "dense": step_seconds("dense", 2)}


def measure(novels: Path) -> dict[str, Any]:
    with Network(2) as network, Cluster(2, 1, network) as cluster, tempfile.TemporaryDirectory() as folder:

        def trained(run: Run) -> dict[str, Any]:
            return {"loss": cluster.run(real_runs.train, run, novels)[0].loss}

        for start in STARTS.values():
            start.workload.corpus(novels, 0)  # The ranks find its tokens cached.
        trials = Ledger(Path(folder) / "adamw.jsonl", trained, lambda run: "")
        tuned = {name: tuned_adamw(trials, start) for name, start in STARTS.items()}
        runs = [
            _measure(case, tuned[case.workload], trials[tuned[case.workload]]["loss"], novels, cluster)
            for case in CASES
        ]
    small = torch.ones(64, 64)
    return {"kernel_seconds": timeit.timeit(lambda: small * small, number=10_000) / 10_000, "runs": runs}


def _row(case: Case, measured: dict[str, float], kernel_seconds: float) -> dict[str, object]:
    """The planner is told the speed of the compute, and the time of a small kernel."""
    workload, link = STARTS[case.workload].workload, units.read_rate(case.link)
    with tempfile.TemporaryDirectory() as folder:
        config: Any = workload.model(0).config
        config.save_pretrained(folder)
        shape = replace(describe_model(folder), sequence_length=SEQUENCE_LENGTH)

    def work(flops: float, padding: float = 0.0) -> Padded:
        rates = link, 0.0, flops, flops, flops, flops, MEMORY_SPEED, math.inf, math.inf, kernel_seconds
        return Padded(shape, workload.batch_tokens // 2, 4, estimate.Hardware(2, 1, *rates), padding=padding)

    passes = work(work(1).pass_seconds / (measured["limit"] - case.padding), case.padding)
    goal, dense = Goal(workload.steps * passes.batch, passes.batch, None, None, None), best_dense(passes, 0.5)
    choice = choose(passes, case.settings, may_batch=False)
    planned, seconds = goal.of_lowrank(choice)["seconds"], measured["steps"] * measured["lowrank"]
    planned_gain = goal.reached_by(dense.work, dense.estimate)["seconds"] / planned
    return {
        "Run": f"{case.workload}, " + ", ".join(f"`{key}` {value}" for key, value in case.settings.items()),
        "Link": units.rate(link),
        "Time": units.duration(seconds),
        "Its error": f"{planned / seconds - 1:+.0%}",
        "In the step": f"{choice.estimate.seconds / measured['lowrank'] - 1:+.0%}",
        "In the tokens": f"{choice.tokens * workload.steps / measured['steps'] - 1:+.0%}",
        "Gain, planned / real": f"{planned_gain:.2f} / {workload.steps * measured['dense'] / seconds:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", help="the novels; without them, the stored runs are planned again"
    )
    if novels := parser.parse_args().data:
        RESULTS_FILE.write_text(json.dumps(measure(novels), indent=1) + "\n")
    stored = json.loads(RESULTS_FILE.read_text())
    rows = [_row(case, measured, stored["kernel_seconds"]) for case, measured in zip(CASES, stored["runs"])]
    publish("planned loss", markdown(rows))


if __name__ == "__main__":
    main()
