"""The engine's state as tensors and plain values, and back, onto any layout.

Each rank saves a *piece*. Every tensor in it is a flat span of a named parameter's field, with its start, so a rank of
any later layout can put together what it needs from whichever pieces it can read.
"""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from lowrank_core.binding import Binding
from lowrank_core.comm.agreement import gather_json, on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.engine.engine import REMAINDER, Engine
from lowrank_core.engine.strategy import is_unsent
from lowrank_core.errors import LowRankError
from lowrank_core.log import logger
from lowrank_core.method.projection import RESIDUAL
from lowrank_core.spans import Span
from lowrank_core.strategies.local_steps.strategy import LocalSteps

from . import migrations
from .facts import Facts, describe, has_new_budget, restore_facts, saved_places, saved_settings, saved_step
from .local_pieces import fill_local, save_local
from .other_state import load_other_state, save_other_state
from .parts import Piece, assemble, covers, part, parts_in, require_cover

FORMAT_VERSION = 3
SAME_CHECKPOINT = "Copy one checkpoint to every node."


def piece_key(rank: int) -> str:
    """Distributed checkpoints keep one rank's copy of whatever has the same key on several."""
    return f"rank{rank}of{world_size()}"


def save_piece(binding: Binding, is_for_a_state_dict: bool = False) -> Piece:
    """It does not communicate. A folder has the full-precision weights, and a state dict needs their remainders.

    Under DDP, the state dict of a node's first rank has the node's whole state, but for what a run can do without.
    """
    engine = binding.engine
    facts, topology, is_local = describe(binding), engine.layout.topology, isinstance(engine.strategy, LocalSteps)
    facts["has_whole_state"] = is_for_a_state_dict and engine.mirror is not None and topology.local_rank == 0
    facts["frozen"], tensors = save_other_state(binding)
    if isinstance(engine.strategy, LocalSteps):
        engine.strategy.follow_loads()
    left_out = () if is_for_a_state_dict or is_local else (REMAINDER,)
    for shard, fields in engine.fields().items():
        tensors[shard.name] = {field: part(*share) for field, share in fields.items() if field not in left_out}
    if facts["has_whole_state"] and engine.mirror is not None:
        for (shard, field), values in engine.mirror.whole_fields().items():
            tensors[shard.name][field] = part(Span(0, 0), values)
    if isinstance(engine.strategy, LocalSteps):
        save_local(engine.strategy, facts, tensors)
    return {"format_version": FORMAT_VERSION, "facts": json.dumps(facts), "tensors": tensors}


def check_version(saved: Piece) -> None:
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
        version, pieces = pieces[0]["format_version"], list(map(migrations.upgrade, pieces))
        facts = [json.loads(piece["facts"]) for piece in pieces]
        if len(set(map(saved_step, facts))) > 1:
            raise LowRankError("The state is of ranks at different steps. Load what all ranks saved at one step.")
        settings = saved_settings(binding, facts[0])
        places = saved_places(binding, settings, facts[0])
    require_agreement({"the step of the checkpoint": saved_step(facts[0])}, SAME_CHECKPOINT)
    differs = any(gather_json((settings, places) != (binding.engine.settings, binding.places) or not binding.is_open))
    if differs or any(gather_json(version < FORMAT_VERSION)):
        abandon_any_step(binding)
    is_new_budget = has_new_budget(binding.engine, facts[0])
    bits = None if is_new_budget else facts[0]["bits"]
    go = partial(_begin_to_fill, binding, bits)
    with binding.trying(settings, places, bits, is_new_budget) if differs else nullcontext():
        if isinstance(binding.engine.strategy, LocalSteps):
            fill_local(binding.engine, pieces, facts, go)
        else:
            _fill(binding.engine, migrations.fit_to(binding.engine.layout, pieces, version), facts, go)
    load_other_state(binding, pieces, facts)
    if is_new_budget:
        binding.budget.follow_new_settings()
    binding.engine.state_changed()
    if settings != binding.given_settings and world_rank() == 0:
        logger.info("lowrank goes on with the checkpoint's rule, %s. To switch, load the weights only.", settings.rule)


def _begin_to_fill(binding: Binding, bits: float | None) -> None:
    """Collective. All ranks know by now that they have what they need."""
    abandon_any_step(binding)
    if isinstance(binding.engine.strategy, LocalSteps):
        binding.engine.strategy.syncs.abandon()
    binding.budget.resume(bits)


def _fill(engine: Engine, pieces: Sequence[Piece], facts: Sequence[Facts], go: Callable[[], None]) -> None:
    shares = [(shard, field, *share) for shard, fields in engine.fields().items() for field, share in fields.items()]
    unsent = [share for share in shares if is_unsent(share[1])]
    with on_every_rank():
        for shard, field, span, _ in shares:
            if not is_unsent(field) and field != REMAINDER:
                require_cover(parts_in(pieces, shard.name, field), span, f"the {field} of {shard.name}")
        by_node: dict[int, list[Piece]] = {}
        for piece, fact in zip(pieces, facts):
            by_node.setdefault(fact["node"], []).append(piece)
        readable = [
            node
            for node, its_pieces in by_node.items()
            if all(covers(parts_in(its_pieces, shard.name, field), span) for shard, field, span, _ in unsent)
        ]
    go()
    mine, weight = _inherit_residuals(engine, readable, facts[0]["nodes"])

    for shard, field, span, values in shares:
        if not is_unsent(field):
            values.copy_(assemble(parts_in(pieces, shard.name, field), span, values))
    for shard, field, span, values in unsent:
        total = torch.zeros_like(values)  # A piece may hold `values` itself.
        # Residuals keep their sum. Statistics describe a node's gradients, so every node needs some.
        sources = mine if field == RESIDUAL else mine or readable[:1]
        for node in sources:
            saved = assemble(parts_in(by_node.get(node, []), shard.name, field), span, values)
            total.add_(saved, alpha=weight if field == RESIDUAL else 1 / len(sources))
        values.copy_(total)
    restore_facts(engine, facts[0])


def _inherit_residuals(engine: Engine, readable: list[int], old_nodes: int) -> tuple[list[int], float]:
    """Return the old nodes whose residuals this node takes over, and the weight that keeps their mean as it was.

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
            f"The residuals of nodes {sorted(set(range(old_nodes)) - takers.keys())} are not in the checkpoint, or "
            "not whole. Training goes on without what is missing; a few steps' worth of those gradients is lost.",
            stacklevel=1,
        )
    if not takers:  # As when rank 0 has saved alone. Each rank keeps what there is of its own.
        return [topology.node], 1.0
    return [old for old, taker in takers.items() if taker == topology.node], topology.nodes / len(takers)
