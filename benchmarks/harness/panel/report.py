"""The quality benchmark's tables and plot. Asking for a figure trains what it needs."""

import json
from dataclasses import replace
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.tables import CURVES_FILE, DOCS, markdown, publish
from lowrank_tools.planner.measured import Measurement

from . import for_the_planner, studies
from .comparison import Comparison, compare, extra_tokens, mean_of
from .contestant import Run
from .studies import BUDGETS, HELD_OUT, PANEL, RIVALS_ON, TIGHT_BITS, TUNING, WIDTHS, seeds_of, tuned_adamw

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
                "AdamW's loss": f"{fmean(results[run]['loss'] for run in studies.over_seeds(adamw)):.3f}",
            }
        )
    publish("quality: workloads", markdown(rows))


def rule(name: str, results: Ledger) -> None:
    adamw = _baselines(results)
    means = _publish_rule(results, f"quality: {name}", name, adamw)
    largest = max(results[run]["parameters"] for run in adamw.values())
    for_the_planner.record([Measurement(name, None, None, mean.bits, mean.gap, largest) for mean in means])


def held_out(results: Ledger) -> None:
    """Run this only for defaults that have been fixed."""
    _publish_rule(results, "quality: held out", "eigen", _baselines(results, HELD_OUT))


def ceilings(results: Ledger) -> None:
    rows = []
    for name, adamw in _baselines(results).items():
        tuned = studies.tuned_entries(results, adamw, studies.CEILINGS)
        rows.append({"Workload": name} | {label: str(compare(results, run, adamw)) for label, run in tuned})
    publish("quality: ceilings", markdown(rows))


def _baselines(results: Ledger, starts: dict[str, Run] = TUNING) -> dict[str, Run]:
    return {name: tuned_adamw(results, start) for name, start in starts.items()}


def _publish_rule(results: Ledger, table: str, rule: str, adamw: dict[str, Run]) -> list[Comparison]:
    """Return the mean over the workloads, at each budget."""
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
        means.append(found[MEAN])
        for name, row in rows.items():
            row.update(zip(headings, (str(found[name]), f"{found[name].lag:+.1%}", f"{tokens[name]:+.0%}")))
    note = f"\nBits sent for a parameter in a step: {sent[0]} at the default budget, and {sent[1]} at the other.\n"
    publish(table, markdown(list(rows.values())) + note)
    return means


def widths(results: Ledger) -> None:
    rows = []
    for width, start in WIDTHS.items():
        adamw = tuned_adamw(results, start)
        ranks = studies.ranks_as_of_7b(width)
        runs = [studies.with_rule(results, adamw, name, json.dumps(ranks)) for name in ("adam", "muon")]
        runs.append(replace(runs[0], settings=json.dumps({"rank": ranks["rank"]})))
        adam, muon, even = (compare(results, run, adamw, studies.SEEDS) for run in runs)
        row = {"Width": width, "Ranks": "{rank}, {embedding_rank}".format(**ranks), "Bits": f"{adam.bits:.2f}"}
        row |= {"AdamW's loss": f"{results[adamw]['loss']:.3f}", "The rule `adam`": adam, "Muon's rule": muon}
        rows.append(row | {"`adam`, embeddings at an eighth": even})
    publish("quality: widths", markdown(rows))


def rivals(results: Ledger) -> None:
    adamw = tuned_adamw(results, PANEL[RIVALS_ON])
    entries = [(name, run, compare(results, run, adamw)) for name, run in studies.tuned_entries(results, adamw)]
    entries.sort(key=lambda entry: (BUDGETS.index(entry[1].bits), entry[2].gap))
    rows = [
        {
            "Contestant": name,
            "Bits": f"{found.bits:.2f}",
            "Saving: bf16, fp32": f"{16 / found.bits:.3g}×, {32 / found.bits:.3g}×",
            "Against AdamW": found,
            "Tokens": _tokens(extra_tokens(results, adamw, found.gap)),
            "Best trial": _trial(run, adamw),
        }
        for name, run, found in entries
    ]
    publish("quality: rivals", markdown(rows))
    _plot([(name, found) for name, _, found in entries])
    best = {name: run for name, run, _ in entries if run.bits is None}
    raced = {"adamw": adamw, "powersgd": best["PowerSGD"], "lowrank": replace(adamw, contestant="lowrank")}
    CURVES_FILE.write_text(json.dumps({name: results[run]["curve"] for name, run in raced.items()}) + "\n")


def _tokens(extra: float) -> str:
    return f"{extra:+.0%}" if extra < 2 else "over +200%"


def _trial(run: Run, adamw: Run) -> str:
    knobs = {"lr": "rate", "embedding_lr": "embedding rate", "beta1": "β1", "muon_momentum": "momentum"}
    knobs |= {"outer_momentum": "outer momentum", "outer_lr": "outer rate"}
    changed = [
        f"{label} {getattr(run, knob):g}" for knob, label in knobs.items() if getattr(run, knob) != getattr(adamw, knob)
    ]
    return ", ".join(changed) or "AdamW's"


def _plot(entries: list[tuple[str, Comparison]]) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(studies.ENTRIES):
        points = sorted((found.bits, 100 * found.gap) for each, found in entries if each == name)
        style = {"linewidth": 3} if name.startswith("lowrank") else {"linewidth": 1.2, "marker": "os"[index // 10]}
        axes.plot(*zip(*points), label=name, **{"marker": "o"} | style)
    axes.axhline(0, color="grey", linestyle=":", zorder=0)
    axes.set_yscale("symlog", linthresh=3)
    axes.set(xscale="log", xlabel="Bits for a parameter in a step", ylabel="Validation loss against AdamW's, %")
    axes.set_xticks([0.32, 1, 2, 16, 32], ["0.32", "1", "2", "16", "32"])
    axes.set_yticks([-1, 0, 1, 2, 3, 10, 30], ["−1", "0", "1", "2", "3", "10", "30"])
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(DOCS / "quality.png", dpi=100)


def settings(results: Ledger) -> None:
    adamw, rows = tuned_adamw(results, PANEL[RIVALS_ON]), []
    default = replace(adamw, contestant="lowrank")
    variants = {"the defaults": default, "half the rate": replace(default, lr=default.lr / 2)}
    variants["twice the rate"] = replace(default, lr=default.lr * 2)
    for key, value in studies.VARIANTS:
        variants[f"`{key}` {json.dumps(value)}"] = replace(default, settings=json.dumps({key: value}))
    for label, run in variants.items():
        found = compare(results, run, adamw)
        rows.append({"With": label, "Bits": f"{found.bits:.2f}", "Against AdamW": found})
    publish("quality: settings", markdown(rows))
