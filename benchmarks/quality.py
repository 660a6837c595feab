"""Validation loss against bytes, for lowrank and its rivals, on a corpus of novels. Stop it and run it again at
will."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.quality_report import write_report
from benchmarks.harness.quality_run import Run, open_results
from benchmarks.harness.tables import RESULTS

SMALL, LARGE = "micro", "tiny"
BUDGETS = (10, 30, 100)
SEEDS = (0, 1, 2)
TRIALS = 7
LONG_STEPS = 4600
"""20 tokens for each of the small model's parameters."""
BETAS = (0.3, 0.5, 0.65, 0.8, 0.9, 0.95)
KNOBS = ("lr", "beta1", "embedding_lr_factor")
RIVALS = ("powersgd", "galore", "tsr-adam")


def _neighbour(run: Run, knob: str, direction: int) -> Run:
    if knob == "beta1":
        return replace(run, beta1=BETAS[min(max(BETAS.index(run.beta1) + direction, 0), len(BETAS) - 1)])
    if knob == "lr":
        return replace(run, lr=float(f"{run.lr * 1.5**direction:.3g}"))
    return replace(run, embedding_lr_factor=run.embedding_lr_factor * 2.0**direction)


def search(results: Ledger, best: Run, trials: int = TRIALS, knobs: Sequence[str] = KNOBS) -> Run:
    """Walk each knob in turn for as long as the loss falls, within the same number of trials for everyone."""
    tried = {best}
    for knob in knobs:
        start = best
        for direction in (-1, 1) if knob == "beta1" else (1, -1):
            while len(tried) < trials and (candidate := _neighbour(best, knob, direction)) not in tried:
                tried.add(candidate)
                if results[candidate]["loss"] >= results[best]["loss"]:
                    break
                best = candidate
            if best != start:
                break
    return best


def _seeds(run: Run) -> list[Run]:
    return [replace(run, seed=seed) for seed in SEEDS]


def _scaled(run: Run, factor: float) -> Run:
    return replace(run, lr=float(f"{run.lr * factor:.3g}"))


def experiments(results: Ledger) -> Iterator[tuple[str, str, list[Run]]]:
    """(table, label, runs). Later rows use what earlier searches found."""
    adamw = {}
    for model, lr in ((SMALL, 6.75e-3), (LARGE, 3e-3)):
        adamw[model] = base = search(results, Run("adamw", model, lr, 0.8, 4.0))
        yield f"headline {model}", "adamw", _seeds(base)
        for budget in (30, 45, 100) if model == SMALL else (30, 100):
            yield f"headline {model}", f"lowrank {budget}", _seeds(replace(base, contestant="lowrank", budget=budget))

    ours = replace(adamw[SMALL], contestant="lowrank", budget=30)
    long = search(results, replace(adamw[SMALL], steps=LONG_STEPS), trials=3)
    yield "long", "adamw", [long]
    for budget in (30, 100):
        yield "long", f"lowrank {budget}", [replace(long, contestant="lowrank", budget=budget)]

    tuned = {}
    yield f"rivals {SMALL}", "adamw", _seeds(adamw[SMALL])
    for budget in BUDGETS:
        tuned[f"lowrank {budget}"] = replace(ours, budget=budget)
        yield f"rivals {SMALL}", f"lowrank {budget}", _seeds(replace(ours, budget=budget))
    tuned["lowrank 100"] = search(results, tuned["lowrank 100"])
    yield f"rivals {SMALL}", "lowrank 100, tuned", _seeds(tuned["lowrank 100"])
    for name in RIVALS:
        close = name == "powersgd"
        start = search(results, replace(ours, contestant=name, lr=ours.lr if close else 0.0152))
        for budget in BUDGETS:
            # What a tighter budget changes most is the best beta1.
            run = start if budget == 30 else search(results, replace(start, budget=budget), 3, ["beta1"])
            tuned[f"{name} {budget}"] = run
            yield f"rivals {SMALL}", f"{name} {budget}", _seeds(run) if close else [run]
    for name, limit in (("muon", None), ("diloco", 30)):
        tuned[name] = search(results, replace(adamw[SMALL], contestant=name, budget=limit))
        yield f"rivals {SMALL}", name, [tuned[name]]

    yield "tuning", "adamw", [adamw[SMALL]]
    yield "tuning", "compression 30", [ours]
    for factor in (0.5, 2):
        yield "tuning", f"lr × {factor}", [_scaled(ours, factor)]
    variants: list[dict[str, Any]] = [{"refresh_every": every} for every in (2, 8)]
    for settings in [*variants, {"residual": False}, {"equalize": False}, {"wire_bits": 16}]:
        yield "tuning", json.dumps(settings), [replace(ours, settings=json.dumps(settings))]
    for rank in (4, 8, 32):
        yield "tuning", f"rank {rank}", [replace(ours, budget=None, settings=json.dumps({"rank": rank}))]
    for base in (adamw[SMALL], ours):
        yield "batch 64", base.contestant, [replace(base, batch_size=64)]

    yield f"rivals {LARGE}", "adamw", [adamw[LARGE]]
    for label in ("lowrank 30", "lowrank 100", "powersgd 30", "powersgd 100", "muon"):
        yield f"rivals {LARGE}", label, [_scaled(replace(tuned[label], model=LARGE), adamw[LARGE].lr / ours.lr)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--results", type=Path, default=RESULTS / "quality.jsonl", help="runs in it are not repeated")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results = open_results(args.data, args.results)
    tables: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for table, label, runs in experiments(results):
        tables.setdefault(table, {})[label] = [results[run] for run in runs]
    write_report(tables)


if __name__ == "__main__":
    main()
