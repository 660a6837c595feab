"""The report's plots, as SVG. Each is an image of its own, as wide as a phone. One with nothing to show is None."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lowrank_core.metrics import Metrics

from .events import BUDGET, RESUME, SITES, events, run_step

KINDS = ("cores", "refresh", "deltas", "snapshots", "dense", "buffers", "control", "gathers")
POINTS = 600
"""Longer series are averaged down to this many points."""
LAYERS = 80
"""A larger model shows the layers that capture least."""
WIDTH, HEIGHT = 4.2, 2.8
MARKS = {RESUME: "solid", BUDGET: "dashed", SITES: "dotted"}
"""The style of each kind of event's vertical line."""

# Names are text: no TeX, and the browser's fonts, which have every script.
STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}

Series = Callable[[Metrics], np.ndarray]


def column(rows: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """NaN where a row has no finite number."""
    values = np.array([value if type(value := row.get(key)) in (int, float) else np.nan for row in rows], float)
    return np.where(np.isfinite(values), values, np.nan)


def field(key: str) -> Series:
    return lambda metrics: column(metrics.rows, key)


def steps(metrics: Metrics) -> np.ndarray:
    return np.array([run_step(row) for row in metrics.rows], float)


def waiting_percent(metrics: Metrics) -> np.ndarray:
    """Return the share of the time since the row before."""
    waited, seconds = (np.diff(column(metrics.rows, key), prepend=np.nan) for key in ("waiting_seconds", "seconds"))
    return 100 * waited / np.where(seconds > 0, seconds, np.nan)


def several_sites(metrics: Metrics) -> np.ndarray:
    sites = column(metrics.rows, "sites")
    return sites if (sites > 1).any() else sites * np.nan


def color(run: int) -> str:
    return to_hex(f"C{run}")


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    known = ~np.isnan(x + y)
    x, y = x[known], y[known]
    if len(x) <= POINTS:
        return x, y
    starts = np.linspace(0, len(x), POINTS + 1).astype(int)
    return np.add.reduceat(x, starts[:-1]) / np.diff(starts), np.add.reduceat(y, starts[:-1]) / np.diff(starts)


def _new_axes(height: float = HEIGHT) -> Axes:
    return Figure((WIDTH, height), layout="constrained").subplots()


def _svg(axes: Axes) -> bytes:
    figure: Any = axes.figure
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", metadata={"Date": None})
        return file.getvalue()


def _label(name: str) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    name = name.removeprefix("model.").removesuffix(".weight")
    return name if len(name) <= 30 else f"…{name[-29:]}"


def _draw(axes: Axes, runs: Sequence[Metrics], x: Series, y: Series, marker: str = "-") -> bool:
    """Return whether there was anything but zeros to draw."""
    lines = [_thinned(x(metrics), y(metrics)) for metrics in runs]
    for index, line in enumerate(lines):
        axes.plot(*line, marker if len(line[0]) > 1 else "o", color=color(index), linewidth=1.3, markersize=4)
    return any(values.any() for _, values in lines)


def _mark_events(axes: Axes, runs: Sequence[Metrics]) -> None:
    for index, metrics in enumerate(runs):
        for step, kind in sorted({(event.step, event.kind) for event in events(metrics)}):
            axes.axvline(step, color=color(index), linestyle=MARKS[kind], linewidth=0.8, alpha=0.5, zorder=0)


@matplotlib.rc_context(STYLE)
def loss_plot(runs: Sequence[Metrics], x: Series, label: str, in_bytes: bool = False) -> bytes | None:
    axes = _new_axes()
    if not any([_draw(axes, runs, x, field("loss")), _draw(axes, runs, x, field("valid_loss"), "o")]):
        return None
    axes.set(xlabel=label)
    axes.locator_params(axis="x", nbins=4)
    if x is steps:
        _mark_events(axes, runs)
    if in_bytes:
        axes.set_xscale("log" if axes.dataLim.x0 > 0 and axes.dataLim.x1 > 10 * axes.dataLim.x0 else "linear")
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    return _svg(axes)


@matplotlib.rc_context(STYLE)
def by_step(runs: Sequence[Metrics], y: Series, is_ratio: bool = False) -> bytes | None:
    """A ratio is drawn on a logarithmic scale, with a line at 1."""
    axes = _new_axes()
    if not _draw(axes, runs, steps, y):
        return None
    _mark_events(axes, runs)
    axes.set(xlabel="Steps")
    axes.locator_params(axis="x", nbins=4)
    if is_ratio:
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return _svg(axes)


@matplotlib.rc_context(STYLE)
def traffic_plot(metrics: Metrics) -> bytes | None:
    totals = {kind: size for kind in KINDS[::-1] for size in column(metrics.rows[-1:], f"bytes_{kind}") if size > 0}
    if not totals:
        return None
    axes = _new_axes()
    axes.barh(list(totals), list(totals.values()), color="grey")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.locator_params(axis="x", nbins=4)
    return _svg(axes)


@matplotlib.rc_context(STYLE)
def captured_plot(at_steps: np.ndarray, shares: dict[str, np.ndarray]) -> bytes | None:
    if not shares:
        return None
    lowest = set(sorted(shares, key=lambda name: np.nan_to_num(shares[name][-1]))[:LAYERS])
    names = [name for name in shares if name in lowest]
    axes = _new_axes(1.2 + 0.16 * len(names))
    extent = (0, max(1, at_steps[-1]), len(names) - 0.5, -0.5)
    image = axes.imshow(
        [shares[name] for name in names], aspect="auto", vmin=0, vmax=1, extent=extent, interpolation="nearest"
    )
    axes.set_yticks(range(len(names)), map(_label, names), fontsize=8)
    axes.set(xlabel="Steps")
    axes.figure.colorbar(image)
    return _svg(axes)
