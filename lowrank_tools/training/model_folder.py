"""The folder of the finished model. A new one replaces only what an earlier run wrote there."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from .launch import say

RECEIPT = ".lowrank-files.json"
"""Lists what was written. Its text is only ever compared, so that a later format just counts as someone else's."""


@contextmanager
def replace_model_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write into, which then takes the name of `folder`."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    (draft / RECEIPT).write_bytes(_listing(draft))
    if _is_untouched(folder):
        shutil.rmtree(folder)
    elif folder.exists() or folder.is_symlink():
        names = (folder.with_name(f"{folder.name}-kept-{number}") for number in count(1))
        kept = folder.rename(next(name for name in names if not name.exists()))
        say(f"{folder} held files that this run did not write. They are now in {kept}")
    draft.rename(folder)


def _is_untouched(folder: Path) -> bool:
    receipt = folder / RECEIPT
    return not folder.is_symlink() and receipt.is_file() and receipt.read_bytes() == _listing(folder)


def _listing(folder: Path) -> bytes:
    entries = {path.name: path.lstat() for path in sorted(folder.iterdir()) if path.name != RECEIPT}
    files = {name: [entry.st_size, entry.st_mtime_ns] for name, entry in entries.items()}
    return json.dumps({"format_version": 1, "files": files}).encode()
