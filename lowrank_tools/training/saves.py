"""The checkpoints of a run: a folder a save, which counts only once it has been marked whole."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.storage.folders import DRAFT, RANK_FILE

from .backends import Trainee

KEEP = 2
MARK = "complete"
DEEPSPEED_MODEL_FILE = "mp_rank_00_model_states.pt"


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
                _remove_save(self._folder(old))


def _remove_save(folder: Path) -> None:
    """Removes the files of a save, and the folder if it holds nothing else. Other ranks may be doing the same."""
    with suppress(OSError):
        ours = [path for path in folder.iterdir() if RANK_FILE.fullmatch(path.name) or DRAFT.fullmatch(path.name)]
        for path in [folder / MARK, folder / DEEPSPEED_MODEL_FILE, *ours] if ours else []:
            path.unlink(missing_ok=True)
        folder.rmdir()
