"""A run's metrics, as JSON lines. docs/internals/formats.md describes them."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import LowRankError
from .stats import Stats

FORMAT_VERSION = 1
FILE_NAME = "metrics.jsonl"
CAPTURED_EVERY = 50


def file_of(destination: Path) -> Path:
    return destination if destination.suffix == ".jsonl" else destination / FILE_NAME


def claim(destination: Path) -> Path:
    """The file of metrics, once it is sure that it can be written and is nobody else's."""
    file = file_of(destination)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as opened:
            if opened.tell():
                read_metrics(file)
    except OSError as error:
        raise LowRankError(f"{file} cannot be written ({error.strerror}). Set 'metrics' to another folder.") from None
    except LowRankError:
        raise LowRankError(f"{file} holds something else already. Set 'metrics' to another folder.") from None
    return file


def from_stats(stats: Stats, with_captured: bool) -> dict[str, Any]:
    """The fields of a row that the optimizer knows."""
    row: dict[str, Any] = {"bytes_sent": round(stats.bytes_sent), "dense_bytes": round(stats.dense_bytes)}
    row |= {f"bytes_{kind}": round(size) for kind, size in stats.bytes_by_kind.items()}
    row |= {name: getattr(stats, name) for name in ("grad_norm", "refreshes", "skipped_steps", "repairs", "sites")}
    if stats.run_steps:
        row["run_step"] = stats.run_steps
    if with_captured:
        row["captured"] = {name: round(share, 3) for name, share in stats.captured.items()}
    return row


def start_metrics(path: Path, step: int, facts: dict[str, Any]) -> None:
    """Mark a start or a resume. Rows after `step` that the file already has no longer count."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read() not in (b"", b"\n"):  # A kill cut the last line short.
            file.write(b"\n")
    append_metrics(path, {"format_version": FORMAT_VERSION, "start": step, **facts})


def append_metrics(path: Path, row: dict[str, Any]) -> None:
    strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    with path.open("a") as file:
        file.write(json.dumps(strict) + "\n")


@dataclass
class Metrics:
    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    unreadable_lines: int = 0
    resumes: list[int] = field(default_factory=list)
    """The steps that the run went on from."""


def read_metrics(path: Path) -> Metrics:
    """`path` is a run's folder, or its file."""
    path, metrics, decode = path / FILE_NAME if path.is_dir() else path, Metrics(), json.JSONDecoder().decode
    if not path.is_file():
        raise LowRankError(f"{path} does not exist. Name the --output folder of a run, or its {FILE_NAME}.")
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors="replace") as file:
        for line in file:
            try:
                row = decode(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                if metrics.rows and metrics.rows[-1]["step"] == row["step"] and "loss" not in row:
                    row = metrics.rows.pop() | row
                metrics.rows.append(row)
            elif isinstance(row, dict) and all(isinstance(row.get(key), int) for key in ("format_version", "start")):
                if row["format_version"] > FORMAT_VERSION:
                    raise LowRankError(f"{path} was written by a newer lowrank. Upgrade to read it.")
                metrics.facts = row
                earlier = [step for step in metrics.resumes if step < row["start"]]
                metrics.resumes = earlier + [row["start"]] * bool(row["start"])
                while metrics.rows and metrics.rows[-1]["step"] > row["start"]:
                    metrics.rows.pop()
            else:
                metrics.unreadable_lines += bool(line.strip())
    if not metrics.facts:
        raise LowRankError(f"{path} is not a metrics file of lowrank. Name the --output folder of a run.")
    return metrics
