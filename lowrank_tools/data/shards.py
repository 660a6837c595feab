"""Finds the files that folders and globs stand for."""

import glob
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from lowrank_core import LowRankError

from .text import is_named_as_records

TRAINING, VALIDATION = [{"train"}], [{"valid", "validation", "val", "dev"}, {"test"}]
"""Words in the path of a split's shards. The first that a folder has is taken."""
NAMED = 5
_SPLIT_WORDS = set().union(*TRAINING, *VALIDATION)
_ABOUT_THE_DATA = re.compile(
    r"_[^.]*|_(started|committed)_.*|(readme|licen[cs]e|citation)(\..*)?|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)


def find_shards(paths: Sequence[Path], splits: Sequence[set[str]]) -> list[Path]:
    """In the order of `paths`, and within each in the order of names, with 2 before 10."""
    shards: list[Path] = []
    for path in paths:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)), key=_in_order)
        if not matches:
            raise LowRankError(f"The text {path} does not exist. Name files, folders, or a glob that matches some.")
        found = [shard for match in matches for shard in (_in_folder(match, splits) if match.is_dir() else [match])]
        if not found:
            raise LowRankError(f"The folder {path} holds no text. Name the folder that has the shards.")
        shards += dict.fromkeys(found)
    return shards


def _in_folder(folder: Path, splits: Sequence[set[str]]) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if "tokens.json" not in names:
            files += [Path(parent, name) for name in names if not name.startswith(".")]
    chosen = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    has_records = any(map(is_named_as_records, chosen))
    if has_records:  # Then scripts and pictures are about the data too.
        chosen = [file for file in chosen if is_named_as_records(file) or ".txt" in file.suffixes]
    words = {file: _words(file.relative_to(folder)) & _SPLIT_WORDS for file in chosen}
    if not has_records and not all(words.values()):  # A book may have "train" or "test" in its title.
        words = {file: _names(file.relative_to(folder)) & _SPLIT_WORDS for file in chosen}
    by_split = [[file for file in chosen if split & words[file]] for split in splits]
    of_no_split = [file for file in chosen if not words[file]]
    if splits is TRAINING and not has_records:
        by_split = [by_split[0] + of_no_split]
    chosen = next(filter(None, [*by_split, of_no_split]), chosen)
    if left_out := sorted(set(files) - set(chosen)):
        some = ", ".join(str(file.relative_to(folder)) for file in left_out[:NAMED]) + ", ..." * bool(left_out[NAMED:])
        print(
            f"Reading {len(chosen):,} of the {len(files):,} files in {folder}. The others belong to another split, or "
            f"are about the data: {some}. A glob reads all that it matches.",
            file=sys.stderr,
        )
    return sorted(chosen, key=_in_order)


def _names(path: Path) -> set[str]:
    return {part.lower().partition(".")[0] for part in path.parts}


def _words(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", str(path).lower()))


def _in_order(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(path)))]
