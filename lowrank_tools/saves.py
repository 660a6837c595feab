"""The checkpoints of a run: a folder a save, which counts only once it has been marked whole."""

import shutil
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.collectives import gather_json
from lowrank_core.errors import on_every_rank

from .backends import Trainee

KEEP = 2
MARK = "complete"


class Saves:
    """Nodes need not share a disk. A mark on any of them means that all ranks had finished writing."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        return sorted(int(folder.name[5:]) for folder in self._root.glob("step-" + "[0-9]" * 8))

    def newest(self) -> Path | None:
        """Collective."""
        step = max(gather_json(max((s for s in self._steps() if (self._folder(s) / MARK).exists()), default=0)))
        with on_every_rank():
            if step and not self._folder(step).is_dir():
                raise LowRankError(f"Other nodes resume from {self._folder(step)}. Copy it here from one of them.")
        return self._folder(step) if step else None

    def save(self, trainee: Trainee, step: int, extra: dict[str, Any]) -> None:
        """Collective."""
        trainee.save(self._folder(step), extra)
        with on_every_rank():
            (self._folder(step) / MARK).touch()
            kept = [s for s in self._steps() if (self._folder(s) / MARK).exists()][-KEEP:]
        for old in set(self._steps()) - set(kept):
            if old < step:
                (self._folder(old) / MARK).unlink(missing_ok=True)
                shutil.rmtree(self._folder(old), ignore_errors=True)
