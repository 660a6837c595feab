"""Reads one column of a CSV or TSV file, as spreadsheets, pandas and the makers of corpora write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile
from pathlib import Path
from typing import TextIO

from lowrank_core import LowRankError

LONGEST_CELL = 2**31 - 1
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_OPEN_QUOTE = re.compile(r'"[^"]*(""[^"]*)*')


def place_of(field: str, names: Sequence[str]) -> int | None:
    """Return where a header has this name. If it has not, case and the spaces around a name do not count."""
    if field in names:
        return names.index(field)
    loose = [name.strip().casefold() for name in names]
    return loose.index(field.strip().casefold()) if field.strip().casefold() in loose else None


def from_csv(file: TextIO, path: Path, field: str) -> Iterator[str | None]:
    """`field` is a name in the header; or a column's place, from 1, in a file with no header."""
    csv.field_size_limit(LONGEST_CELL)
    lines = dropwhile(lambda line: not line.strip(), file)
    first = next(lines, "")
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",\t;"
    if hint := _EXCELS_HINT.fullmatch(first):
        delimiters, first = hint[1], next(lines, "")
    if not first:
        return
    headers = {each: next(csv.reader([first], delimiter=each, skipinitialspace=True)) for each in delimiters}
    if field.isdecimal():  # The first row is text, and its commas may outnumber its delimiters.
        headers = {each: cells for each, cells in headers.items() if _parts_text(each, first)} or headers
    delimiter = max(headers, key=lambda each: (place_of(field, headers[each]) is not None, len(headers[each])))
    names, place = headers[delimiter], place_of(field, headers[delimiter])
    rows = enumerate(_rows(chain([first], lines), delimiter, len(names)), 1)
    try:
        if _is_a_place(field, names):
            place = int(field) - 1
        elif place is not None:
            next(rows)
        else:
            raise LowRankError(
                f"{path} has no text under {field!r}: its first row is {[name[:40] for name in names[:20]]}. Give "
                "--text-field a name from that header; or, if the file has no header, the column's number, from 1."
            )
        for number, row in rows:
            if any(map(str.strip, row)) and len(row) != len(names):
                raise LowRankError(
                    f"{path}, row {number}, has {len(row)} cells, and the first {len(names)}. Put text in quotes."
                )
            yield (row[place] or None) if any(map(str.strip, row)) else None
    except csv.Error as error:
        raise LowRankError(
            f"{path} is cut, or has a quotation mark out of place ({error}). In a quoted cell, write each one twice."
        ) from None


def _parts_text(delimiter: str, line: str) -> bool:
    """Punctuation is followed by a space, and a delimiter is not."""
    return bool(re.search(rf"{re.escape(delimiter)}\S", line))


def _is_a_place(field: str, first_row: Sequence[str]) -> bool:
    """pandas gives columns that have no names a header of their numbers, from 0."""
    names = [name for name in first_row if name]
    return field.isdecimal() and 0 < int(field) <= len(first_row) and names != list(map(str, range(len(names))))


def _rows(lines: Iterator[str], delimiter: str, width: int) -> Iterator[list[str]]:
    """Most TSV files have no quoting, and their quotation marks are text. The first line that has one tells."""
    is_quoted = True
    for line in lines if delimiter == "\t" else ():
        if '"' in line:
            following = next(lines, "")
            is_quoted = _shows_quoting(line, following, width)
            lines = chain(filter(None, [line, following]), lines)
            break
        yield line.rstrip("\n").split("\t")
    yield from csv.reader(lines, delimiter=delimiter, quotechar='"' if is_quoted else None, strict=True)


def _shows_quoting(line: str, following: str, width: int) -> bool:
    """A writer that quotes does so for every cell, or else for those that hold a tab, a line break or a quote."""
    cells = line.rstrip("\n").split("\t")
    if len(cells) != width:
        return True
    if _OPEN_QUOTE.fullmatch(cells[-1]):
        return bool(following) and (width == 1 or following.count("\t") != width - 1)
    marked = [cell for cell in cells if '"' in cell]
    are_whole = all(cell.endswith('"') and _OPEN_QUOTE.fullmatch(cell[:-1]) for cell in marked)
    is_all_text = all(cell in marked or not re.search(r"[^\d.\s+-]", cell) for cell in cells) and len(marked) > 1
    return are_whole and (is_all_text or len(marked) == width or any('""' in cell[1:-1] for cell in marked))
