"""The losses that `lowrank plan` quotes."""

import json
from collections.abc import Sequence

from lowrank_tools.planner.measured import FILE, Measurement


def record(rows: Sequence[Measurement]) -> None:
    """Put these in the place of the earlier rows of their kinds."""
    stored = [Measurement(**row) for row in json.loads(FILE.read_text(encoding="utf-8"))]
    kinds = set(map(_kind, rows))
    rounded = [Measurement(*(round(each, 4) if isinstance(each, float) else each for each in row)) for row in rows]  # type: ignore[arg-type]
    everything = sorted([*(row for row in stored if _kind(row) not in kinds), *rounded], key=_kind)
    FILE.write_text("[\n" + ",\n".join(json.dumps(row._asdict()) for row in everything) + "\n]\n", encoding="utf-8")


def _kind(row: Measurement) -> tuple[bool, str]:
    """Each rule's rows with an exchange at every step are measured together, and so are all those of local steps."""
    return (True, "") if row.local_steps else (False, row.rule)
