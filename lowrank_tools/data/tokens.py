"""Turns text into a folder of tokens."""

import hashlib
import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowrank_core import LowRankError

from .corpus import FORMAT_VERSION, token_dtype
from .shards import TRAINING, VALIDATION, find_shards
from .text import DEFAULT_FIELD, EMPTY_FILES, END, NULL_ROWS, format_of, read_pieces
from .tokenizer import digest_of, load_tokenizer, train_tokenizer, with_end_token

CHARACTERS_AT_ONCE, PIECES_AT_ONCE = 1 << 20, 2048


def _batches(pieces: Iterable[str | None]) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece or "")
        if characters >= CHARACTERS_AT_ONCE or len(batch) == PIECES_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _write_tokens(pieces: Iterable[str | None], tokenizer: Any, target: Path) -> None:
    end, dtype = [tokenizer.eos_token_id], token_dtype(len(tokenizer))
    with target.open("wb") as out:
        for batch in _batches(pieces):
            encoded = tokenizer([piece or "" for piece in batch], add_special_tokens=False, verbose=False)["input_ids"]
            for piece, ids in zip(batch, encoded):
                out.write(np.array(end if piece is END else ids, dtype).tobytes())


def is_cache(path: Path) -> bool:
    return (path / "tokens.json").is_file()


def cache_tokens(
    train: Sequence[Path],
    valid: Sequence[Path],
    root: Path,
    tokenizer: str | None,
    vocabulary: int,
    field: str | None = None,
) -> Path:
    """The folder under `root` that holds this text's tokens. It is made unless it is there, of the same files."""
    if caches := list(filter(is_cache, (*train, *valid))):
        if len(train) > 1 or valid or tokenizer:
            raise LowRankError(
                f"{caches[0]} already holds tokens and a tokenizer. Give it alone, with no --valid or --tokenizer."
            )
        return train[0]
    splits = {"train": find_shards(train, TRAINING), "valid": find_shards(valid, VALIDATION)}
    _require_apart(splits["train"], splits["valid"])
    given = with_end_token(load_tokenizer(tokenizer)) if tokenizer else None
    stamps = [[_stamp_of_text(path, field) for path in files] for files in splits.values()]
    recipe = [*stamps, vocabulary if given is None else digest_of(given), field or DEFAULT_FIELD]
    folder = root / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]
    if is_cache(folder):
        return folder
    for files in filter(None, splits.values()):
        _require_text(files, field)
    partial = root / f"partial-{os.urandom(4).hex()}"
    partial.mkdir(parents=True)
    try:
        model = train_tokenizer(splits["train"], field, vocabulary) if given is None else given
        model.save_pretrained(partial)
        skipped = Counter({NULL_ROWS: 0, EMPTY_FILES: 0})
        for split, files in splits.items():
            pieces = (piece for path in files for piece in read_pieces(path, field, skipped))
            _write_tokens(pieces, model, partial / f"{split}.bin")
        if skipped.total():
            print(f"Skipped: null rows {skipped[NULL_ROWS]:,}, empty files {skipped[EMPTY_FILES]:,}.", file=sys.stderr)
        facts = {"format_version": FORMAT_VERSION, "vocabulary": len(model), "end_token": model.eos_token_id}
        (partial / "tokens.json").write_text(json.dumps(facts | skipped))
        try:
            partial.rename(folder)
        except OSError:
            if not is_cache(folder):  # Otherwise another node, on a shared disk, was quicker.
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def _require_apart(train: Sequence[Path], valid: Sequence[Path]) -> None:
    trained_on = {path.resolve() for path in train}
    for path in (path for path in valid if path.resolve() in trained_on):
        raise LowRankError(
            f"{path} would be both training and validation text. If the corpus has no validation split, leave out "
            "--valid: the end of the text is then held out."
        )


def _require_text(files: Sequence[Path], field: str | None) -> None:
    """It begins every file, so that a bad one is named before hours are spent on the others."""
    if not sum(next(read_pieces(path, field), None) is not None for path in files):
        others = f", and so are the other {len(files) - 1:,}" if files[1:] else ""
        raise LowRankError(f"The text file {files[0]} is empty{others}. Name a file that holds text.")


def _stamp_of_text(path: Path, field: str | None) -> list[Any]:
    """A file that is now read otherwise than an earlier release did has its kind in its stamp, and so a new cache."""
    stamp = [str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns]
    was_json = {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    kind = format_of(path, field)
    return stamp if kind == ("JSON lines" if was_json else "text") else [*stamp, "table" if kind == "CSV" else kind]
