"""The checkpoints of a run: a folder a save, which counts only once it has been marked whole."""

import re
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.storage.choosing import load_newest
from lowrank_core.storage.folders import DRAFT
from lowrank_core.storage.writing import Save

from .backends import Trainee

KEEP = 2
MARK = "complete"
"""It is empty for lowrank. For AdamW it names the layout, since that state loads on no other."""
_OF_A_SAVE = re.compile(r"(bf16_)?(zero_pp_)?(rank_\d+_)?(mp_rank_00_)?(optim|model)_states\.pt")


class Saves:
    """Nodes need not share a disk. A mark on any of them means that all ranks had finished writing."""

    def __init__(self, root: Path, trainee: Trainee) -> None:
        self._root, self._trainee, setup = root, trainee, trainee.setup
        layout = f"{setup.backend}, {setup.dtype}, {world_size()} workers, node size {setup.settings.get('node_size')}"
        self._kind = f"AdamW ({layout})" if setup.dense else ""
        self._under_way: tuple[Save, int] | None = None

    def folders(self) -> list[Path]:
        """Collective. Those that are marked on any node, the newest first."""
        steps = {step for theirs in gather_json(self._marked()) for step in theirs}
        return [self._folder(step) for step in sorted(steps, reverse=True)]

    def load(self, chosen: Path | None) -> tuple[Path, dict[str, Any]] | None:
        """Collective. The chosen save, or else the newest that is whole and that all nodes have."""
        folders = [chosen] if chosen else self.folders()
        return load_newest(folders, self._load) if folders else None

    def save(self, step: int, extra: dict[str, Any]) -> None:
        """Collective. The files are written while training goes on."""
        self.wait()
        save = self._trainee.save(self._folder(step), extra, wait=False)

        def mark_if_whole(whole: "Future[None]") -> None:
            if whole.exception() is None:
                with suppress(OSError):  # `wait` tries again, and raises on every rank.
                    self._mark(step)

        if save is None:
            with on_every_rank():
                self._mark(step)
        else:
            self._under_way = save, step
            save.whole.add_done_callback(mark_if_whole)

    def wait(self) -> None:
        """Collective."""
        if self._under_way is not None:
            (save, step), self._under_way = self._under_way, None
            save.wait()
            with on_every_rank():
                self._mark(step)

    def _load(self, folder: Path) -> dict[str, Any]:
        with on_every_rank():
            kind = (folder / MARK).read_text() if (folder / MARK).exists() else self._kind
            if kind != self._kind:
                raise LowRankError(
                    f"{folder} belongs to a run with {kind or 'lowrank'}, and this is {self._kind or 'lowrank'}. Use "
                    "the same, or another --output."
                )
        return self._trainee.load(folder)

    def _mark(self, step: int) -> None:
        """Later saves are of a course that the run has gone back from. They are removed once it has passed them."""
        draft = self._folder(step) / f".{MARK}.{world_rank()}.partial"
        draft.write_text(self._kind)
        draft.replace(self._folder(step) / MARK)
        for later in (each for each in self._marked() if each > step):
            (self._folder(later) / MARK).unlink(missing_ok=True)
        for old in set(self._steps()) - set(self._marked()[-KEEP:]):
            if old < step:
                _remove_save(self._folder(old))

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]{8,})", folder.name) for folder in self._root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def _marked(self) -> list[int]:
        return [step for step in self._steps() if (self._folder(step) / MARK).exists()]


def _remove_save(folder: Path) -> None:
    """Removes the files of a save, and the folder if it holds nothing else. Other ranks may be doing the same."""
    with suppress(OSError):
        ours = [path for path in folder.iterdir() if _OF_A_SAVE.fullmatch(path.name) or DRAFT.fullmatch(path.name)]
        for path in [folder / MARK, *ours] if ours else []:
            path.unlink(missing_ok=True)
        folder.rmdir()
