"""Finished runs, one JSON line each, so that a benchmark can be stopped and started again."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any


class Ledger:
    """Keyed by a dataclass that describes a run. Asking for one that is not there trains it."""

    def __init__(self, path: Path, train: Callable[[Any], dict[str, Any]]) -> None:
        self._path, self._train = path, train

    def __getitem__(self, run: Any) -> dict[str, Any]:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        for row in (json.loads(line) for line in lines if line.endswith("}") and line.count("{") == line.count("}")):
            if row["run"] == asdict(run):
                return row
        row = {"run": asdict(run)} | self._train(run)
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(*(value for value in row.values() if isinstance(value, float)), *row["run"].values(), flush=True)
        return row
