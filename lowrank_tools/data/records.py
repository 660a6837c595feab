"""The values under one field of a file's records, a few at a time. `None` stands for a row with no text."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from lowrank_core import LowRankError

from .tables import place_of

ROWS_AT_ONCE = 64
READ_BYTES = 1 << 20
ROWS_TO_FIND_THE_FIELD = 1000
"""Some writers of JSON leave out a field that is null, so one row without it proves nothing."""


def is_parquet(path: Path) -> bool:
    try:
        pq.read_schema(path)
    except (pa.ArrowException, OSError):
        return False
    return True


def from_parquet(path: Path, field: str) -> Iterator[Any]:
    with pq.ParquetFile(path, buffer_size=READ_BYTES, pre_buffer=False) as file:
        if file.metadata.num_rows:
            column = _column(path, field, file.schema_arrow.names)
            for batch in file.iter_batches(ROWS_AT_ONCE, columns=[column], use_threads=False):
                yield from batch[column].to_pylist()


def from_arrow(path: Path, field: str) -> Iterator[Any]:
    """Arrow has two layouts. `datasets` saves streams."""
    with pa.OSFile(str(path)) as file:
        try:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        except pa.ArrowInvalid:
            file.seek(0)
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            yield from (value.as_py() for value in batch[_column(path, field, batch.schema.names)])


def from_json_lines(file: TextIO, path: Path, field: str) -> Iterator[Any]:
    keys: dict[str, None] = {}
    start = file.readline(READ_BYTES)
    is_a_list = start.lstrip("\ufeff \t").startswith("[")  # Its one line may be larger than memory.
    first = start if is_a_list or start.endswith("\n") else start + file.readline()
    for number, line in enumerate(chain([first], file), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            record = line
        if not isinstance(record, dict | None):
            raise LowRankError(
                f"{path}, line {number}, is not a JSON object. Records need one on each line: jq -c '.[]' makes that "
                "of a list. For plain text, leave out --text-field."
            )
        if field not in keys:
            keys |= dict.fromkeys(record or ())
            if keys and number >= ROWS_TO_FIND_THE_FIELD:
                _require_field(path, field, list(keys))
        yield (record or {}).get(field)
    if keys:
        _require_field(path, field, list(keys))


def _column(path: Path, field: str, names: Sequence[str]) -> str:
    place = place_of(field, names)
    if place is None:
        _require_field(path, field, names)
    return names[place or 0]


def _require_field(path: Path, field: str, fields: Sequence[str]) -> None:
    if field not in fields:
        raise LowRankError(
            f"{path} has no text under {field!r}: its fields are {list(fields)[:20]}. Name one with --text-field."
        )
