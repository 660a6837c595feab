"""The tokens by which the benchmarks of speed multiply their step times."""

import json
from collections.abc import Mapping, Sequence

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.tables import TOKENS_FILE

from . import local_report, studies
from .comparison import compare, extra_tokens
from .contestant import Run


def _needed(results: Ledger, runs: Mapping[str, Run], adamw: Run, seeds: Sequence[int]) -> dict[str, float]:
    gaps = {name: compare(results, run, adamw, seeds).gap for name, run in runs.items()}
    return {name: round(1 + extra_tokens(results, adamw, gap), 3) for name, gap in gaps.items()}


def record(results: Ledger) -> None:
    short, long = (studies.tuned_adamw(results, studies.PANEL[name]) for name in ("Llama", "Long run"))
    on_short = {rule: studies.with_rule(results, short, rule) for rule in ("eigen", "adam")}
    on_short["PowerSGD"] = studies.tuned_entry(results, short, "PowerSGD")
    every_step = local_report.every_step(long)
    on_long = {"eigen": every_step["lowrank"][0], "PowerSGD": every_step["PowerSGD"][0]}
    on_long["local Muon"] = local_report.tuned(results, long, local_report.OURS, 0.064)
    on_long["local AdamW"] = local_report.first_trial(long, local_report.OURS, 0.064, rule="adam")
    needed = {
        "Llama": _needed(results, on_short, short, studies.SEEDS),
        "Long run": _needed(results, on_long, long, [0]),
    }
    TOKENS_FILE.write_text(json.dumps(needed) + "\n")
