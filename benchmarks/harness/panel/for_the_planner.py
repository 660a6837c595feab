"""The losses that `lowrank plan` quotes."""

import json
from dataclasses import replace

from benchmarks.harness.ledger import Ledger
from lowrank_tools.planner.measured import FILE, Measurement

from . import local_report, studies
from .comparison import compare, mean_of
from .studies import PANEL, tuned_adamw


def write(results: Ledger) -> None:
    rows = [*_every_step(results), *_local_steps(results)]
    rounded = (row._replace(bits=round(row.bits, 3), gap=round(row.gap, 4)) for row in rows)
    FILE.write_text("[\n" + ",\n".join(json.dumps(row._asdict()) for row in rounded) + "\n]\n", encoding="utf-8")


def _every_step(results: Ledger) -> list[Measurement]:
    """Means over the workloads on which AdamW does not stall."""
    baselines = [tuned_adamw(results, start) for name, start in PANEL.items() if name != studies.ADAMW_STALLS_ON]
    largest, rows = max(results[adamw]["parameters"] for adamw in baselines), []
    for rule in ("adam", "muon"):
        runs = [studies.with_rule(results, adamw, rule) for adamw in baselines]
        for bits in studies.BUDGETS:
            pairs = ((replace(run, bits=bits), adamw) for run, adamw in zip(runs, baselines))
            mean = mean_of([compare(results, run, adamw, studies.seeds_of(run)) for run, adamw in pairs])
            rows.append(Measurement(rule, None, None, mean.bits, mean.gap, largest))
    return rows


def _local_steps(results: Ledger) -> list[Measurement]:
    adamw, large = tuned_adamw(results, PANEL["Long run"]), local_report.large_batch_adamw(results)
    runs = [local_report.tuned(results, adamw, local_report.OURS, bits) for bits in local_report.LOCAL_STEPS]
    runs += local_report.variants(results, adamw).values()
    pairs = [(run, adamw) for run in runs if run.contestant == "local steps" and run.seed == 0]
    pairs += [(run, large) for run in local_report.large_batch_runs(large)]
    rows = []
    for run, baseline in pairs:
        found, options, parameters = (
            compare(results, run, baseline),
            json.loads(run.settings),
            results[run]["parameters"],
        )
        rows.append(Measurement(run.rule, options["local_steps"], run.nodes, found.bits, found.gap, parameters))
    return rows
