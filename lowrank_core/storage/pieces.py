"""The engine's state as tensors and plain values, and back, onto any layout.

Each rank saves a *piece*. Every tensor in it is a flat span of a named parameter's field, with its start, so a rank of
any later layout can put together what it needs from whichever pieces it can read.
"""

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from lowrank_core.binding import Binding
from lowrank_core.comm.agreement import gather_json, on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.engine.engine import Engine
from lowrank_core.engine.handover import REMAINDER, RESIDUAL, fields_of
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.local.engine import LocalEngine

from .facts import Facts, check_rules, describe, restore_facts, saved_places, saved_step
from .local_pieces import fill_local, save_local
from .parts import Piece, assemble, covers, part, require_cover

FORMAT_VERSION = 3
"""Versions 1 and 2 have the same tensors, and other facts. docs/formats.md lists them."""
SAME_CHECKPOINT = "Copy one checkpoint to every node."


def piece_key(rank: int) -> str:
    """Distributed checkpoints keep one rank's copy of whatever has the same key on several."""
    return f"rank{rank}of{world_size()}"


def save_piece(engine: Engine, remainders: bool = True) -> Piece:
    facts = describe(engine)
    if isinstance(engine, LocalEngine):
        facts["local"], tensors = save_local(engine)
    else:
        tensors = {
            shard.name: {field: part(*share) for field, share in fields.items() if remainders or field != REMAINDER}
            for shard, fields in fields_of(engine).items()
        }
    return {"format_version": FORMAT_VERSION, "facts": json.dumps(facts), "tensors": tensors}


def check_version(saved: dict[str, Any]) -> None:
    if saved["format_version"] > FORMAT_VERSION:
        raise LowRankError(
            f"The checkpoint has format version {saved['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lowrank."
        )


def abandon_any_step(binding: Binding) -> None:
    """Collective. Before state is loaded: a backward pass that had no step may still have collectives under way."""
    if any(gather_json(binding.is_open and binding.engine.pending is not None)):
        binding.engine.abandon_step()


@torch.no_grad()
def load_pieces(binding: Binding, pieces: Sequence[Piece]) -> None:
    """Collective. If it fails on any rank, it does on all, and the optimizer's state is as it was."""
    with on_every_rank():
        if not pieces:
            raise LowRankError(f"Rank {world_rank()} was given no state of lowrank's. {SAME_CHECKPOINT}")
        for piece in pieces:
            check_version(piece)
        facts = [json.loads(piece["facts"]) for piece in pieces]
        if len(set(map(saved_step, facts))) > 1:
            raise LowRankError("The state is of ranks at different steps. Load what all ranks saved at one step.")
        places = saved_places(binding, facts[0])
    require_agreement({"the step of the checkpoint": saved_step(facts[0])}, SAME_CHECKPOINT)
    differs = any(gather_json(places != binding.places or not binding.is_open))
    if differs:
        abandon_any_step(binding)
    with binding.trying(places) if differs else nullcontext():
        if isinstance(binding.engine, LocalEngine):
            fill_local(binding.engine, pieces, facts, partial(abandon_any_step, binding))
        else:
            _fill(binding, pieces, facts)


def _fill(binding: Binding, pieces: Sequence[Piece], facts: Sequence[Facts]) -> None:
    def parts(shard: Shard, field: str, among: Sequence[Piece] = pieces) -> list[dict[str, Any]]:
        return [piece["tensors"][shard.name][field] for piece in among if field in piece["tensors"][shard.name]]

    engine = binding.engine
    shares = [(shard, field, *share) for shard, fields in fields_of(engine).items() for field, share in fields.items()]
    residuals = engine.residuals()
    with on_every_rank():
        check_rules(engine, facts[0])
        for shard, field, span, _ in shares:
            if field not in (RESIDUAL, REMAINDER):
                require_cover(parts(shard, field), span, f"the {field} of {shard.name}")
        by_node: dict[int, list[Piece]] = {}
        for piece, fact in zip(pieces, facts):
            by_node.setdefault(fact["node"], []).append(piece)
        readable = [
            node
            for node, its_pieces in by_node.items()
            if all(covers(parts(shard, RESIDUAL, its_pieces), shard.gradient_span) for shard in residuals)
        ]
    abandon_any_step(binding)
    mine, weight = _inherit_residuals(engine, readable, facts[0]["nodes"])

    for shard, field, span, values in shares:
        if field != RESIDUAL:
            values.copy_(assemble(parts(shard, field), span, values))
    for shard, residual in residuals.items():
        total = torch.zeros_like(residual)  # A piece may hold `residual` itself.
        for node in mine:
            total.add_(assemble(parts(shard, RESIDUAL, by_node[node]), shard.gradient_span, residual), alpha=weight)
        residual.copy_(total)
    restore_facts(engine, facts[0])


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
