"""The step time that `lowrank plan` predicts, against that measured on shaped links. It needs both cores to itself."""

from statistics import fmean, median

from lowrank_tools import units
from lowrank_tools.estimate import Hardware, Workload
from lowrank_tools.models import PRESETS
from lowrank_tools.shapes import describe_model

from .speed import MODEL, on_links
from .speed_report import LIMIT, OURS
from .tables import markdown, publish

SEQUENCES, DENSE = 8, "stock HSDP"
MEMORY_SPEED = 10e9
"""Assumed, for one core."""


def main() -> None:
    results, rows = on_links(SEQUENCES, (LIMIT, *OURS, DENSE)), []

    def workload(link: float, flops: float) -> Workload:
        hardware = Hardware(2, 1, link, 0, flops, flops, MEMORY_SPEED, float("inf"))
        return Workload(describe_model(MODEL), SEQUENCES * PRESETS[MODEL].sequence_length, 4, hardware)

    flops = workload(1, 1).pass_seconds / median(results["times"]["unshaped"][LIMIT])
    for multiple, rate in results["rates"].items():
        work, measured = workload(rate, flops), results["times"][multiple]
        planned = dict.fromkeys(OURS, work.lowrank("zero2", {})) | {DENSE: work.dense(across_nodes=False)}
        errors = {name: f"{estimate.seconds / fmean(measured[name]) - 1:+.0%}" for name, estimate in planned.items()}
        rows.append({"All-reduce / compute": f"{multiple}×", "Link": units.rate(rate)} | errors)
    publish("planned time", markdown(rows))


if __name__ == "__main__":
    main()
