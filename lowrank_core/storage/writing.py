"""A save on its way to the disk, on a thread of its own, by the steps that folders.py describes."""

import copy
import os
import secrets
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world, world_size
from lowrank_core.errors import LowRankError

from .files import save_with_checksums, write_durably
from .folders import drafts_in, highest_save_id, next_place_among

Files = dict[str, dict[str, Any]]
"""This rank's, by name."""
RANDOM_BITS = 32
"""The low ones of a save's number, so that a mix-up of copies from two folders is noticed."""
POLL_SECONDS = 0.05
SECONDS_AFTER_EXIT = 60
"""For which a rank that has ended, and has written its files, waits for the others to write theirs."""

_under_way: list["Save"] = []


def write_save(folder: Path, files: Files, wait: bool = True, then: Callable[[], None] = lambda: None) -> "Save":
    """Collective. `then` is called once the save is whole. A failure leaves the save before it as it was."""
    finish_saving()
    count = (highest_save_id(folder) >> RANDOM_BITS) + 1
    save_id = count << RANDOM_BITS | gather_json(secrets.randbits(RANDOM_BITS))[0]
    place = next_place_among(folder.absolute().parent)
    for content in files.values():
        if "lowrank" in content:
            content["lowrank"] |= {"save_id": save_id, "place": place}
    with on_every_rank():
        files = files if wait else _snapshot(files, {})
    save = Save(folder, files, save_id, then, in_background=not wait)
    if wait:
        save.wait()
    return save


def finish_saving() -> None:
    """Collective."""
    while _under_way:
        _under_way[0].wait()


class Save:
    def __init__(self, folder: Path, files: Files, save_id: int, then: Callable[[], None], in_background: bool) -> None:
        self._folder, self._save_id, self._in_background = folder, save_id, in_background
        self._drafts = {name: folder / f".{name}.{save_id}.partial" for name in files}
        # A thread must not use the collectives of training, so ranks count their finished drafts in the store.
        self._store = dist.group.WORLD.get_group_store() if world() else dist.HashStore()  # type: ignore[union-attr]
        self._ranks = world_size()
        self._written: Future[None] = Future()
        self._verdict: Future[bool] = Future()
        """`wait` sets it to whether all ranks have written their drafts."""
        self.whole: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(dict(files), then), name="lowrank save")
        self._thread.start()
        _under_way.append(self)

    def wait(self) -> None:
        """On every rank. Returns once the save is whole on the disk, or raises on all."""
        if self not in _under_way:
            return
        _under_way.remove(self)
        try:
            with on_every_rank():
                self._written.result()
        except BaseException as error:
            self._verdict.set_result(False)
            self._thread.join()
            if isinstance(error, LowRankError):  # After a peer is lost, the drafts may be part of a whole save.
                _remove(self._drafts.values())
            raise
        self._verdict.set_result(True)
        self._thread.join()
        with on_every_rank():
            self.whole.result()

    def _run(self, files: Files, then: Callable[[], None]) -> None:
        try:
            self._write(files)
            if not self._all_have_written():
                raise RuntimeError("not all ranks wrote their files")
            for name, draft in self._drafts.items():
                draft.replace(self._folder / name)
            _flush_names(self._folder)
            _remove(draft for draft, its_save in drafts_in(self._folder).items() if its_save < self._save_id)
            then()
        except Exception as error:
            self.whole.set_exception(error)
            if self._in_background and not self._verdict.done():
                warnings.warn(f"The save in {self._folder} may not be whole: {error}", stacklevel=1)
        else:
            self.whole.set_result(None)

    def _write(self, files: Files) -> None:
        try:
            for name, draft in self._drafts.items():
                write_durably(draft, partial(save_with_checksums, files.pop(name)))
        except Exception as error:
            _remove(self._drafts.values())
            self._written.set_exception(error)
            raise
        self._written.set_result(None)

    def _all_have_written(self) -> bool:
        key, last_alive = f"lowrank save {self._save_id}", time.monotonic()
        count = self._store.add(key, 1) if self._in_background else 0
        while count < self._ranks:
            if futures.wait([self._verdict], POLL_SECONDS).done:
                return self._verdict.result()
            if threading.main_thread().is_alive():
                last_alive = time.monotonic()
            elif time.monotonic() > last_alive + SECONDS_AFTER_EXIT:
                return False
            count = self._store.add(key, 0) if self._in_background else 0
        return True


def _snapshot(value: Any, copies: dict[Any, Tensor]) -> Any:
    """A copy in host memory, which training cannot change. Tensors that were the same still are."""
    if isinstance(value, Tensor):
        key = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        if key not in copies:
            copies[key] = value.detach().to("cpu", copy=True)
        return copies[key]
    if type(value) in (dict, OrderedDict):
        copied = copy.copy(value)
        copied.update({key: _snapshot(each, copies) for key, each in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(_snapshot(each, copies) for each in value)
    return copy.deepcopy(value)


def _flush_names(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
