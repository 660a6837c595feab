"""Validation loss against bytes, for lowrank and its rivals, on a corpus of novels. Stop it and run it again at
will."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .quality_report import write_report
from .quality_run import Results, Run

SMALL, LARGE = "micro", "tiny"
BUDGETS = (10, 30, 100)
SEEDS = (0, 1, 2)
TRIALS = 9
LONG_STEPS = 4600
"""20 tokens for each of the small model's parameters."""
BETAS = (0.3, 0.5, 0.65, 0.8, 0.9, 0.95)
RIVALS = ("powersgd", "galore", "tsr-adam")


def _neighbour(run: Run, knob: str, direction: int) -> Run:
    if knob == "beta1":
        return replace(run, beta1=BETAS[min(max(BETAS.index(run.beta1) + direction, 0), len(BETAS) - 1)])
    if knob == "lr":
        return replace(run, lr=float(f"{run.lr * 1.5**direction:.3g}"))
    return replace(run, embedding_lr_factor=run.embedding_lr_factor * 2.0**direction)


def search(results: Results, best: Run, trials: int = TRIALS) -> Run:
    """Walk each knob in turn for as long as the loss falls, within the same number of trials for everyone."""
    tried = {best}
    for knob in ("lr", "beta1", "embedding_lr_factor"):
        start = best
        for direction in (1, -1):
            if best != start:
                break
            while True:
                candidate = _neighbour(best, knob, direction)
                if candidate in tried or len(tried) >= trials:
                    break
                tried.add(candidate)
                if results[candidate]["loss"] >= results[best]["loss"]:
                    break
                best = candidate
    return best


def experiments(results: Results) -> Iterator[tuple[str, str, list[Run]]]:
    """(table, label, runs), the most telling first. Later rows use what earlier searches found."""
    adamw = {}
    for model, lr in ((SMALL, 3e-3), (LARGE, 2e-3)):
        adamw[model] = base = search(results, Run("adamw", model, lr, 0.8, 4.0))
        yield f"headline {model}", "adamw", [replace(base, seed=seed) for seed in SEEDS]
        for budget in (30, 100):
            runs = [replace(base, contestant="lowrank", budget=budget, seed=seed) for seed in SEEDS]
            yield f"headline {model}", f"lowrank {budget}", runs

    ours = replace(adamw[SMALL], contestant="lowrank", budget=30)
    tuned = {}
    yield f"rivals {SMALL}", "adamw", [adamw[SMALL]]
    for name in ("lowrank", *RIVALS):
        start = replace(ours, contestant=name, **({"lr": 1e-2} if name in ("galore", "tsr-adam") else {}))  # type: ignore[arg-type]
        tuned[name] = search(results, start)
        for budget in BUDGETS:
            run = tuned[name] if budget == 30 else search(results, replace(tuned[name], budget=budget), trials=3)
            yield f"rivals {SMALL}", f"{name} {budget}", [run]
    for name, limit in (("muon", None), ("diloco", 30)):
        tuned[name] = search(results, replace(adamw[SMALL], contestant=name, budget=limit))
        yield f"rivals {SMALL}", f"{name} {limit or ''}".strip(), [tuned[name]]

    long = search(results, replace(adamw[SMALL], steps=LONG_STEPS), trials=3)
    yield "long", "adamw", [long]
    for budget in (30, 100):
        yield "long", f"lowrank {budget}", [replace(long, contestant="lowrank", budget=budget)]

    yield "tuning", "adamw", [adamw[SMALL]]
    for budget in (20, 30, 45, 60):
        yield "tuning", f"compression {budget}", [replace(ours, budget=budget)]
    for factor in (0.5, 2):
        yield "tuning", f"lr x {factor}", [replace(ours, lr=ours.lr * factor)]
    variants: list[dict[str, Any]] = [{"refresh_every": every} for every in (2, 3, 8)]
    variants += [{"residual": False}, {"equalize": False}, {"wire_bits": 16}]
    for settings in variants:
        yield "tuning", json.dumps(settings), [replace(ours, settings=json.dumps(settings))]
    for rank in (4, 8, 16):
        yield "tuning", f"rank {rank}", [replace(ours, budget=None, settings=json.dumps({"rank": rank}))]
    for base in (adamw[SMALL], ours):
        yield "batch 64", base.contestant, [replace(base, batch_size=64)]

    yield f"rivals {LARGE}", "adamw", [adamw[LARGE]]
    for name, run in tuned.items():
        carried = replace(run, model=LARGE, lr=float(f"{run.lr * adamw[LARGE].lr / adamw[SMALL].lr:.3g}"))
        for limit in (30, 100) if name in ("lowrank", "powersgd") else (run.budget and 30,):  # type: ignore[assignment]
            yield f"rivals {LARGE}", f"{name} {limit or ''}".strip(), [replace(carried, budget=limit)]
    powersgd = replace(tuned["powersgd"], steps=LONG_STEPS, lr=float(f"{tuned['powersgd'].lr * long.lr / ours.lr:.3g}"))
    yield "long", "powersgd 30", [powersgd]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    args.output.mkdir(parents=True, exist_ok=True)
    results = Results(args.output / "quality.jsonl", args.data, Path("runs/tokens"))
    tables: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for table, label, runs in experiments(results):
        tables.setdefault(table, {})[label] = [results[run] for run in runs]
        write_report(tables, args.output)


if __name__ == "__main__":
    main()
