"""Folders that can be saved into again and again, and whose newest whole save survives a kill at any moment.

A save has a number above that of every save in the folder. Ranks write drafts that carry the number, and rename them
once all are written. So one file under its final name proves that the whole save is there, if partly as drafts.
"""

import os
import pickle
import re
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowrank_core.comm.agreement import gather_json, on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank
from lowrank_core.errors import LowRankError

from .pieces import SAME_CHECKPOINT, check_version

SUFFIX = "_optim_states.pt"
"""DeepSpeed's zero_to_fp32.py looks for this."""
DRAFT = re.compile(r"\.(?P<name>.+)\.(?P<save_id>\d+)\.partial")
RANK_FILE = re.compile(rf"(?:zero_pp_)?rank_(?P<rank>\d+)(?:_mp_rank_00)?{re.escape(SUFFIX)}")
Record = dict[str, Any]


class DamagedFile(LowRankError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is truncated or damaged. Copy it again, or load an earlier checkpoint.")


def write_save(folder: Path, files: dict[str, dict[str, Any]]) -> None:
    """Collective. `files` are this rank's, by name. A failure leaves the save before it whole."""
    with on_every_rank():
        highest = _highest_save_id(folder)
    # The clock only makes the number differ from those of other folders, so that a mix-up of copies is noticed.
    save_id = max(gather_json(max(highest + 1, time.time_ns())))
    drafts = {name: folder / f".{name}.{save_id}.partial" for name in files}
    try:
        with on_every_rank():
            for name, content in files.items():
                if "lowrank" in content:
                    content["lowrank"]["save_id"] = save_id
                write_durably(drafts[name], partial(_save_with_checksums, content))
    except Exception:
        _remove(list(drafts.values()))
        raise
    with on_every_rank():
        for name, draft in drafts.items():
            draft.replace(folder / name)
        _flush_names(folder)
    _remove([draft for draft, its_save in _drafts(folder).items() if its_save < save_id])


def read_newest_save(folder: Path) -> list[Record]:
    """Collective. The records of the newest save that this rank can see, its own first."""
    with on_every_rank():
        records, damaged = _read_records(folder)
    newest = max(gather_json(max((record["save_id"] for record in records.values()), default=0)))
    with on_every_rank():
        for draft, its_save in _drafts(folder).items():
            if its_save == newest and draft.name.endswith(f"{SUFFIX}.{newest}.partial"):
                records[draft] = read_file(draft)["lowrank"]
        if not records and damaged:
            raise DamagedFile(damaged[0])
        if not records:
            raise LowRankError(f"{folder} holds no lowrank checkpoint. Name the folder that one was saved to.")
    own_newest = max(record["save_id"] for record in records.values())
    records = {path: record for path, record in records.items() if record["save_id"] == own_newest}
    ranks_read = set().union(*gather_json([record["rank"] for record in records.values()]))
    with on_every_rank():
        for record in records.values():
            check_version(record)
        _require_stale(damaged, set(range(next(iter(records.values()))["world_size"])) - ranks_read)
    require_agreement({"which save the checkpoint is from": own_newest}, SAME_CHECKPOINT)
    _verify_checksums(list(records))
    return sorted(records.values(), key=lambda record: record["rank"] != world_rank())


def write_durably(path: Path, write: Callable[[Any], object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        raise LowRankError(
            f"Saving in {path.parent} failed ({error.__context__ or error}). Free some space on the disk, or save "
            "elsewhere. Earlier checkpoints are untouched."
        ) from error


def read_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        _verify_checksum(path)
        raise LowRankError(
            f"{path} holds Python objects, which lowrank does not unpickle. If they are yours, allow their classes "
            "with torch.serialization.add_safe_globals. "
            f"({str(error).partition('WeightsUnpickler error:')[2].strip()[:200]})"
        ) from None
    except (OSError, RuntimeError, EOFError, ValueError, LookupError):
        raise DamagedFile(path) from None


def _read_records(folder: Path) -> tuple[dict[Path, Record], list[Path]]:
    """lowrank's records of any save, and the files that cannot be read."""
    records, damaged = {}, []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            saved = read_file(path)
        except DamagedFile:
            damaged.append(path)
            continue
        if "lowrank" in saved:
            records[path] = saved["lowrank"]
    return records, damaged


def _highest_save_id(folder: Path) -> int:
    numbers = [0, *_drafts(folder).values()]
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(LowRankError, KeyError):  # What cannot be loaded cannot pass for the newest save either.
            numbers.append(read_file(path)["lowrank"]["save_id"])
    return max(numbers)


def _drafts(folder: Path) -> dict[Path, int]:
    """Each draft, with the number of its save."""
    matches = {path: DRAFT.fullmatch(path.name) for path in folder.glob(".*.partial")}
    return {path: int(match["save_id"]) for path, match in matches.items() if match}


def _require_stale(damaged: Sequence[Path], unread_ranks: set[int]) -> None:
    """A damaged file does no harm unless it may be the only copy of a part of the newest save."""
    for path in damaged:
        match = RANK_FILE.fullmatch(path.name)
        if unread_ranks and (match is None or int(match["rank"]) in unread_ranks):
            raise DamagedFile(path)


def _verify_checksums(paths: Sequence[Path]) -> None:
    """Collective. Ranks that see the same file share the work, so each file is read once."""
    with on_every_rank():
        identities = [f"{path.name} {path.stat().st_ino} {path.stat().st_mtime_ns}" for path in paths]
    everyones = [set(theirs) for theirs in gather_json(identities)]
    with on_every_rank():
        for path, identity in zip(paths, identities):
            readers = [rank for rank, theirs in enumerate(everyones) if identity in theirs]
            turn = sorted(everyones[readers[0]]).index(identity)
            if readers[turn % len(readers)] == world_rank():
                _verify_checksum(path)


def _verify_checksum(path: Path) -> None:
    """torch's files are zip archives with a CRC for each tensor, which torch itself does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())
            if has_checksums and archive.testzip() is not None:
                raise DamagedFile(path)
    except (zipfile.BadZipFile, EOFError):
        raise DamagedFile(path) from None


def _save_with_checksums(content: Any, file: Any) -> None:
    users_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(content, file)
    finally:
        torch.serialization.set_crc32_options(users_choice)


def _flush_names(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
