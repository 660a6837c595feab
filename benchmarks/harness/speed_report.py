"""The speed benchmark's tables and plot."""

import json
from statistics import fmean, stdev, variance
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lowrank_tools import units

from .contestants import LIMIT, OURS, POWER_SGD, WITH_ADAM
from .tables import FIGURES, RESULTS, TOKENS_FILE, markdown, publish

RESULTS_FILE = RESULTS / "speed.json"
ROUND_TRIP_MS = 60
Steps = list[list[float]]
"""Each is a `job.Step`."""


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


def _shaped_table(links: dict[str, Any]) -> str:
    needed, rows, slowest = json.loads(TOKENS_FILE.read_text())["Llama"], [], links["10"]
    tokens = dict.fromkeys(OURS, needed["eigen"]) | {WITH_ADAM: needed["adam"], POWER_SGD: needed["PowerSGD"]}
    for name in (name for name in slowest["steps"] if name != LIMIT):
        row = {"Contestant": name}
        for multiple, link in links.items():
            spread = stdev(np.divide(seconds(link["steps"][name]), compute(link, name)).tolist())
            row[f"{multiple}× ({units.rate(link['rate'])})"] = f"{_ratio(link, name):.2f} ± {spread:.2f}"
        row["Waiting at 10×"] = f"{fmean(_waiting(slowest['steps'][name])) / fmean(compute(slowest, name)):.2f}"
        rows.append(row | {"Time to the loss at 10×": f"{tokens.get(name, 1) * _ratio(slowest, name):.2f}"})
    return f"{markdown(rows)}\nThe limit's step took {fmean(compute(slowest, LIMIT)):.1f} s.\n"


def _unshaped_table(cases: list[dict[str, Any]]) -> str:
    def step_time(case: dict[str, Any], name: str) -> str:
        (ours, limit), steps = ([fmean(ranks) for ranks in zip(*case["work"][n])] for n in (name, LIMIT)), case["steps"]
        waiting = (fmean(_waiting(steps[name])) - fmean(_waiting(steps[LIMIT]))) / fmean(seconds(steps[LIMIT]))
        return f"{fmean(ours) / fmean(limit) + waiting:.2f} ± {_error(ours, limit):.3f}"

    labels = {OURS[0]: "The default", WITH_ADAM: "The rule `adam`"}
    rows = [
        {"A node's tokens in a step": f"{case['tokens']:,}"} | {labels[name]: step_time(case, name) for name in labels}
        for case in cases
    ]
    return markdown(rows)


def _delayed_table(cases: dict[str, dict[str, Steps]]) -> str:
    name = OURS[0]

    def round_trips(restart: str) -> str:
        delayed, base, unit = _waiting(cases[restart][name]), _waiting(cases["base"][name]), ROUND_TRIP_MS / 1000
        return f"{(fmean(delayed) - fmean(base)) / unit:.1f} ± {_error(delayed, base) / unit:.1f}"

    return markdown([{"`tcp_slow_start_after_idle`": on, "Round trips": round_trips(on)} for on in "10"])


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
    figure.savefig(FIGURES / "speed.png", dpi=100)


def write_report(results: dict[str, Any]) -> None:
    publish("speed", _shaped_table(results["shaped"]["links"]))
    publish("fast link", _unshaped_table(results["unshaped"]))
    publish("round trips", _delayed_table(results["delayed"]))
    _plot(results["shaped"]["links"])
