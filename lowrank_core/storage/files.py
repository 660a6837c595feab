"""One file of a checkpoint: written durably, with checksums, and read without running anything that it holds."""

import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lowrank_core.errors import LowRankError


class UnusableSave(LowRankError):
    """The fault lies in this save's files, so an earlier save may load."""


class DamagedFile(UnusableSave):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is truncated or damaged. Copy it again, or load an earlier checkpoint.")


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


def save_with_checksums(content: Any, file: Any) -> None:
    users_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(content, file)
    finally:
        torch.serialization.set_crc32_options(users_choice)


def read_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        verify_checksum(path)
        raise LowRankError(
            f"{path} holds Python objects, which lowrank does not unpickle. If they are yours, allow their classes "
            "with torch.serialization.add_safe_globals. "
            f"({str(error).partition('WeightsUnpickler error:')[2].strip()[:200]})"
        ) from None
    except (OSError, RuntimeError, EOFError, ValueError, LookupError):
        raise DamagedFile(path) from None


def verify_checksum(path: Path) -> None:
    """torch's files are zip archives with a CRC for each tensor, which torch itself does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())
            if has_checksums and archive.testzip() is not None:
                raise DamagedFile(path)
    except (zipfile.BadZipFile, EOFError):
        raise DamagedFile(path) from None
