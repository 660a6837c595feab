"""What a piece holds with local steps: the shared weights, the node's own weights and moments, and syncs in flight."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_rank
from lowrank_core.engine.engine import REMAINDER, Engine
from lowrank_core.layout.shard import Shard
from lowrank_core.spans import Span, ceil_div
from lowrank_core.strategies.local_steps.strategy import LocalSteps
from lowrank_core.strategies.local_steps.syncs import Outcome

from . import script_state
from .facts import Facts, restore_facts
from .parts import Piece, Tensors, assemble, covers, part, parts_in, require_cover

SHARED, OUTER_MOMENTUM, OWN, DEFERRED = "shared_weight", "outer_momentum", "own_weight", "deferred"


def save_local(local: LocalSteps, facts: Facts, tensors: Tensors) -> None:
    """Add to a piece, with no collective. It waits for the syncs in flight to arrive."""
    syncs, topology = local.syncs, local.layout.topology
    for shard in local.shards:
        # A copy, since a trainer may go on to show the shared weights while it writes the state dict.
        own = local.set_aside[shard] if shard in local.set_aside else shard.weight().to("cpu", copy=True)
        tensors[shard.name][OWN] = part(shard.weight_span, own)
        for field, values in _shared_fields(local, shard).items() if local.has_shared_weights else ():
            tensors[shard.name][field] = part(shard.weight_span, values)
    for shard, deferred in local.shared.idle.deferred.items():
        tensors[shard.name][DEFERRED] = part(shard.weight_span, deferred)
    in_flight = []
    for sync in syncs.in_flight:
        norms, limits, differ, shares, last_used, changed_buffers, first_buffers = sync.outcome
        in_flight.append(
            {"step": sync.step, "norms": norms, "limits": limits, "differ": differ, "last_used": last_used}
        )
        in_flight[-1] |= {
            "replaced": sorted(sync.replaced),
            "buffers": sync.buffers,
            "changed_buffers": changed_buffers,
        }
        for bits, (mean, sent) in shares.items():
            span = sync.packings[bits].share
            tensors[_sync_name(sync.step, bits)] = {"mean": part(span, mean), "sent": part(span, sent)}
        if sync.own_buffers is not None and first_buffers is not None:
            share = Span(topology.local_rank * len(first_buffers), 0)
            buffers = {"first": part(share, first_buffers), "own": part(Span(0, 0), sync.own_buffers)}
            tensors[_buffers_name(sync.step)] = buffers
    script_state.save_script_state(local.parts, facts, tensors)
    facts["local"] = {
        "steps": syncs.steps,
        "is_level": local.is_level,
        "limits": syncs.limits.saved(),
        "in_flight": in_flight,
        "has_shared": local.has_shared_weights,
        "last_used": local.shared.idle.last_used,
        "outer": local.shared.outer,
        "changing_buffers": syncs.changing_buffers,
        "site": syncs.saved(),
        "plan": _plan_facts(local),
        "place": [topology.local_rank, topology.node_size],
    }


def fill_local(engine: Engine, pieces: Sequence[Piece], facts: Sequence[Facts], go: Callable[[], None]) -> None:
    """Collective. It calls `go` once all ranks know that they have what they need, before anything is changed."""
    local, saved = engine.strategy, facts[0]["local"]
    assert isinstance(local, LocalSteps)
    by_node: dict[int, list[Piece]] = {}
    for piece, fact in zip(pieces, facts):
        by_node.setdefault(fact["node"], []).append(piece)
    sources = _sources(local, by_node, facts[0]["nodes"])
    source = by_node[sources[0]]
    # From one rank's state dict, all nodes begin anew from the weights that the script loads into the model.
    is_from_one_rank = len(pieces) == 1 and facts[0]["has_whole_state"]
    has_weights = all(gather_json(not is_from_one_rank or _has_weights(local, source)))
    with on_every_rank():
        rest = script_state.read_rest(
            engine.parts, [each for each in zip(pieces, facts) if each[1]["node"] == sources[0]]
        )
        moments = {shard: _moments(shard, fields, source, rest) for shard, fields in engine.fields().items()}
        weights = (OWN, *((SHARED, OUTER_MOMENTUM) if saved["has_shared"] else ())) if has_weights else ()
        for shard, names in moments.items():
            for field in (*names, *weights):
                require_cover(parts_in(source, shard.name, field), shard.weight_span, f"the {field} of {shard.name}")
    go()
    _warn_of_lost_nodes(sources, facts[0]["nodes"])

    def mean(name: str, field: str, span: Span, like: Tensor, nodes: Sequence[int] = sources) -> Tensor:
        terms = [assemble(parts_in(by_node[node], name, field), span, like) for node in nodes]
        return terms[0] if len(terms) == 1 else torch.stack(terms).mean(0)

    for shard, fields in engine.fields().items():
        for field, (span, values) in fields.items():
            values.copy_(mean(shard.name, field, span, values))
    _fill_scripts_state(engine, rest, moments, mean)
    nodes_facts = next(fact for fact in facts if fact["node"] == sources[0])
    restore_facts(engine, nodes_facts)
    local.syncs.steps, local.syncs.changing_buffers = saved["steps"], saved["changing_buffers"]
    local.shared.outer, local.shared.idle.last_used = saved["outer"], nodes_facts["local"]["last_used"]
    local.shared.idle.deferred.clear()
    if not has_weights:
        local.syncs.resume({})
        local.resume_from({}, is_level=True)
        return

    own_weights = {}
    for shard in local.shards:
        own_weights[shard] = mean(shard.name, OWN, shard.weight_span, shard.weight().new_empty(0, device="cpu"))
        for field, values in _shared_fields(local, shard).items():
            values.copy_(mean(shard.name, field, shard.weight_span, values, sources[:1]))
        if any(parts_in(by_node[node], shard.name, DEFERRED) for node in sources):
            local.shared.idle.deferred[shard] = mean(
                shard.name, DEFERRED, shard.weight_span, engine.parts.workspace.zeros(0)
            )
            local.shared.idle.last_used.setdefault(shard.name, saved["steps"])
    local.syncs.resume(saved["site"])
    local.resume_from(own_weights, saved["is_level"])
    has_same_parts = saved["plan"] == _plan_facts(local)
    if has_same_parts and facts[0]["nodes"] == local.layout.topology.nodes:
        _resume_syncs(local, saved["in_flight"], source)
    goes_on_as_before = has_same_parts and len(sources) == 1 and len(local.syncs.in_flight) == len(saved["in_flight"])
    local.syncs.limits.resume(nodes_facts["local"]["limits"] if goes_on_as_before else None)


def _moments(shard: Shard, fields: Any, pieces: Sequence[Piece], scripts: dict[Shard, Any]) -> list[str]:
    """Return their names. A script's optimizer has whichever were saved."""
    names = pieces[0]["tensors"][shard.name] if shard in scripts else fields
    return [name for name in names if name not in (OWN, SHARED, OUTER_MOMENTUM, DEFERRED, REMAINDER)]


def _fill_scripts_state(
    engine: Engine, rest: dict[Shard, dict[str, Any]], moments: dict[Shard, list[str]], mean: Callable[..., Tensor]
) -> None:
    """Collective in the node. One flat parameter of FSDP1's stands for several shards."""
    states = {shard.param: state for shard, state in rest.items()}
    for shard in rest:
        state, optimizer = states[shard.param], engine.roles[shard.name].optimizer
        for name in moments[shard]:
            values = mean(shard.name, name, shard.weight_span, shard.weight().new_empty(0))
            shard.fill(state.setdefault(name, torch.zeros_like(shard.param, requires_grad=False)), values)
        assert optimizer is not None
        optimizer.state.pop(shard.param, None)
        optimizer.state.update({shard.param: state} if state else {})


def _resume_syncs(local: LocalSteps, saved: Sequence[Facts], pieces: Sequence[Piece]) -> None:
    """Collective. If they cannot land as they would have, their deltas stay in the nodes' weights for a later sync."""
    like, topology, syncs, is_whole = local.parts.workspace.zeros(0), local.layout.topology, [], True

    def read(name: str, field: str, span: Span) -> Tensor:
        nonlocal is_whole
        is_whole &= covers(parts_in(pieces, name, field), span)
        return assemble(parts_in(pieces, name, field), span, like)

    for facts in saved:
        sync, first_buffers = local.syncs.saved_sync(facts["step"], facts["buffers"]), None
        shares = {
            bits: (read(name, "mean", packing.share), read(name, "sent", packing.share))
            for bits, packing in sync.packings.items()
            for name in [_sync_name(sync.step, bits)]
        }
        if own := parts_in(pieces, _buffers_name(sync.step), "own"):
            sync.own_buffers = own[0]["values"][:].to(like.device, torch.float32)
            width = ceil_div(len(sync.own_buffers), topology.node_size)
            share = Span(topology.local_rank * width, (topology.local_rank + 1) * width)
            first_buffers = read(_buffers_name(sync.step), "first", share).float()
        figures = facts["norms"], facts["limits"], facts["differ"]
        sync.outcome = Outcome(*figures, shares, facts["last_used"], facts["changed_buffers"], first_buffers)
        sync.replaced.update(facts["replaced"])
        syncs.append(sync)
    if all(gather_json(is_whole)):
        local.syncs.in_flight.extend(syncs)


def _has_weights(local: LocalSteps, pieces: Sequence[Piece]) -> bool:
    return all(covers(parts_in(pieces, shard.name, OWN), shard.weight_span) for shard in local.shards)


def _sources(local: LocalSteps, by_node: dict[int, list[Piece]], old_nodes: int) -> list[int]:
    """Return the old nodes whose mean this one goes on from: with fewer nodes several, and with more a shared one."""
    topology = local.layout.topology
    readable = [node for node, pieces in sorted(by_node.items()) if _has_weights(local, pieces)]
    mine = [node for node in readable if node % topology.nodes == topology.node % old_nodes]
    return mine or readable[:1] or [min(by_node)]


def _warn_of_lost_nodes(sources: list[int], old_nodes: int) -> None:
    lost = set(range(old_nodes)).difference(*gather_json(sources))
    if lost and world_rank() == 0:
        warnings.warn(
            f"The own weights of nodes {sorted(lost)} are not in the checkpoint. Training goes on from another node's; "
            "what those had learnt and not yet sent is lost.",
            stacklevel=1,
        )


def _shared_fields(local: LocalSteps, shard: Shard) -> dict[str, Tensor]:
    return {SHARED: local.shared.weights[shard], OUTER_MOMENTUM: local.shared.momenta[shard]}


def _plan_facts(local: LocalSteps) -> list[Any]:
    """Return what decides the windows. A run may be resumed with others."""
    return [len(local.plan.parts), local.plan.bits, local.plan.fixed_bytes, list(local.parts.settings.dense)]


def _sync_name(step: int, bits: int) -> str:
    return f"the sync after step {step} at {bits} bits"


def _buffers_name(step: int) -> str:
    return f"the buffers in the sync after step {step}"
