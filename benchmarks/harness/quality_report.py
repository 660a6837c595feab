"""The quality benchmark's tables and plot."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

from .tables import DOCS, markdown, publish

Rows = dict[str, list[dict[str, Any]]]
T_95_OF_THREE = 4.303


def _table(rows: Rows) -> str:
    lines = []
    for label, runs in rows.items():
        gaps = [100 * (run["loss"] / base["loss"] - 1) for run, base in zip(runs, rows["adamw"])]
        interval = f" ± {T_95_OF_THREE * stdev(gaps) / 3**0.5:.2f}" if len(gaps) == 3 and label != "adamw" else ""
        run = runs[0]["run"]
        lines.append(
            {
                "Run": label.replace('"', "").strip("{}"),
                "Saving": f"{fmean(r['saving'] for r in runs):.1f}×",
                "Loss": f"{fmean(r['loss'] for r in runs):.3f}",
                "Against AdamW": f"{fmean(gaps):+.2f}%{interval}",
                "Peak / average": f"{max(r['peak_over_average'] for r in runs):.1f}",
                "lr, β1, embedding factor": f"{run['lr']:g}, {run['beta1']:g}, {run['embedding_lr_factor']:g}",
            }
        )
    return markdown(lines)


def _plot(tables: dict[str, Rows], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    colours: dict[str, str] = {}
    for axes, (title, rows) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items()):
        series: dict[str, dict[float, tuple[float, float]]] = {}
        for runs in rows.values():
            point = 100 / runs[0]["saving"], fmean(row["loss"] for row in runs)
            series.setdefault(runs[0]["run"]["contestant"], {})[runs[0]["run"]["budget"]] = point
        for name, points in series.items():
            colour = colours.setdefault(name, f"C{len(colours)}")
            axes.plot(
                *zip(*sorted(points.values())),
                "o-",
                label=name,
                color=colour,
                linewidth=3 if name == "lowrank" else 1.2,
            )
        axes.axhline(series["adamw"].popitem()[1][1], color="grey", linestyle=":", zorder=0)
        axes.set(xscale="log", xlabel="Bytes, % of a dense fp32 all-reduce", ylabel="Validation loss", title=title)
        axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def write_report(tables: dict[str, Rows]) -> None:
    for title, rows in tables.items():
        publish(f"quality: {title}", _table(rows))
    _plot(
        {title.split()[1]: rows for title, rows in tables.items() if title.startswith("rivals")}, DOCS / "quality.png"
    )
