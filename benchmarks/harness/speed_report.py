"""The speed benchmark's tables and plot."""

import json
import textwrap
from collections.abc import Iterable
from itertools import product
from statistics import fmean, stdev, variance
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lowrank_tools import units

from .contestants import LIMIT, OURS, POWER_SGD
from .tables import CURVES_FILE, DOCS, RESULTS, markdown, publish

RESULTS_FILE = RESULTS / "speed.json"
ROUND_TRIP_MS = 60
Steps = list[list[float]]
"""Each is a `job.Step`."""


def steps_to_a_common_loss(contestants: Iterable[str]) -> dict[str, float]:
    """As multiples of AdamW's, on the quality benchmark's Llama at the default budget."""
    curves = json.loads(CURVES_FILE.read_text())
    target = max(curves[name][-1] for name in contestants)
    tenths = {name: crossing([[*point] for point in enumerate(curve, 1)], target) for name, curve in curves.items()}
    return {name: tenths[name] / tenths["adamw"] for name in contestants}


def crossing(curve: list[list[float]], loss: float) -> float:
    """Where a curve of (x, loss) first reaches `loss`."""
    x, losses = np.array(curve).T
    return float(np.interp(-loss, -np.minimum.accumulate(losses), x))


def seconds(steps: Steps) -> list[float]:
    return [step[0] for step in steps]


def compute(link: dict[str, Any], name: str) -> list[float]:
    """The limit's seconds in the turns that a contestant ran in."""
    return seconds(link["steps"][LIMIT])[: len(link["steps"][name])]


def _ratio(link: dict[str, Any], name: str) -> float:
    return fmean(seconds(link["steps"][name])) / fmean(compute(link, name))


def _waiting(steps: Steps) -> list[float]:
    return [taken - busy for taken, busy in steps]


def _error(*samples: list[float]) -> float:
    """The standard error of the sum or difference of their means."""
    return sum(variance(values) / len(values) for values in samples) ** 0.5


def _shaped_table(links: dict[str, Any], memory: dict[str, list[int]]) -> str:
    needed, rows, slowest = steps_to_a_common_loss(("adamw", "powersgd", "lowrank")), [], links["10"]
    for name in (name for name in memory if name != LIMIT):
        row = {"Contestant": name}
        for multiple, link in links.items():
            spread = stdev(np.divide(seconds(link["steps"][name]), compute(link, name)).tolist())
            row[f"{multiple}× ({units.rate(link['rate'])})"] = f"{_ratio(link, name):.2f} ± {spread:.2f}"
        row["Waiting at 10×"] = f"{fmean(_waiting(slowest['steps'][name])) / fmean(compute(slowest, name)):.2f}"
        steps = needed["lowrank" if name in OURS else "powersgd" if name == POWER_SGD else "adamw"]
        row["Time to the loss at 10×"] = f"{steps * _ratio(slowest, name):.2f}"
        peaks = [peak / fmean(memory[LIMIT]) for peak in memory[name]]
        rows.append(row | {"Peak memory": f"{fmean(peaks):.2f} ± {stdev(peaks):.2f}"})
    times = "; ".join(f"{name} {fmean(seconds(steps)):.1f} s" for name, steps in slowest["steps"].items())
    in_seconds = textwrap.fill(f"A step at {units.rate(slowest['rate'])}: {times}.", 120)
    return f"{markdown(rows)}\n{in_seconds}\n"


def _unshaped_table(cases: list[dict[str, Any]]) -> str:
    rows = []
    for case, name in product(cases, OURS):
        (ours, limit), steps = ([fmean(ranks) for ranks in zip(*case["work"][n])] for n in (name, LIMIT)), case["steps"]
        work = fmean(ours) / fmean(limit)
        waiting = (fmean(_waiting(steps[name])) - fmean(_waiting(steps[LIMIT]))) / fmean(seconds(steps[LIMIT]))
        rows.append(
            {
                "Model": case["model"],
                "T/r": case["tokens"] // case["rank"],
                "Contestant": name,
                "Processor time": f"{work:.3f} ± {_error(ours, limit):.3f}",
                "Waiting": f"{waiting:+.3f}",
                "Step time": f"{work + waiting:.2f}",
            }
        )
    return markdown(rows)


def _delayed_table(cases: dict[str, dict[str, Steps]]) -> str:
    def round_trips(restart: str, name: str) -> str:
        delayed, base, unit = _waiting(cases[restart][name]), _waiting(cases["base"][name]), ROUND_TRIP_MS / 1000
        return f"{(fmean(delayed) - fmean(base)) / unit:.1f} ± {_error(delayed, base) / unit:.1f}"

    return markdown(
        [{"`tcp_slow_start_after_idle`": on} | {name: round_trips(on, name) for name in OURS} for on in "10"]
    )


def _plot(links: dict[str, Any]) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, multiples = figure.subplots(), list(map(float, links))
    for name in (name for name in links["10"]["steps"] if name != LIMIT):
        ratios = [_ratio(link, name) for link in links.values()]
        axes.plot(multiples, ratios, "o-", label=name, linewidth=3 if name in OURS else 1.2)
    axes.axhline(1, color="grey", linestyle=":", label=LIMIT)
    axes.set(xscale="log", yscale="log", xlabel="Time of a dense all-reduce / compute", ylabel="Step time / compute")
    axes.set_xticks(multiples, list(links))
    axes.set_yticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=100)


def write_report(results: dict[str, Any]) -> None:
    publish("speed", _shaped_table(results["shaped"]["links"], results["memory"]))
    publish("fast link", _unshaped_table(results["unshaped"]))
    publish("round trips", _delayed_table(results["delayed"]))
    _plot(results["shaped"]["links"])
