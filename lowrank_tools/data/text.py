"""Reads text files as people save them, a piece at a time, so they may be larger than memory."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lowrank_core import LowRankError

PIECE_CHARACTERS = 1 << 16
END = None
"""Stands between documents."""

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_OPENERS |= {b"BZh%d1AY" % level: bz2.open for level in range(1, 10)}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip or Office file",
    b"\x28\xb5\x2f\xfd": "a zstd file",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _open(path: Path) -> TextIO:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise LowRankError(f"The text file {path} {problem}. Name text files: plain, gzip or JSON lines.")
    with path.open("rb") as raw:
        start = raw.read(8)
    stream = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)(path, "rb")
    start = stream.peek(8)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            stream.close()
            raise LowRankError(f"{path} is {kind}, not text. Convert it to plain text, gzip or JSON lines.")
    return io.TextIOWrapper(
        stream, next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    )


def read_pieces(path: Path, field: str = "text") -> Iterator[str | None]:
    """Text in pieces of bounded size, with END after each document. A plain file is one document."""
    records = bool({".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]})
    empty = True
    try:
        with _open(path) as file:
            for piece in _records(file, path, field) if records else _plain(file):
                if piece and "\0" in piece and not records:
                    raise LowRankError(
                        f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8."
                    )
                empty = empty and not (piece and piece.strip())
                yield piece
    except UnicodeDecodeError as error:
        raise LowRankError(
            f"{path} is binary, or text that is not UTF-8 (byte {error.object[error.start]:#x}). Save it as UTF-8, "
            "for example with iconv -f cp1252 -t utf-8."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise LowRankError(f"{path} cannot be read to its end ({error}). Check it, or copy it again.") from None
    if empty:
        raise LowRankError(f"The text file {path} is empty. Name a file that holds text.")


def _plain(file: TextIO) -> Iterator[str | None]:
    piece = file.read(PIECE_CHARACTERS).lstrip("\n")
    while following := file.read(PIECE_CHARACTERS):
        # Cut before a line break or a space, where a tokenizer would cut too.
        cut = next((at for at in (piece.rfind("\n"), piece.rfind(" ")) if at > len(piece) // 2), len(piece))
        yield piece[:cut]
        piece = piece[cut:] + following
    yield piece.rstrip("\n\x1a")
    yield END


def _records(file: TextIO, path: Path, field: str) -> Iterator[str | None]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            raise LowRankError(
                f"{path}, line {number}, is not JSON ({error.msg}). Put one object on each line."
            ) from None
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            has = f"its keys are {list(record)}" if isinstance(record, dict) else "it is not an object"
            raise LowRankError(
                f"{path}, line {number}, has no text under {field!r}: {has}. Name the key with --text-field."
            )
        yield from _plain(io.StringIO(record[field].encode(errors="replace").decode(), newline=None))
