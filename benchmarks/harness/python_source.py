"""A corpus that every machine has: the Python source that is installed."""

import hashlib
import json
import random
import sysconfig
from collections.abc import Sequence
from pathlib import Path

LONGEST_FILE = 200_000
EVERYWHERE = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def write_source(path: Path, characters: int, folders: Sequence[str] = EVERYWHERE) -> None:
    """One document for each distinct file, in a fixed random order. Very long ones are mostly generated tables."""
    files, seen = sorted({file for folder in folders for file in Path(folder).rglob("*.py")}), set()
    random.Random(0).shuffle(files)
    with path.open("w", encoding="utf-8") as documents:
        for file in filter(Path.is_file, files):
            source = file.read_text(encoding="utf-8", errors="replace")
            digest = hashlib.sha256(source.encode()).digest()
            if source.strip() and len(source) <= LONGEST_FILE and digest not in seen:
                seen.add(digest)
                documents.write(json.dumps({"text": source}) + "\n")
                characters -= len(source)
            if characters <= 0:
                return
