"""The speed benchmark's tables and plot."""

import json
from collections.abc import Iterable
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lowrank_tools import units

from .contestants import LIMIT, OURS
from .tables import DOCS, RESULTS, markdown, publish

RESULTS_FILE = RESULTS / "speed.json"
ROUND_TRIP_MS = 60


def steps_to_a_common_loss(contestants: Iterable[str]) -> dict[str, float]:
    """From the best run of each on the quality benchmark's larger model, at a budget of 30."""
    rows = sorted(map(json.loads, (RESULTS / "quality.jsonl").read_text().splitlines()), key=lambda row: -row["loss"])
    wanted = [row for row in rows if (row["run"]["model"], row["run"]["seed"]) == ("tiny", 0)]
    curves = {row["run"]["contestant"]: row["curve"] for row in wanted if row["run"]["budget"] in (None, 30)}
    target = max(curves[name][-1][1] for name in contestants)
    return {name: crossing(curves[name], target) for name in contestants}


def crossing(curve: list[list[float]], loss: float) -> float:
    """Where a curve of (x, loss) first reaches `loss`."""
    x, losses = np.array(curve).T
    return float(np.interp(-loss, -np.minimum.accumulate(losses), x))


def _ratio(times: list[float], limit: float) -> str:
    return f"{fmean(times) / limit:.2f}" + (f" ± {stdev(times) / limit:.2f}" if times[1:] else "")


def write_report(results: dict[str, Any]) -> None:
    times, rates, unshaped = results["times"], results["rates"], results["times"]["unshaped"]
    limit, needed, rows = median(unshaped[LIMIT]), steps_to_a_common_loss(("adamw", "powersgd", "lowrank")), []
    for name, peaks in results["memory"].items():
        row = {"Contestant": name, "Unshaped": ""}
        if name in unshaped:
            row["Unshaped"] = _ratio([ours / theirs for ours, theirs in zip(unshaped[name], unshaped[LIMIT])], 1)
        for multiple, rate in rates.items():
            row[f"{multiple}× ({units.rate(rate)})"] = "" if name == LIMIT else _ratio(times[multiple][name], limit)
        steps = needed["lowrank" if name in OURS else "powersgd" if "PowerSGD" in name else "adamw"] / needed["adamw"]
        row["Time to the loss at 10×"] = f"{steps * fmean(times['10'].get(name, [limit])) / limit:.2f}"
        row["Peak memory"] = _ratio(peaks, fmean(results["memory"][LIMIT]))
        rows.append(row)
    publish("speed", markdown(rows))
    trips = [
        {"`tcp_slow_start_after_idle`": restart} | {name: f"{count:.1f}" for name, count in counts.items()}
        for restart, counts in results["round_trips"].items()
    ]
    publish("round trips", markdown(trips))

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in times["10"]:
        ratios = [fmean(times[multiple][name]) / limit for multiple in rates]
        axes.plot(list(map(float, rates)), ratios, "o-", label=name, linewidth=3 if name in OURS else 1.2)
    axes.axhline(1, color="grey", linestyle=":", label=LIMIT)
    axes.set(xscale="log", yscale="log", xlabel="Time of a dense all-reduce / compute", ylabel="Step time / compute")
    axes.set_xticks([0.1, 1, 10], ["0.1", "1", "10"])
    axes.set_yticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=100)
