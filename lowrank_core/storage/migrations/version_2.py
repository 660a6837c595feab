"""Version 2 has other names for Adam's moments, one count of steps for all parameters, and no state of frozen ones."""

import json
from typing import Any

from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.move import move
from lowrank_core.layout.shard import Layout
from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.method.projection import RESIDUAL
from lowrank_core.spans import Span
from lowrank_core.storage.parts import Piece, part

_RENAMED = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
_OUTER_STEP = [0.8, 0.6]
"""The default of version 2, with which such a run goes on."""


def upgrade(piece: Piece) -> Piece:
    facts, tensors = json.loads(piece["facts"]), piece["tensors"]
    tensors = {name: {_RENAMED.get(key, key): part for key, part in fields.items()} for name, fields in tensors.items()}
    names, steps = facts["structure"], facts["stats"]["steps"]
    facts["updates"] = {name: steps - facts["missed"].get(name, 0) for name in names}
    facts["rule"] = "muon" if facts["muon"] else "adam"
    facts["rules"] = {name: "muon" if name in facts["muon"] else "adam" for name in names}
    facts |= {"frozen": {}, "changing_buffers": [], "rank": None, "has_whole_state": False, "bits": None}
    facts["stats"]["budgets"] = {}
    if facts["ranks_from"]:
        facts["ranks_from"] = _ranks_from(facts["ranks_from"])
    if "local" in facts:
        limits = [LARGEST_NORM] * facts["nodes"]  # Each delta in flight only has to be finite.
        in_flight = [
            each | {"limits": limits, "buffers": [], "changed_buffers": [], "last_used": []}
            for each in facts["local"]["in_flight"]
        ]
        run = facts["local"]["site"].get("run")  # It met at a lighthouse. Its checkpoint can found a run in a store.
        facts["local"] |= {
            "site": {} if run is None else {"run": str(run)},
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


def move_residuals(piece: Piece, layout: Layout) -> Piece:
    """Collective in the node, for ranks that each load only their own piece.

    Under fully sharded FSDP, version 2 gave the ranks of a node other spans of a residual than they have now.
    """
    residuals = {name: fields[RESIDUAL] for name, fields in piece["tensors"].items() if RESIDUAL in fields}
    spans = {name: [each["start"], each["start"] + len(each["values"])] for name, each in residuals.items()}
    by_rank, tensors = gather_json_in(layout.topology.neighbours, spans), dict(piece["tensors"])
    for shard in (shard for shard in layout.shards if shard.name in residuals):
        held, wanted = [Span(*each[shard.name]) for each in by_rank], layout.node_spans[shard.name].gradient
        if held != wanted and sum(span.length for span in set(held)) == shard.info.numel:
            values = residuals[shard.name]["values"][:].to(layout.device)
            (moved,) = move([values], [held], [wanted], layout.topology.fast)
            tensors[shard.name] = tensors[shard.name] | {RESIDUAL: part(shard.gradient_span, moved)}
    return piece | {"tensors": tensors}
