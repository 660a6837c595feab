"""Finished runs, one JSON line each, so that a benchmark can be stopped and started again."""

import ast
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).parents[2]
STEP = (
    *(f"lowrank_core/{part}/*.py" for part in ("method", "method/eigen", "engine", "rules", "strategies/every_step")),
    *(f"lowrank_core/{name}.py" for name in ("settings", "links/message", "links/process_group")),
    *(f"lowrank_core/codecs/{name}.py" for name in ("levels", "signs")),
    *(f"lowrank_core/planning/{name}.py" for name in ("chunks", "schedule")),
)
"""What decides lowrank's numbers, once the ranks have been chosen."""
EIGEN = ("lowrank_core/method/eigen/*.py", "lowrank_core/strategies/every_step/eigen.py")
"""The part of that which no other rule runs."""
METHOD = (*STEP, *(f"lowrank_core/planning/{name}.py" for name in ("budget", "eigen", "matrix_plans", "selection")))


@functools.cache
def digest(patterns: tuple[str, ...], root: Path = PROJECT, without: tuple[str, ...] = ()) -> str:
    """Of the code in these files. Comments, docstrings and layout do not count."""
    named, left_out = ({file for pattern in some for file in root.glob(pattern)} for some in (patterns, without))
    code = "".join(_bare(file.read_text(encoding="utf-8")) for file in sorted(named - left_out))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _bare(source: str) -> str:
    class WithoutDocstrings(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.AST:
            return ast.Pass() if isinstance(node.value, ast.Constant) else node

    lines = ast.unparse(WithoutDocstrings().visit(ast.parse(source))).splitlines()
    return "\n".join(line for line in lines if line.strip() not in ("", "pass"))


class Ledger:
    """Keyed by a dataclass that describes a run, and by the digest that `code` gives for it.

    Asking for a run that is not there trains it. So a result from other code is never used.
    """

    def __init__(self, path: Path, train: Callable[[Any], dict[str, Any]], code: Callable[[Any], str]) -> None:
        self._path, self._train, self._code = path, train, code

    def __getitem__(self, run: Any) -> dict[str, Any]:
        key = {"run": asdict(run), "code": self._code(run)}
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        beginning = json.dumps(key).removesuffix("}")
        for line in lines:
            if line.startswith(beginning) and line.endswith("}") and line.count("{") == line.count("}"):
                return json.loads(line)
        row = key | self._train(run)
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(run, *(value for value in row.values() if isinstance(value, float)), flush=True)
        return row
