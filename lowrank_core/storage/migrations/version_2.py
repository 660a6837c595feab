"""Version 2 has other names for Adam's moments, one count of steps for all parameters, and no state of frozen ones."""

import json
from typing import Any

from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.storage.parts import Piece

_RENAMED = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
_OUTER_STEP = [0.8, 0.6]
"""The default of version 2, with which such a run goes on."""


def upgrade(piece: Piece) -> Piece:
    facts, tensors = json.loads(piece["facts"]), piece["tensors"]
    tensors = {name: {_RENAMED.get(key, key): part for key, part in fields.items()} for name, fields in tensors.items()}
    names, steps = facts["structure"], facts["stats"]["steps"]
    facts["updates"] = {name: steps - facts["missed"].get(name, 0) for name in names}
    facts["rules"] = {name: "muon" if name in facts["muon"] else "adam" for name in names}
    facts |= {"frozen": {}, "changing_buffers": [], "rank": None, "has_whole_state": False}
    if facts["ranks_from"]:
        facts["ranks_from"] = _ranks_from(facts["ranks_from"])
    if "local" in facts:
        limits = [LARGEST_NORM] * facts["nodes"]  # Each delta in flight only has to be finite.
        in_flight = [
            each | {"limits": limits, "buffers": [], "changed_buffers": [], "last_used": []}
            for each in facts["local"]["in_flight"]
        ]
        facts["local"] |= {
            "in_flight": in_flight,
            "limits": None,
            "outer": _OUTER_STEP,
            "last_used": {},
            "changing_buffers": [],
        }
    return {**piece, "format_version": 3, "facts": json.dumps(facts), "tensors": tensors}


def _ranks_from(stored: dict[str, Any]) -> dict[str, Any]:
    """Its budget was `compression` for each byte of a number."""
    others = {key: value for key, value in stored.items() if key != "compression"}
    preset = "default" if stored["preset"] == "fine-tune" else stored["preset"]
    return others | {"bits": stored["compression"] and 8 / stored["compression"], "preset": preset, "codec": "levels"}
