"""The quality benchmark's tables. Asking for a figure trains what it needs."""

import json
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.tables import markdown, publish
from lowrank_tools.planner.measured import Measurement

from . import for_the_planner, studies
from .comparison import Comparison, compare, extra_tokens, mean_of
from .contestant import Run
from .studies import HELD_OUT, PANEL, RIVALS_ON, SEEDS, TIGHT_BITS, TUNING, WIDTHS, seeds_of, tuned_adamw

FAMILIES = {"llama": "Llama", "gpt2": "GPT-2", "mixtral": "Mixtral"}
MEAN = "**Mean**"
COLUMNS = {
    None: ("Default budget", "Lag", "Tokens"),
    TIGHT_BITS: (f"{TIGHT_BITS} bits", "Lag there", "Tokens there"),
}


def workloads(results: Ledger) -> None:
    rows = []
    for name, adamw in _baselines(results).items():
        workload = adamw.workload
        parameters = results[adamw]["parameters"] / 1e6
        rows.append(
            {
                "Workload": name,
                "Model": f"{FAMILIES[workload.family]}, width {workload.width}, {parameters:.2f}M",
                "Text, vocabulary": f"{workload.text}, {workload.vocabulary:,}",
                "Steps × tokens": f"{workload.steps:,} × {workload.batch_tokens:,}",
                "Recipe": workload.recipe,
                "Rate, embedding rate, β1": f"{adamw.lr:g}, {adamw.embedding_lr:g}, {adamw.beta1:g}",
                "AdamW's loss": _mean_loss(results, adamw),
            }
        )
    publish("quality: workloads", markdown(rows))


def rule(name: str, results: Ledger) -> None:
    adamw = _baselines(results)
    means = _publish_rule(results, f"quality: {name}", name, adamw)
    largest = max(results[run]["parameters"] for run in adamw.values())
    rows = [Measurement(name, None, None, mean.bits, mean.gap, largest, fmean(more), max(more)) for mean, more in means]
    for_the_planner.record(rows)


def held_out(results: Ledger) -> None:
    """Run this only for defaults that have been fixed."""
    _publish_rule(results, "quality: held out", "eigen", _baselines(results, HELD_OUT))


def _mean_loss(results: Ledger, adamw: Run) -> str:
    return f"{fmean(results[run]['loss'] for run in studies.over_seeds(adamw)):.3f}"


def _baselines(results: Ledger, starts: dict[str, Run] = TUNING) -> dict[str, Run]:
    return {name: tuned_adamw(results, start) for name, start in starts.items()}


def _publish_rule(
    results: Ledger, table: str, rule: str, adamw: dict[str, Run]
) -> list[tuple[Comparison, list[float]]]:
    """Return, for each budget, the mean over the workloads and the extra tokens of each."""
    runs = {name: studies.with_rule(results, run, rule) for name, run in adamw.items()}
    rows = {name: {"Workload": name} for name in (*runs, MEAN)}
    sent, means = [], []
    for bits, headings in COLUMNS.items():
        found = {
            name: compare(results, replace(run, bits=bits), adamw[name], seeds_of(run)) for name, run in runs.items()
        }
        tokens = {name: extra_tokens(results, adamw[name], found[name].gap) for name in runs}
        sent.append(" to ".join(f"{end(each.bits for each in found.values()):.2f}" for end in (min, max)))
        found[MEAN], tokens[MEAN] = mean_of(list(found.values())), fmean(tokens.values())
        means.append((found[MEAN], [tokens[name] for name in runs]))
        for name, row in rows.items():
            row.update(zip(headings, (str(found[name]), f"{found[name].lag:+.1%}", f"{tokens[name]:+.0%}")))
    note = f"\nBits sent for a parameter in a step: {sent[0]} at the default budget, and {sent[1]} at the other.\n"
    publish(table, markdown(list(rows.values())) + note)
    return means


def widths(results: Ledger) -> None:
    rows = []
    for width, start in WIDTHS.items():
        adamw = tuned_adamw(results, start)
        row = {"Width": width, "Parameters": f"{results[adamw]['parameters'] / 1e6:.2f}M"}
        row["AdamW's loss"] = _mean_loss(results, adamw)
        found = compare(results, studies.with_rule(results, adamw, "eigen"), adamw, SEEDS)
        rows.append(row | {"Bits": f"{found.bits:.2f}", "Against AdamW": found})
    publish("quality: widths", markdown(rows))


def rivals(results: Ledger) -> None:
    """The default rule gets no trial of its own here, as a user would give it none."""
    adamw, rows = tuned_adamw(results, PANEL[RIVALS_ON]), []
    for bits, names in studies.CLOSEST.items():
        runs = {"**lowrank**": replace(studies.with_rule(results, adamw, "eigen"), bits=bits)}
        runs |= {name: studies.tuned_entry(results, adamw, name, bits) for name in names}
        rows += _ranking(results, runs, adamw, SEEDS)
    publish("quality: rivals", markdown(rows))


def more_rivals(results: Ledger) -> None:
    adamw = tuned_adamw(results, PANEL[RIVALS_ON])
    runs = {name: studies.tuned_entry(results, adamw, name) for name in studies.OTHER_RIVALS}
    publish("quality: more rivals", markdown(_ranking(results, runs, adamw, SEEDS[:1])))


def _ranking(results: Ledger, runs: dict[str, Run], adamw: Run, seeds: Sequence[int]) -> list[dict[str, object]]:
    found = {name: compare(results, run, adamw, seeds) for name, run in runs.items()}
    return [
        {
            "Contestant": name,
            "Bits": f"{found[name].bits:.2f}",
            "Against AdamW": found[name],
            "Tokens": _tokens(extra_tokens(results, adamw, found[name].gap)),
            "Best trial": _trial(runs[name], adamw),
        }
        for name in sorted(runs, key=lambda name: found[name].gap)
    ]


def _tokens(extra: float) -> str:
    return f"{extra:+.0%}" if extra < 2 else "over +200%"


def _trial(run: Run, adamw: Run) -> str:
    knobs = {"lr": "rate", "embedding_lr": "embedding rate", "beta1": "β1", "muon_momentum": "momentum"}
    knobs |= {"outer_momentum": "outer momentum", "outer_lr": "outer rate"}
    changed = [
        f"{label} {getattr(run, knob):g}" for knob, label in knobs.items() if getattr(run, knob) != getattr(adamw, knob)
    ]
    return ", ".join(changed) or "AdamW's"


def settings(results: Ledger) -> None:
    adamw, rows = tuned_adamw(results, PANEL[RIVALS_ON]), []
    default = studies.with_rule(results, adamw, "eigen")
    variants = {"the defaults": default, "half the rate": replace(default, lr=default.lr / 2)}
    variants["twice the rate"] = replace(default, lr=default.lr * 2)
    for changes in studies.VARIANTS:
        label = ", ".join(f"`{key}` {json.dumps(value)}" for key, value in changes.items())
        variants[label] = replace(default, settings=json.dumps(changes))
    for label, run in variants.items():
        found = compare(results, run, adamw)
        rows.append({"With": label, "Bits": f"{found.bits:.2f}", "Against AdamW": found})
    publish("quality: settings", markdown(rows))
