"""Reads a file as it was published, a piece at a time, so it may be larger than memory."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import filetype
import pyarrow as pa

from lowrank_core import LowRankError

from . import records, tables

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE_CHARACTERS = 1 << 16
END = None
"""Stands between documents."""
DEFAULT_FIELD = "text"
NULL_ROWS, EMPTY_FILES = "null_rows", "empty_files"

_LONG_WINDOWS = {zstd.DecompressionParameter.window_log_max: 31}
"""zstd --long=31 packs several large corpora."""
_OPENERS: dict[str | None, Callable[..., Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_OPENERS["zst"] = partial(zstd.open, options=_LONG_WINDOWS)
_CONTAINERS = ("zip", "tar", "7z", "rar", "lz4", "pdf", "docx", "xlsx", "epub", "sqlite")
_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON lines"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
    ".parquet": "Parquet",
}
_BEGINS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_HEAD_BYTES = 8192


def is_named_as_records(path: Path) -> bool:
    return _named_format(path) is not None


def format_of(path: Path, field: str | None) -> str:
    """A `field` means that it holds records."""
    if records.is_parquet(path):
        return "Parquet"
    with _naming_faults(path), _open(path) as file:
        file.reconfigure(errors="replace")
        head = file.read(_HEAD_BYTES)
    if head.startswith("version https://git-lfs"):
        raise LowRankError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull in its repository.")
    if not head:
        return "text"
    return _named_format(path) or ("JSON lines" if field or _BEGINS_AS_JSON.match(head) else "text")


def read_pieces(path: Path, field: str | None = None, skipped: Counter[str] | None = None) -> Iterator[str | None]:
    """Text in pieces of bounded size, with END after each document. A plain file is one document."""
    skipped, is_empty = Counter() if skipped is None else skipped, True
    kind = format_of(path, field)
    with _naming_faults(path):
        for piece in _plain(path) if kind == "text" else _records(path, kind, field or DEFAULT_FIELD, skipped):
            is_empty = is_empty and not (piece and piece.strip())
            if not is_empty:
                yield piece
    skipped[EMPTY_FILES] += is_empty


def _plain(path: Path) -> Iterator[str | None]:
    with _open(path) as file:
        for piece in _pieces(file):
            if piece and "\0" in piece:
                raise LowRankError(f"{path} holds NUL bytes: it is binary. Name text, JSON lines, Parquet or Arrow.")
            yield piece


def _records(path: Path, kind: str, field: str, skipped: Counter[str]) -> Iterator[str | None]:
    for row, value in enumerate(_values(path, kind, field), 1):
        if value is None:
            skipped[NULL_ROWS] += 1
        elif isinstance(value, str):
            yield from _pieces(io.StringIO(value.encode(errors="replace").decode(), newline=None))
        else:
            raise LowRankError(
                f"{path}, row {row}, has {type(value).__name__} under {field!r}. Name text with --text-field."
            )


def _values(path: Path, kind: str, field: str) -> Iterator[Any]:
    if kind in ("Parquet", "Arrow"):
        yield from (records.from_parquet if kind == "Parquet" else records.from_arrow)(path, field)
        return
    with _open(path) as file:
        yield from (tables.from_csv if kind == "CSV" else records.from_json_lines)(file, path, field)


def _pieces(file: TextIO) -> Iterator[str | None]:
    piece = file.read(PIECE_CHARACTERS).lstrip("\n")
    while following := file.read(PIECE_CHARACTERS):
        # Cut before a line break or a space, where a tokenizer would cut too.
        cut = next((at for at in (piece.rfind("\n"), piece.rfind(" ")) if at > len(piece) // 2), len(piece))
        yield piece[:cut]
        piece = piece[cut:] + following
    yield piece.rstrip("\n\x1a")
    yield END


def _named_format(path: Path) -> str | None:
    suffixes = [suffix.lower() for suffix in reversed(path.suffixes)]
    return next((_SUFFIXES.get(suffix) for suffix in suffixes if suffix in (*_SUFFIXES, ".txt")), None)


@contextmanager
def _open(path: Path) -> Iterator[io.TextIOWrapper]:
    with _OPENERS.get(filetype.guess_extension(path), open)(path, "rb") as stream:
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        if (container := filetype.guess_extension(head)) in _CONTAINERS:
            raise LowRankError(f"{path} is a {container} file, not text. Unpack it, or save it as text.")
        yield io.TextIOWrapper(stream, json.detect_encoding(head))


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise LowRankError(
            f"{path} is binary, or text that is not UTF-8 (byte {error.object[error.start]:#x}). Save it as UTF-8, "
            "for example with iconv -f cp1252 -t utf-8."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException) as error:
        raise LowRankError(f"{path} cannot be read to its end ({error}). Check it, or copy it again.") from None
