"""The engine's state as tensors and plain values, and back, onto any layout.

Each rank saves a *piece*. Every tensor in it is a flat span of a named parameter's field, with its start, so a rank of
any later layout can put together what it needs from whichever pieces it can read.
"""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.agreement import gather_json, on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.budget import make_plan
from lowrank_core.spans import Span

from .facts import Facts, check_structure, describe, restore_facts, structure

FORMAT_VERSION = 2
"""Version 1 is the same, without Muon and the peak of the norm."""
SAME_CHECKPOINT = "Copy one checkpoint to every node."
Piece = dict[str, Any]


def piece_key() -> str:
    """Distributed checkpoints keep one rank's copy of whatever has the same key on several."""
    return f"rank{world_rank()}of{world_size()}"


def part(span: Span, values: Tensor) -> dict[str, Any]:
    return {"start": span.start, "values": values}


def _fields(engine: Engine) -> Iterator[tuple[Shard, dict[str, tuple[Span, Tensor]]]]:
    """Writable views of what is the same on every node."""
    for batch in engine.parts.batches:
        for index, shard in enumerate(batch.shards):
            yield shard, {name: share for state in batch.states for name, share in state.shares(index).items()}


def save_piece(engine: Engine, remainders: bool = True) -> Piece:
    tensors = {shard.name: {key: part(*share) for key, share in fields.items()} for shard, fields in _fields(engine)}
    for shard, residual in engine.residuals().items():
        tensors[shard.name]["residual"] = part(shard.gradient_span, residual)
    for shard, remainder in engine.masters.remainders.items() if remainders else ():
        tensors[shard.name]["remainder"] = part(shard.weight_span, remainder)
    # One string: a distributed checkpoint loads only the keys that the fresh state has, and these come and go.
    return {"format_version": FORMAT_VERSION, "facts": json.dumps(describe(engine)), "tensors": tensors}


def covers(parts: Sequence[dict[str, Any]], span: Span) -> bool:
    reached = span.start
    for start, length in sorted((saved["start"], len(saved["values"])) for saved in parts):
        if start <= reached:
            reached = max(reached, start + length)
    return reached >= span.stop


def assemble(parts: Sequence[dict[str, Any]], span: Span, like: Tensor) -> Tensor:
    """The elements `span`, each from the first part that has it."""
    values, reached = like.new_zeros(span.length), span.start
    for saved in sorted(parts, key=lambda saved: saved["start"]):
        held = Span(saved["start"], saved["start"] + len(saved["values"]))
        common = held.overlap(Span(reached, span.stop))
        if common.length:
            common.within(span).of(values).copy_(common.within(held).of(saved["values"]))
            reached = common.stop
    return values


def require_cover(parts: Sequence[dict[str, Any]], span: Span, what: str) -> None:
    if not covers(parts, span):
        raise LowRankError(
            f"Part of {what} is missing from what rank {world_rank()} was given. Every rank must save its state, and "
            "each node needs the files of one whole node (of all ranks, if the model was fully sharded)."
        )


def check_version(saved: dict[str, Any]) -> None:
    if saved["format_version"] > FORMAT_VERSION:
        raise LowRankError(
            f"The checkpoint has format version {saved['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lowrank."
        )


def abandon_any_step(engine: Engine) -> None:
    """Collective. Before state is loaded: a backward pass that had no step may still have collectives under way."""
    if any(gather_json(engine.pending is not None)):
        engine.abandon_step()


@torch.no_grad()
def load_pieces(engine: Engine, pieces: Sequence[Piece]) -> None:
    """Collective. Everything is checked, on every rank, before anything is changed."""

    def parts(name: str, field: str, among: Sequence[Piece] = pieces) -> list[dict[str, Any]]:
        return [piece["tensors"][name][field] for piece in among if field in piece["tensors"][name]]

    with on_every_rank():
        for piece in pieces:
            check_version(piece)
        facts = [json.loads(piece["facts"]) for piece in pieces]
    _adopt_saved_plan(engine, facts[0])
    residuals = engine.residuals()
    with on_every_rank():
        check_structure(engine, facts[0])
        for shard, fields in _fields(engine):
            for field, (span, _) in fields.items():
                require_cover(parts(shard.name, field), span, f"the {field} of {shard.name}")
        by_node: dict[int, list[Piece]] = {}
        for piece, fact in zip(pieces, facts):
            by_node.setdefault(fact["node"], []).append(piece)
        readable = [
            node
            for node, its_pieces in by_node.items()
            if all(covers(parts(s.name, "residual", its_pieces), s.gradient_span) for s in residuals)
        ]
    require_agreement({"the step of the checkpoint": facts[0]["stats"]["steps"]}, SAME_CHECKPOINT)
    abandon_any_step(engine)
    mine, weight = _inherit_residuals(engine, readable, facts[0]["nodes"])

    for shard, fields in _fields(engine):
        for field, (span, values) in fields.items():
            values.copy_(assemble(parts(shard.name, field), span, values))
    for shard, remainder in engine.masters.remainders.items():
        remainder.copy_(assemble(parts(shard.name, "remainder"), shard.weight_span, remainder))
    for shard, residual in residuals.items():
        total = torch.zeros_like(residual)  # A piece may hold `residual` itself: distributed checkpoints load in place.
        for node in mine:
            saved = parts(shard.name, "residual", by_node[node])
            total.add_(assemble(saved, shard.gradient_span, residual), alpha=weight)
        residual.copy_(total)
    restore_facts(engine, facts[0])


def _adopt_saved_plan(engine: Engine, facts: Facts) -> None:
    """Collective. A run of version 1 with any 'compress' pattern compressed even what takes fewer bytes dense."""
    if not engine.settings.compress:
        return
    infos = [shard.info for shard in engine.shards]
    with on_every_rank():
        plan = make_plan(infos, engine.settings, engine.layout.gradient_dtype.itemsize, guarded=False)
    if all(gather_json(plan != engine.plan and structure(infos, plan) == facts["structure"])):
        abandon_any_step(engine)
        engine.build(plan)


def _inherit_residuals(engine: Engine, readable: list[int], old_nodes: int) -> tuple[list[int], float]:
    """The old nodes whose residuals this node takes over, and the weight that keeps the mean over nodes as it was.

    Each goes to one node that can read it, so nothing dense has to be sent.
    """
    topology = engine.layout.topology
    can_read = [set(range(old_nodes)) for _ in range(topology.nodes)]
    for node, its_readable in gather_json([topology.node, readable]):
        can_read[node] &= set(its_readable)
    takers: dict[int, int] = {}
    for old in range(old_nodes):
        if able := [node for node in range(topology.nodes) if old in can_read[node]]:
            load = Counter(takers.values())
            takers[old] = old if old in able else min(able, key=load.__getitem__)
    if len(takers) < old_nodes and world_rank() == 0:
        warnings.warn(
            f"The residuals of nodes {sorted(set(range(old_nodes)) - takers.keys())} are not in the checkpoint. "
            "Training goes on without them; a few steps' worth of their gradients is lost.",
            stacklevel=1,
        )
    return [old for old, taker in takers.items() if taker == topology.node], topology.nodes / max(1, len(takers))
