"""The report's HTML: one file with no script. Plots are images, so nothing from a run can act in the page."""

import base64
import json
from html import escape
from typing import Any

import numpy as np

from lowrank_core.metrics import Metrics
from lowrank_core.settings import AUTO_BITS
from lowrank_tools import units

from . import plots
from .events import budgets, events, run_step

LOW_SHARE = 0.15
"""A rule of thumb: below this, a basis misses so much that the gradient waits many steps in the residual."""
MUCH_WAITING, MUCH_HEADROOM = 0.2, 2
MOST_EVENTS, RECENT_ROWS = 50, 20

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>lowrank report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>body{font:15px/1.5 system-ui,sans-serif;max-width:1100px;margin:0 auto;padding:1em;background:#fff}
img{width:100%}figure{margin:0}figcaption{font-weight:600}h2,li,code,th{overflow-wrap:anywhere}
.plots{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,320px),1fr));gap:1em}
.table{overflow-x:auto}table{border-collapse:collapse}th,td{padding:.3em .6em;border-bottom:1px solid #ddd}
th,td{text-align:right}td{white-space:nowrap}th{min-width:6em}td:first-child{text-align:left;white-space:normal}
</style><h1>lowrank report</h1>"""


def render_page(runs: dict[str, Metrics]) -> str:
    all_metrics = list(runs.values())
    parts = [_HEAD, _table(runs)]
    kinds = {event.kind for metrics in all_metrics for event in events(metrics)}
    key = "".join(f" A {style} upright line: {kind.lower()}." for kind, style in plots.MARKS.items() if kind in kinds)
    losses = {
        "Against steps": plots.loss_plot(all_metrics, plots.steps, "Steps"),
        "Against time": plots.loss_plot(all_metrics, plots.field("seconds"), "Seconds of training"),
        "Against bytes": plots.loss_plot(all_metrics, plots.field("bytes_sent"), "Sent by a node", in_bytes=True),
    }
    parts += _section("Loss", f"Lines are training loss, and dots validation loss.{key}", losses)
    link = {
        "Bits a parameter a step": plots.by_step(all_metrics, plots.field("bits")),
        "The link's rate, Mbit/s": plots.by_step(all_metrics, plots.field("link_mbits")),
        "The link's headroom": plots.by_step(all_metrics, plots.field("link_headroom"), is_ratio=True),
        "Waiting for other nodes, % of the time": plots.by_step(all_metrics, plots.waiting_percent),
        "Sites": plots.by_step(all_metrics, plots.several_sites),
    }
    parts += _section("Link", "Headroom is how many times the present bits would still hide behind the compute.", link)
    fields = {"Tokens a second": "tokens_per_second", "Gradient norm": "grad_norm", "Skipped steps": "skipped_steps"}
    parts += _section("Training", "", {name: plots.by_step(all_metrics, plots.field(k)) for name, k in fields.items()})
    for name, metrics in runs.items():
        parts += _one_run(name, metrics)
    return "\n".join(parts) + "</html>\n"


def _table(runs: dict[str, Metrics]) -> str:
    """A run is a column, so that a few fit on a phone. The heading has the colour of its lines."""
    summaries = list(map(_summary, runs.values()))
    names = "".join(f'<th style="color:{plots.color(index)}">{escape(name)}</th>' for index, name in enumerate(runs))
    rows = [[label, *(summary[label] for summary in summaries)] for label in summaries[0]]
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows if set(row[1:]) != {"–"})
    return f'<div class="table"><table><tr><td></td>{names}</tr><tr>{"</tr><tr>".join(cells)}</tr></table></div>'


def _section(heading: str, remark: str, images: dict[str, bytes | None]) -> list[str]:
    return [f"<h2>{heading}</h2>", f"<p>{remark}</p>" * bool(remark), _grid(images)] if any(images.values()) else []


def _grid(images: dict[str, bytes | None]) -> str:
    figures = (
        f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"></figure>'
        for caption, svg in images.items()
        if svg
    )
    return f'<div class="plots">{"".join(figures)}</div>'


def _one_run(name: str, metrics: Metrics) -> list[str]:
    facts, (steps, shares), happened = metrics.facts, _captured(metrics), events(metrics)
    forms = {"optimizer": "{}", "backend": "{}", "workers": "{} workers", "nodes": "{} nodes"}
    set_up = ", ".join(form.format(facts[key]) for key, form in forms.items() if facts.get(key))
    parts = [f"<h2>{escape(name)}</h2><p>{escape(set_up)}</p>"]
    if isinstance(settings := facts.get("settings"), dict):
        parts.append(f"<p>Settings: <code>{escape(json.dumps(settings, ensure_ascii=False))}</code></p>")
    notes = [f"Step {event.step:,}: {event.text}." for event in happened[-MOST_EVENTS:]]
    notes = [f"{len(happened) - MOST_EVENTS:,} earlier events are left out."] * (len(happened) > MOST_EVENTS) + notes
    notes += _advice(metrics, shares)
    parts.append(f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>" * bool(notes))
    if len(schedule := budgets(metrics)) > 1:
        parts.append(f'<p>To repeat these budgets: <code>"bits": {escape(json.dumps(schedule))}</code></p>')
    images = {"Bytes sent, by kind": plots.traffic_plot(metrics)}
    return [*parts, _grid(images | {"Share of the gradient in the bases": plots.captured_plot(steps, shares)})]


def _last(metrics: Metrics, key: str) -> float:
    numbers = (row[key] for row in reversed(metrics.rows) if type(row.get(key)) in (int, float))
    return next((number for number in numbers if np.isfinite(float(number))), np.nan)


def _recent(metrics: Metrics, key: str) -> float:
    """Return the median of the last rows, which one slow step does not move."""
    values = plots.column(metrics.rows[-RECENT_ROWS:], key)
    return np.nan if np.isnan(values).all() else float(np.nanmedian(values))


def _summary(metrics: Metrics) -> dict[str, str]:
    def shown(value: float, form: Any) -> str:
        return "–" if np.isnan(value) else form(value)

    facts, sent, done = metrics.facts, _last(metrics, "bytes_sent"), run_step(metrics.rows[-1]) if metrics.rows else 0
    seconds = _last(metrics, "seconds") or np.nan
    return {
        "Steps": f"{done:,}" + (f" of {facts['steps']:,}" if isinstance(facts.get("steps"), int) else ""),
        "Loss": shown(_last(metrics, "loss"), "{:.3f}".format),
        "Validation loss": shown(_last(metrics, "valid_loss"), "{:.3f}".format),
        "Time": shown(_last(metrics, "seconds"), units.long_duration),
        "Tokens a second": shown((_last(metrics, "tokens") or np.nan) / seconds, "{:,.0f}".format),
        "Waiting": shown(_last(metrics, "waiting_seconds") / seconds, "{:.0%}".format),
        "Bits now": shown(_last(metrics, "bits"), "{:.3g}".format),
        "Link now": shown(_recent(metrics, "link_mbits") * 1e6 / 8, units.rate),
        "Headroom now": shown(_recent(metrics, "link_headroom"), "{:,.1f}×".format),
        "Sent": shown(sent, units.size),
        "Saving": shown(_last(metrics, "dense_bytes") / (sent or np.nan), "{:,.1f}×".format),
    }


def _captured(metrics: Metrics) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    rows = [row for row in metrics.rows if isinstance(row.get("captured"), dict) and row["captured"]]
    rows = rows[:: -(len(rows) // 200 + 1)][::-1]
    captured = [row["captured"] for row in rows]
    return plots.column(rows, "step"), {name: plots.column(captured, name) for name in (captured[-1] if rows else ())}


def _advice(metrics: Metrics, shares: dict[str, np.ndarray]) -> list[str]:
    notes, ranks = [], metrics.facts.get("ranks")
    recent = {name: float(np.mean(np.nan_to_num(values[-3:], nan=1.0))) for name, values in shares.items()}
    low = sorted((name for name in recent if recent[name] < LOW_SHARE), key=recent.__getitem__)
    for name in low[:10]:
        rank = f" at rank {ranks[name]}" if isinstance(ranks, dict) and name in ranks else ""
        notes.append(
            f"{name} captures only {recent[name]:.0%} of its gradient{rank}. If the loss trails AdamW's, raise "
            "bits, or name it under dense."
        )
    if low[10:]:
        notes.append(f"So do {len(low[10:])} more matrices.")
    if (skipped := _last(metrics, "skipped_steps")) > 0:
        notes.append(f"{skipped:,.0f} steps were skipped for inf or NaN. A few are normal with fp16; else lower lr.")
    if _last(metrics, "repairs") > 0:
        notes.append("Replicas drifted apart and were repaired. With equal devices, suspect faulty hardware.")
    if _last(metrics, "bytes_gathers") > _last(metrics, "bytes_sent") / 2:
        notes.append("Most bytes are gathers of weights. Shard inside each node only: see --node-size.")
    if _last(metrics, "waiting_seconds") > MUCH_WAITING * _last(metrics, "seconds"):
        notes.append("Much time goes on waiting for other nodes. Unless one is slower, ask lowrank plan for settings.")
    if _recent(metrics, "link_headroom") > MUCH_HEADROOM and _last(metrics, "bits") < AUTO_BITS / MUCH_HEADROOM:
        notes.append("The link has room for more bits, which would save tokens.")
    if metrics.unreadable_lines:
        notes.append(f"Lines that were cut off or unreadable, and are left out: {metrics.unreadable_lines}.")
    return notes
