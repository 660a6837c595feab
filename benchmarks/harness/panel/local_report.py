"""The quality benchmark's runs, tables and plot for local steps."""

import json
from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.tables import FIGURES, markdown, publish
from lowrank_tools.planner.measured import Measurement

from . import for_the_planner
from .comparison import compare, extra_tokens
from .contestant import Run
from .studies import BUDGETS, PANEL, SEEDS, search, tuned_adamw

LOCAL_STEPS = {0.064: 10, 0.016: 20}
"""By the budget. The long run has at least 100 syncs with either."""
TRIALS = 3
OURS = "lowrank, local steps"
ENTRIES: dict[str, dict[str, Any]] = {
    OURS: {"contestant": "local steps", "rule": "muon", "outer_lr": 0.8, "outer_momentum": 0.6},
    "MuLoCo": {"contestant": "muloco", "rule": "muon", "outer_lr": 0.8, "outer_momentum": 0.6},
    "SparseLoCo": {"contestant": "sparseloco", "rule": "muon", "outer_lr": 1.0, "outer_momentum": 0.0},
    "Streaming DiLoCo": {"contestant": "streaming diloco", "rule": "adam", "outer_lr": 0.8, "outer_momentum": 0.6},
}
"""Where each search begins."""
LARGE_BATCH = replace(PANEL["Large batch"], workload=replace(PANEL["Large batch"].workload, steps=1000))
"""The panel's, made long enough for 100 syncs. No default of local steps was chosen on it."""


def first_trial(adamw: Run, name: str, bits: float, **changes: Any) -> Run:
    """All begin with the rates and inner momenta that served lowrank best in shorter runs."""
    entry, steps = ENTRIES[name] | changes, changes.pop("local_steps", LOCAL_STEPS.get(bits, 10))
    is_muon = entry["rule"] == "muon"
    options = {"local_steps": steps, "sync_delay": max(2, steps // 4)}
    fields: dict[str, Any] = {key: entry[key] for key in ENTRIES[name]}
    fields |= {"beta1": 0.5, "muon_momentum": 0.8} if is_muon else {"beta1": 0.8}
    fields |= {"lr": adamw.lr * (2 if is_muon else 1), "embedding_lr": 2 * adamw.embedding_lr}
    return replace(adamw, bits=bits, settings=json.dumps(options), **fields)


def tuned(results: Ledger, adamw: Run, name: str, bits: float) -> Run:
    return search(results, first_trial(adamw, name, bits), ("outer_momentum", "lr"), TRIALS)


def variants(results: Ledger, adamw: Run) -> dict[str, Run]:
    """Return changes to lowrank's best trial, which get no search of their own."""
    loose = tuned(results, adamw, OURS, 0.064)
    runs = {f"{n} nodes": replace(loose, nodes=n) for n in (2, 8)}
    runs["AdamW as the node's optimizer"] = first_trial(adamw, OURS, 0.064, rule="adam")
    runs["Whole 2-bit deltas"] = replace(loose, bits=0.25)
    return runs


def _row(results: Ledger, run: Run, adamw: Run) -> dict[str, object]:
    found = compare(results, run, adamw, [run.seed])
    return {"Bits": f"{found.bits:.3f}", "Against AdamW": found}


def rivals(results: Ledger) -> None:
    adamw, rows = tuned_adamw(results, PANEL["Long run"]), []
    for bits in LOCAL_STEPS:
        runs = {name: tuned(results, adamw, name, bits) for name in ENTRIES}
        for name, run in sorted(runs.items(), key=lambda item: results[item[1]]["loss"]):
            tokens = extra_tokens(results, adamw, compare(results, run, adamw).gap)
            trial = f"rate {run.lr:g}, outer momentum {run.outer_momentum:g}"
            rows.append({"Contestant": name} | _row(results, run, adamw) | {"Tokens": f"{tokens:+.0%}", "Best": trial})
    publish("local steps: rivals", markdown(rows))
    others = variants(results, adamw).items()
    publish("local steps: variants", markdown([{"With": name} | _row(results, run, adamw) for name, run in others]))
    _plot(results, adamw)


def as_advised(adamw: Run, bits: float) -> Run:
    """The second beta is longer, so that a node's second moment averages as many tokens as dense AdamW's."""
    run = first_trial(adamw, OURS, bits)
    return replace(run, settings=json.dumps(json.loads(run.settings) | {"beta2_power": 1 / run.nodes}))


def advised(results: Ledger) -> None:
    adamw, rows = tuned_adamw(results, PANEL["Long run"]), []
    for bits in LOCAL_STEPS:
        found = compare(results, as_advised(adamw, bits), adamw, SEEDS)
        tokens = extra_tokens(results, adamw, found.gap)
        rows.append({"Bits": f"{found.bits:.3f}", "Against AdamW": found, "Tokens": f"{tokens:+.0%}"})
    publish("local steps: advised", markdown(rows))


def large_batch_adamw(results: Ledger) -> Run:
    return search(results, replace(LARGE_BATCH, lr=4e-3, embedding_lr=1.6e-2), ("beta1", "lr"), TRIALS)


def large_batch_runs(adamw: Run) -> list[Run]:
    return [first_trial(adamw, OURS, bits, local_steps=10) for bits in LOCAL_STEPS]


def large_batch(results: Ledger) -> None:
    adamw = large_batch_adamw(results)
    publish("local steps: large batch", markdown([_row(results, run, adamw) for run in large_batch_runs(adamw)]))


def record_for_the_planner(results: Ledger) -> None:
    adamw, large = tuned_adamw(results, PANEL["Long run"]), large_batch_adamw(results)
    runs = [*(tuned(results, adamw, OURS, bits) for bits in LOCAL_STEPS), *variants(results, adamw).values()]
    pairs = [(run, adamw) for run in runs]
    pairs += [(run, large) for run in large_batch_runs(large)]
    rows = []
    for run, baseline in pairs:
        found, steps = compare(results, run, baseline), json.loads(run.settings)["local_steps"]
        tokens = extra_tokens(results, adamw, found.gap) if baseline is adamw else None
        rows.append(Measurement(run.rule, steps, run.nodes, found.bits, found.gap, results[run]["parameters"], tokens))
    for_the_planner.record(rows)


def every_step(adamw: Run) -> dict[str, list[Run]]:
    """With the hyperparameters that won on the panel."""
    runs = {
        "lowrank": replace(adamw, contestant="lowrank", rule="eigen"),
        "PowerSGD": replace(adamw, contestant="powersgd", beta1=0.3),
    }
    return {name: [replace(run, bits=bits) for bits in BUDGETS] for name, run in runs.items()}


def _plot(results: Ledger, adamw: Run) -> None:
    lines = every_step(adamw) | {name: [tuned(results, adamw, name, bits) for bits in LOCAL_STEPS] for name in ENTRIES}
    lines[OURS].append(variants(results, adamw)["Whole 2-bit deltas"])
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(16, 0, "k*", markersize=12, label="AdamW, bf16 all-reduce")
    for name, runs in lines.items():
        points = sorted((found.bits, 100 * found.gap) for found in (compare(results, run, adamw) for run in runs))
        axes.plot(*zip(*points), "o-", label=name, linewidth=3 if name.startswith("lowrank") else 1.2)
    axes.axhline(0, color="grey", linestyle=":", zorder=0)
    axes.set(xscale="log", xlabel="Bits for a parameter in a step", ylabel="Validation loss against AdamW's, %")
    ticks = [0.01, 0.064, 0.32, 1, 16]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(FIGURES / "local-steps.png", dpi=100)
