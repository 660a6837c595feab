"""Version 1 has the tensors of version 2, and fewer facts. Its state dicts hold a piece as it is, and not packed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lowrank_core.storage.parts import Piece

_PART = re.compile(r"tensors\.(?P<name>.+)\.(?P<field>\w+)\.start")


def upgrade(piece: Piece) -> Piece:
    facts = json.loads(piece["facts"])
    facts = {"peak_norm": 0.0, "ranks_from": None, "missed": {}, "untrained": [], "muon": []} | facts
    facts = {"recent_passes": []} | facts | {"stats": {"rejected_syncs": 0} | facts["stats"]}
    return {**piece, "format_version": 2, "facts": json.dumps(facts)}


def unflatten(
    entries: Sequence[str], read: Callable[[Iterable[str]], dict[str, Any]], lazily: Callable[[str], Any]
) -> Piece:
    """Put a piece together from the flat keys that a distributed checkpoint has made of it."""
    small = read(entry for entry in entries if not entry.endswith(".values"))
    tensors: dict[str, dict[str, Any]] = defaultdict(dict)
    for part in filter(None, map(_PART.fullmatch, entries)):
        values = lazily(f"tensors.{part['name']}.{part['field']}.values")
        tensors[part["name"]][part["field"]] = {"start": small[part[0]], "values": values}
    return {"tensors": tensors, "format_version": small["format_version"], "facts": small["facts"]}
