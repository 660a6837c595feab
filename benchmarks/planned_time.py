"""The step time that `lowrank plan` predicts, against what the speed benchmark measured on shaped links."""

import json
import math
from statistics import fmean
from typing import Any

from benchmarks.harness.contestants import CONTESTANTS, OURS, WITH_ADAM
from benchmarks.harness.speed_report import RESULTS_FILE, compute, seconds
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.planner.estimate import DENSE_OVERLAP, Hardware, Workload
from lowrank_tools.planner.shapes import describe_model

DENSE = {"stock DDP": DENSE_OVERLAP, "stock HSDP": 0.0}
"""With what each overlaps. FSDP has no streams on CPU, so it waits for every transfer."""
PLANNED = (*OURS, WITH_ADAM, *DENSE)
MEMORY_SPEED = 10e9
"""Assumed, for one core."""


def error(shaped: dict[str, Any], link: dict[str, Any], name: str) -> float:
    def workload(flops: float) -> Workload:
        hardware = Hardware(2, 1, link["rate"], 0, flops, flops, flops, flops, MEMORY_SPEED, math.inf, math.inf, 0)
        return Workload(describe_model(shaped["model"]), shaped["tokens"], 4, hardware)

    work = workload(workload(1).pass_seconds / fmean(compute(link, name)))
    settings = CONTESTANTS[name][1].settings
    planned = work.dense(False, DENSE[name], wire_bytes=4) if name in DENSE else work.lowrank("zero2", settings)
    return planned.seconds / fmean(seconds(link["steps"][name])) - 1


def main() -> None:
    shaped = json.loads(RESULTS_FILE.read_text())["shaped"]
    rows = [
        {"All-reduce / compute": f"{multiple}×", "Link": units.rate(link["rate"])}
        | {name: f"{error(shaped, link, name):+.0%}" for name in PLANNED}
        for multiple, link in shaped["links"].items()
    ]
    publish("planned time", markdown(rows))


if __name__ == "__main__":
    main()
