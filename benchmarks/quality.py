"""Validation loss against bits, on a panel of workloads, beside AdamW and rivals. Stop it and run it again at will."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.panel import bf16, for_the_races, local_report, report
from benchmarks.harness.panel.results import open_results
from benchmarks.harness.tables import RESULTS

PARTS: dict[str, Callable[[Ledger], None]] = {"workloads": report.workloads}
PARTS |= {rule: partial(report.rule, rule) for rule in ("adam", "eigen", "muon")}
PARTS |= {"held-out": report.held_out, "widths": report.widths, "rivals": report.rivals}
PARTS |= {"more-rivals": report.more_rivals, "settings": report.settings}
PARTS |= {"local": local_report.rivals, "local-large-batch": local_report.large_batch}
PARTS |= {"local-advised": local_report.advised, "local-planner": local_report.record_for_the_planner}
PARTS["tokens"] = for_the_races.record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--results", type=Path, default=RESULTS / "quality.jsonl", help="runs in it are not repeated")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the tables to make")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results = open_results(args.data, args.results)
    with bf16.widened_matmuls(not bf16.has_instructions()):
        for part in args.only:
            PARTS[part](results)


if __name__ == "__main__":
    main()
