"""The report's plots, as SVG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lowrank_core.metrics import Metrics

KINDS = ("cores", "refresh", "deltas", "dense", "control", "gathers")
POINTS = 600
"""Longer series are averaged down to this many points."""
LAYERS = 80
"""A larger model shows the layers that capture least."""

# Names are text: no TeX, and the browser's fonts, which have every script.
STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def column(rows: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """NaN where a row has no finite number."""
    values = np.array([value if type(value := row.get(key)) in (int, float) else np.nan for row in rows], float)
    return np.where(np.isfinite(values), values, np.nan)


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    known = ~np.isnan(x + y)
    x, y = x[known], y[known]
    if len(x) <= POINTS:
        return x, y
    starts = np.linspace(0, len(x), POINTS + 1).astype(int)
    return np.add.reduceat(x, starts[:-1]) / np.diff(starts), np.add.reduceat(y, starts[:-1]) / np.diff(starts)


def _svg(figure: Figure) -> bytes:
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", metadata={"Date": None})
        return file.getvalue()


def _label(name: str) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= 50 else f"…{name[-49:]}"


@matplotlib.rc_context(STYLE)
def loss_plot(runs: dict[str, Metrics]) -> bytes:
    figure, lines = Figure((11, 3.8), layout="constrained"), {}
    panels = dict(zip(("step", "seconds", "bytes_sent"), figure.subplots(1, 3, sharey=True)))
    for index, (name, metrics) in enumerate(runs.items()):
        train, valid = column(metrics.rows, "loss"), column(metrics.rows, "valid_loss")
        for key, axes in panels.items():
            x = column(metrics.rows, key)
            (lines[name],) = axes.plot(*_thinned(x, train), color=f"C{index}", linewidth=1.3)
            axes.plot(*_thinned(x, valid), "o", color=f"C{index}", markeredgecolor="white")
    panels["step"].set(xlabel="Steps", ylabel="Loss")
    panels["seconds"].set(xlabel="Seconds of training")
    panels["bytes_sent"].set(xlabel="Bytes sent by a node")
    for key in ("step", "seconds"):
        panels[key].locator_params(axis="x", nbins=4)
    if panels["bytes_sent"].dataLim.x0 > 0 and np.isfinite(panels["bytes_sent"].dataLim.x0):
        panels["bytes_sent"].set_xscale("log")
    panels["bytes_sent"].xaxis.set_major_formatter(EngFormatter("B"))
    figure.legend(
        lines.values(), map(_label, lines), loc="outside upper center", ncols=min(3, len(runs)), frameon=False
    )
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def traffic_plot(metrics: Metrics) -> bytes:
    figure, steps = Figure((11, 3), layout="constrained"), column(metrics.rows, "step")
    kinds, refreshes, skipped = figure.subplots(1, 3)
    totals = np.nan_to_num([column(metrics.rows[-1:], f"bytes_{kind}")[0] for kind in KINDS])
    kinds.barh(KINDS[::-1], totals[::-1])
    kinds.set(xlabel="Bytes sent, by kind")
    kinds.xaxis.set_major_formatter(EngFormatter("B"))
    kinds.locator_params(axis="x", nbins=4)
    for axes, key, label in (
        (refreshes, "refreshes", "Refreshes so far"),
        (skipped, "skipped_steps", "Skipped steps so far"),
    ):
        axes.plot(*_thinned(steps, column(metrics.rows, key)))
        axes.set(xlabel="Steps", ylabel=label, ylim=(0, max(1, axes.get_ylim()[1])))
    return _svg(figure)


def waiting_shares(metrics: Metrics) -> np.ndarray:
    """Of the time since the row before."""
    waited, seconds = (np.diff(column(metrics.rows, key), prepend=np.nan) for key in ("waiting_seconds", "seconds"))
    return waited / np.where(seconds > 0, seconds, np.nan)


@matplotlib.rc_context(STYLE)
def pace_plot(runs: dict[str, Metrics]) -> bytes:
    figure = Figure((11, 3), layout="constrained")
    labels = ("Tokens a second", "Waiting for the link, %", "Gradient norm", "Sites")
    panels = figure.subplots(1, len(labels))
    for index, metrics in enumerate(runs.values()):
        steps, throughput, norms, sites = (
            column(metrics.rows, key) for key in ("step", "tokens_per_second", "grad_norm", "sites")
        )
        for axes, values in zip(panels, (throughput, 100 * waiting_shares(metrics), norms, sites)):
            axes.plot(*_thinned(steps, values), color=f"C{index}", linewidth=1.3)
    for axes, label in zip(panels, labels):
        axes.set(xlabel="Steps", ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.locator_params(axis="x", nbins=4)
    panels[-1].locator_params(axis="y", integer=True)
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def captured_plot(steps: np.ndarray, shares: dict[str, np.ndarray]) -> bytes:
    lowest = set(sorted(shares, key=lambda name: np.nan_to_num(shares[name][-1]))[:LAYERS])
    names = [name for name in shares if name in lowest]
    figure = Figure((11, 1.2 + 0.17 * len(names)), layout="constrained")
    axes = figure.subplots()
    extent = (0, max(1, steps[-1]), len(names) - 0.5, -0.5)
    image = axes.imshow(
        [shares[name] for name in names], aspect="auto", vmin=0, vmax=1, extent=extent, interpolation="nearest"
    )
    axes.set_yticks(range(len(names)), map(_label, names), fontsize=8)
    axes.set(xlabel="Steps")
    figure.colorbar(image, label="Captured share")
    return _svg(figure)
