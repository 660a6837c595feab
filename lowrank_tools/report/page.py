"""The report's HTML: one file with no script. Plots are images, so nothing from a run can act in the page."""

import base64
from html import escape
from typing import Any

import numpy as np

from lowrank_core.metrics import Metrics
from lowrank_tools import units

from . import plots

LOW_SHARE = 0.15
"""A rule of thumb: below this, a basis misses so much that the gradient waits many steps in the residual."""
MUCH_WAITING = 0.2

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>lowrank report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>body{font:15px/1.5 system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:1em;background:#fff}
img{width:100%}div{overflow-x:auto}table{border-collapse:collapse;width:100%}h2,li,td:first-child{overflow-wrap:anywhere}
th,td{padding:.3em .6em;text-align:right;border-bottom:1px solid #ddd}th:first-child,td:first-child{text-align:left}
</style><h1>lowrank report</h1>"""


def render_page(runs: dict[str, Metrics]) -> str:
    summaries = [_summary(name, metrics) for name, metrics in runs.items()]
    rows = [_cells("th", summaries[0]), *(_cells("td", summary.values()) for summary in summaries)]
    parts = [_HEAD, f"<div><table>{''.join(rows)}</table></div><h2>Loss</h2>"]
    parts += [_image(plots.loss_plot(runs), "Loss against steps, time and bytes")]
    parts += [
        "<p>Lines are training loss, and dots validation loss. AdamW's bytes are those of a plain all-reduce.</p>"
    ]
    parts += ["<h2>Pace</h2>", _image(plots.pace_plot(runs), "Throughput, waiting, gradient norm and sites")]
    for name, metrics in runs.items():
        steps, shares = _captured(metrics)
        notes = "".join(f"<li>{escape(note)}</li>" for note in _advice(metrics, shares))
        compressed = metrics.rows and "bytes_cores" in metrics.rows[-1]
        if compressed or notes:
            parts.append(f"<h2>{escape(name)}</h2><ul>{notes or '<li>Nothing needs attention.</li>'}</ul>")
        if compressed:
            parts.append(_image(plots.traffic_plot(metrics), "Bytes by kind, refreshes and skipped steps"))
        if shares:
            parts.append(_image(plots.captured_plot(steps, shares), "Captured share of the gradient by layer"))
    return "\n".join(parts) + "</html>\n"


def _cells(tag: str, values: Any) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(value)}</{tag}>" for value in values) + "</tr>"


def _image(svg: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'


def _last(metrics: Metrics, key: str) -> float:
    numbers = (row[key] for row in reversed(metrics.rows) if type(row.get(key)) in (int, float))
    return next((number for number in numbers if np.isfinite(float(number))), np.nan)


def _summary(name: str, metrics: Metrics) -> dict[str, str]:
    def shown(value: float, form: Any) -> str:
        return "–" if np.isnan(value) else form(value)

    facts, sent, done = metrics.facts, _last(metrics, "bytes_sent"), metrics.rows[-1]["step"] if metrics.rows else 0
    seconds = _last(metrics, "seconds") or np.nan
    forms = {"optimizer": "{}", "backend": "{}", "workers": "{} workers"}
    return {
        "Run": name,
        "Set-up": ", ".join(form.format(facts[key]) for key, form in forms.items() if facts.get(key)),
        "Steps": f"{done:,}" + (f" of {facts['steps']:,}" if isinstance(facts.get("steps"), int) else ""),
        "Loss": shown(_last(metrics, "loss"), "{:.3f}".format),
        "Validation loss": shown(_last(metrics, "valid_loss"), "{:.3f}".format),
        "Time": shown(_last(metrics, "seconds"), units.duration),
        "Tokens a second": shown((_last(metrics, "tokens") or np.nan) / seconds, "{:,.0f}".format),
        "Waiting": shown(_last(metrics, "waiting_seconds") / seconds, "{:.0%}".format),
        "Sent": shown(sent, units.size),
        "Saving": shown(_last(metrics, "dense_bytes") / (sent or np.nan), "{:.1f}×".format),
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
            f"{name} captures only {recent[name]:.0%} of its gradient{rank}. If the loss trails AdamW's, lower "
            "compression, raise rank (embedding_rank for embeddings and the head), or name it under dense."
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
    if metrics.unreadable_lines:
        notes.append(f"Lines that were cut off or unreadable, and are left out: {metrics.unreadable_lines}.")
    return notes
