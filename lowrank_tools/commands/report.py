"""`lowrank report`."""

import argparse
import csv
from pathlib import Path

from lowrank_core import LowRankError
from lowrank_core.metrics import FILE_NAME, Metrics, read_metrics
from lowrank_tools.report.page import render_page

COLUMNS = (
    "step", "seconds", "tokens", "loss", "valid_loss", "lr", "grad_norm", "bytes_sent", "dense_bytes", "bytes_cores",
    "bytes_refresh", "bytes_dense", "bytes_control", "bytes_gathers", "refreshes", "skipped_steps", "repairs",
    "bytes_deltas", "tokens_per_second", "waiting_seconds", "sites", "run_step", "bits", "link_mbits", "link_headroom",
)  # fmt: skip
EXCEL_ROWS = 1_048_576


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", help="--output folders of lowrank train, or what 'metrics' names")
    add("--output", type=Path, default=Path("report.html"), help="the page (default: report.html)")
    add("--csv", type=Path, help="also write every row to this file, and the layers' to NAME-layers.csv")
    add(
        "--decimal-comma",
        action="store_true",
        help="write the CSV with ; and decimal commas, as Excel wants in much of Europe",
    )


def run(args: argparse.Namespace) -> None:
    for target, suffixes in ((args.output, (".html", ".htm")), (args.csv, (".csv",))):
        if target and target.suffix.lower() not in suffixes:
            raise LowRankError(f"{target} would be overwritten. Give it a name that ends in {suffixes[0]}.")
    paths = list(dict.fromkeys(path.resolve() for path in args.runs))
    runs = {name: read_metrics(path) for name, path in zip(_names(paths), paths)}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(render_page(runs), encoding="utf-8", errors="replace")
    print(f"Wrote {args.output}")
    if args.csv:
        _write_csv(runs, args.csv, args.decimal_comma)


def _names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    parts = [(path.parent if path.name == FILE_NAME else path).parts for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(each[-length:]) for each in parts])) == len(paths):
            return names
    raise LowRankError("A run is named twice, by its folder and by its file. Name it once.")


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name


def _write_csv(runs: dict[str, Metrics], path: Path, decimal_comma: bool) -> None:
    def number(value: object) -> str:
        if not isinstance(value, int | float) or value - value != 0:
            return ""
        return str(value).replace(".", ",") if decimal_comma else str(value)

    rows = [(_as_text(name), row) for name, metrics in runs.items() for row in metrics.rows]
    steps = ([name, *(number(row.get(key)) for key in COLUMNS)] for name, row in rows)
    layers = (
        [name, row["step"], _as_text(layer), number(share)]
        for name, row in rows
        if isinstance(row.get("captured"), dict)
        for layer, share in row["captured"].items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, header, lines in (
        (path, ["run", *COLUMNS], steps),
        (path.with_name(f"{path.stem}-layers.csv"), ["run", "step", "layer", "captured"], layers),
    ):
        # Excel needs the byte-order mark to read UTF-8.
        with target.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
            writer = csv.writer(file, delimiter=";" if decimal_comma else ",")
            writer.writerow(header)
            writer.writerows(lines)
        print(f"Wrote {target}")
    if len(rows) >= EXCEL_ROWS:
        print(f"Excel shows only the first {EXCEL_ROWS:,} rows of {path}. Power BI reads them all.")
