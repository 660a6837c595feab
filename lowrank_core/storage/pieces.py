"""The engine's state as tensors and plain values, and back, onto any layout.

Each rank saves a *piece*. Every tensor in it is a flat span of a named parameter's field, with its start, so a rank of
any later layout can put together what it needs from whichever pieces it can read.
"""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.collectives import gather_json, world_rank, world_size
from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError, on_every_rank, require_agreement
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.schedule import Clock
from lowrank_core.spans import Span
from lowrank_core.stats import Stats

FORMAT_VERSION = 1
SAME_CHECKPOINT = "Copy one checkpoint to every node."
Piece = dict[str, Any]


def piece_key() -> str:
    """Distributed checkpoints keep one rank's copy of whatever has the same key on several."""
    return f"rank{world_rank()}of{world_size()}"


def part(span: Span, values: Tensor) -> dict[str, Any]:
    return {"start": span.start, "values": values}


def _fields(engine: Engine) -> Iterator[tuple[Shard, dict[str, tuple[Span, Tensor]]]]:
    """Writable views of what is the same on every node."""
    for batch in engine.batches:
        for index, shard in enumerate(batch.shards):
            yield shard, batch.state.shares(index)


def _residuals(engine: Engine) -> Iterator[tuple[Shard, Tensor]]:
    for batch in engine.matrices:
        yield from ((shard, residual) for shard, residual in zip(batch.shards, batch.residuals) if residual is not None)


def _structure(engine: Engine, shard: Shard) -> list[int]:
    """The rank (0 if dense), then the shape."""
    plan = engine.plan.matrices.get(shard.info.name)
    return [plan.rank if plan else 0, *shard.info.shape]


def save_piece(engine: Engine, remainders: bool = True) -> Piece:
    tensors = {shard.info.name: {k: part(*share) for k, share in fields.items()} for shard, fields in _fields(engine)}
    for shard, residual in _residuals(engine):
        tensors[shard.info.name]["residual"] = part(shard.gradient_span, residual)
    for shard in engine.shards:
        if remainders and shard.remainder is not None:
            tensors[shard.info.name]["remainder"] = part(shard.weight_span, shard.remainder)
    clocks = [(batch.shards, clock) for batch, clock in zip(engine.matrices, engine.schedule.clocks)]
    facts = {
        "node": engine.layout.topology.node,
        "nodes": engine.layout.topology.nodes,
        "seed": engine.settings.seed,
        "expected": [engine.expected_clip, engine.expected_loss_scale],
        "stats": asdict(engine.stats),
        "structure": {shard.info.name: _structure(engine, shard) for shard in engine.shards},
        "clocks": {shard.info.name: asdict(clock) for shards, clock in clocks for shard in shards},
    }
    # One string: a distributed checkpoint loads only the keys that the fresh state has, and these come and go.
    return {"format_version": FORMAT_VERSION, "facts": json.dumps(facts), "tensors": tensors}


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


def _check_structure(engine: Engine, saved: dict[str, list[int]]) -> None:
    current = {shard.info.name: _structure(engine, shard) for shard in engine.shards}
    for name in sorted(saved.keys() | current.keys()):
        then, now = saved.get(name), current.get(name)
        if then is None or now is None or then[1:] != now[1:]:
            raise LowRankError(
                f"The checkpoint is of a different model: {name} is {then[1:] if then else 'not trained'} there, and "
                f"{now[1:] if now else 'not trained'} here. Use the same model, or load the weights only."
            )
    for name in current:
        if saved[name] != current[name]:
            raise LowRankError(
                f"{name} has rank {saved[name][0] or 'dense'} in the checkpoint and {current[name][0] or 'dense'} now. "
                "Ranks are fixed for a run: use the settings that it began with, or load the weights only."
            )


@torch.no_grad()
def load_pieces(engine: Engine, pieces: Sequence[Piece]) -> None:
    """Collective. Everything is checked, on every rank, before anything is changed."""

    def parts(name: str, field: str, among: Sequence[Piece] = pieces) -> list[dict[str, Any]]:
        return [piece["tensors"][name][field] for piece in among if field in piece["tensors"][name]]

    with on_every_rank():
        for piece in pieces:
            check_version(piece)
        facts = [json.loads(piece["facts"]) for piece in pieces]
        _check_structure(engine, facts[0]["structure"])
        for shard, fields in _fields(engine):
            for field, (span, _) in fields.items():
                require_cover(parts(shard.info.name, field), span, f"the {field} of {shard.info.name}")
        by_node: dict[int, list[Piece]] = {}
        for piece, fact in zip(pieces, facts):
            by_node.setdefault(fact["node"], []).append(piece)
        readable = [
            node
            for node, theirs in by_node.items()
            if all(covers(parts(s.info.name, "residual", theirs), s.gradient_span) for s, _ in _residuals(engine))
        ]
    require_agreement({"the step of the checkpoint": facts[0]["stats"]["steps"]}, SAME_CHECKPOINT)
    if any(gather_json(engine.exchange.begun)):  # A backward pass had no step.
        engine.exchange.finish()
    mine, weight = _inherit_residuals(engine, readable, facts[0]["nodes"])

    for shard, fields in _fields(engine):
        for field, (span, values) in fields.items():
            values.copy_(assemble(parts(shard.info.name, field), span, values))
        if shard.remainder is not None:
            shard.remainder.copy_(assemble(parts(shard.info.name, "remainder"), shard.weight_span, shard.remainder))
    for shard, residual in _residuals(engine):
        total = torch.zeros_like(residual)  # A piece may hold `residual` itself: distributed checkpoints load in place.
        for node in mine:
            saved = parts(shard.info.name, "residual", by_node[node])
            total.add_(assemble(saved, shard.gradient_span, residual), alpha=weight)
        residual.copy_(total)
    engine.stats = Stats(**facts[0]["stats"])
    engine.expected_clip, engine.expected_loss_scale = facts[0]["expected"]
    for index, batch in enumerate(engine.matrices):
        clock = Clock(**facts[0]["clocks"][batch.shards[0].info.name])
        if not batch.plan.adaptive:
            clock.rate = 2 / batch.plan.refresh_every
        engine.schedule.clocks[index] = clock


def _inherit_residuals(engine: Engine, readable: list[int], old_nodes: int) -> tuple[list[int], float]:
    """The old nodes whose residuals this node takes over, and the weight that keeps the mean over nodes as it was.

    Each goes to one node that can read it, so nothing dense has to be sent.
    """
    topology = engine.layout.topology
    can_read = [set(range(old_nodes)) for _ in range(topology.nodes)]
    for node, theirs in gather_json([topology.node, readable]):
        can_read[node] &= set(theirs)
    heirs: dict[int, int] = {}
    for old in range(old_nodes):
        if able := [node for node in range(topology.nodes) if old in can_read[node]]:
            load = Counter(heirs.values())
            heirs[old] = old if old in able else min(able, key=load.__getitem__)
    if len(heirs) < old_nodes and world_rank() == 0:
        warnings.warn(
            f"The residuals of nodes {sorted(set(range(old_nodes)) - heirs.keys())} are not in the checkpoint. "
            "Training goes on without them; a few steps' worth of their gradients is lost.",
            stacklevel=1,
        )
    return [old for old, heir in heirs.items() if heir == topology.node], topology.nodes / max(1, len(heirs))
