"""What a piece holds with local steps: the shared weights, the node's own weights and moments, and syncs in flight."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_rank
from lowrank_core.engine.handover import REMAINDER, fields_of
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.local.engine import LocalEngine
from lowrank_core.local.envelope import envelopes
from lowrank_core.local.syncs import Outcome
from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.spans import Span

from .facts import Facts, check_rules, restore_facts
from .parts import Piece, assemble, covers, part, require_cover

SHARED, OUTER_MOMENTUM, OWN = "shared_weight", "outer_momentum", "own_weight"
SCRIPTS = "the script's optimizers"
"""Beside the parameters' names, as are those of `_flight_name`."""
Tensors = dict[str, dict[str, Any]]


def save_local(engine: LocalEngine) -> tuple[Facts, Tensors]:
    """With no collective. It waits for the syncs in flight to arrive."""
    engine.follow_loads()
    syncs, topology, tensors = engine.syncs, engine.layout.topology, Tensors()
    for shard, fields in fields_of(engine).items():
        own = engine.set_aside.get(shard, shard.weight())
        tensors[shard.name] = {field: part(*share) for field, share in fields.items()}
        tensors[shard.name][OWN] = part(shard.weight_span, own)
        for field, values in _shared_fields(engine, shard).items() if engine.has_shared_weights else ():
            tensors[shard.name][field] = part(shard.weight_span, values)
    flights = []
    for flight in syncs.in_flight:
        norms, limits, differ, shares = flight.outcome
        replaced = sorted(flight.replaced)
        flights.append({"step": flight.step, "norms": norms, "limits": limits, "differ": differ, "replaced": replaced})
        for bits, (mean, sent) in shares.items():
            span = flight.envelopes[bits].share
            tensors[_flight_name(flight.step, bits)] = {"mean": part(span, mean), "sent": part(span, sent)}
    for index, rule in enumerate(engine.parts.script_rules):
        tensors.setdefault(SCRIPTS, {})[str(index)] = part(Span(0, 0), rule.save())
    facts = {"steps": syncs.steps, "is_level": engine.is_level, "limits": syncs.limits.saved(), "in_flight": flights}
    facts |= {"has_shared": engine.has_shared_weights, "site": syncs.saved()}
    return facts | {"plan": _plan_facts(engine), "place": [topology.local_rank, topology.node_size]}, tensors


def fill_local(engine: LocalEngine, pieces: Sequence[Piece], facts: Sequence[Facts], go: Callable[[], None]) -> None:
    """Collective. Calls `go` once all ranks know that they have what they need, before anything is changed."""
    local, is_level = facts[0]["local"], facts[0]["local"]["is_level"]
    by_node: dict[int, list[Piece]] = {}
    for piece, fact in zip(pieces, facts):
        by_node.setdefault(fact["node"], []).append(piece)
    with on_every_rank():
        check_rules(engine, facts[0])
        sources = _sources(engine, by_node, facts[0]["nodes"])
        for shard, fields in fields_of(engine).items():
            for field in (
                OWN,
                *(fields.keys() - {REMAINDER}),
                *(_shared_fields(engine, shard) if local["has_shared"] else ()),
            ):
                require_cover(
                    _parts(by_node[sources[0]], shard.name, field), shard.weight_span, f"the {field} of {shard.name}"
                )
        scripts_states = _scripts_states(engine, [pair for pair in zip(pieces, facts) if pair[1]["node"] == sources[0]])
    go()
    _warn_of_lost_nodes(sources, facts[0]["nodes"])

    def mean(name: str, field: str, span: Span, like: Tensor, nodes: Sequence[int] = sources) -> Tensor:
        terms = [assemble(_parts(by_node[node], name, field), span, like) for node in nodes]
        return terms[0] if len(terms) == 1 else torch.stack(terms).mean(0)

    engine.syncs.abandon()
    own_weights = {}
    for shard, fields in fields_of(engine).items():
        own_weights[shard] = mean(shard.name, OWN, shard.weight_span, shard.weight().new_empty(0, device="cpu"))
        for field, (span, values) in fields.items():
            values.copy_(mean(shard.name, field, span, values))
        for field, values in _shared_fields(engine, shard).items():
            values.copy_(mean(shard.name, field, shard.weight_span, values, sources[:1]))
    for rule, states in zip(engine.parts.script_rules, scripts_states):
        rule.load(states)
    engine.syncs.resume(local["site"])
    engine.resume_from(own_weights, is_level)
    nodes_facts = next(fact for fact in facts if fact["node"] == sources[0])
    restore_facts(engine, nodes_facts)
    engine.syncs.steps = local["steps"]
    has_same_parts = local["plan"] == _plan_facts(engine)
    if has_same_parts:
        _resume_flights(engine, local["in_flight"], by_node[sources[0]], mean, facts[0]["nodes"])
    goes_on_as_before = has_same_parts and len(sources) == 1 and len(engine.syncs.in_flight) == len(local["in_flight"])
    engine.syncs.limits.resume(nodes_facts["local"].get("limits") if goes_on_as_before else None)


def _resume_flights(
    engine: LocalEngine, saved: Sequence[Facts], pieces: Sequence[Piece], mean: Callable[..., Tensor], old_nodes: int
) -> None:
    """Collective. If they cannot land as they would have, their deltas stay in the nodes' weights for a later sync."""
    like = engine.parts.workspace.zeros(0)
    spans = {
        (flight["step"], bits): envelope.share
        for flight in saved
        for bits, envelope in envelopes(*engine.plan.part_after(flight["step"]), engine.layout).items()
    }
    is_whole = all(covers(_parts(pieces, _flight_name(*key), "mean"), span) for key, span in spans.items())
    if not all(gather_json(is_whole and old_nodes == engine.layout.topology.nodes)):
        return
    for flight in saved:
        shares = {
            bits: (
                mean(_flight_name(step, bits), "mean", span, like),
                mean(_flight_name(step, bits), "sent", span, like),
            )
            for (step, bits), span in spans.items()
            if step == flight["step"]
        }
        limits = flight.get("limits", [LARGEST_NORM] * old_nodes)
        resumed = engine.syncs.flight_after(flight["step"], Outcome(flight["norms"], limits, flight["differ"], shares))
        resumed.replaced.update(flight["replaced"])
        engine.syncs.in_flight.append(resumed)


def _sources(engine: LocalEngine, by_node: dict[int, list[Piece]], old_nodes: int) -> list[int]:
    """The old nodes whose mean this one goes on from: with fewer nodes several, and with more, one that others copy."""
    topology = engine.layout.topology
    readable = [
        node
        for node, pieces in sorted(by_node.items())
        if all(covers(_parts(pieces, shard.name, OWN), shard.weight_span) for shard in engine.shards)
    ]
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


def _scripts_states(engine: LocalEngine, saved: Sequence[tuple[Piece, Facts]]) -> list[dict[Tensor, Any]]:
    """lowrank knows nothing of its layout, so it fits only a rank with the same part of the model."""
    rules, topology = engine.parts.script_rules, engine.layout.topology
    if not rules:
        return []
    place = [topology.local_rank, topology.node_size]
    stored = next((piece["tensors"].get(SCRIPTS) for piece, fact in saved if fact["local"]["place"] == place), None)
    if not stored or len(stored) != len(rules):
        raise LowRankError(
            "The state of the script's own optimizer loads only into the same optimizer, on nodes with as many ranks "
            f"as before ({saved[0][1]['local']['place'][1]}). Use those, or load the weights only."
        )
    return [rule.read(stored[str(index)]["values"][:]) for index, rule in enumerate(rules)]


def _shared_fields(engine: LocalEngine, shard: Shard) -> dict[str, Tensor]:
    return {SHARED: engine.shared.weights[shard], OUTER_MOMENTUM: engine.shared.momenta[shard]}


def _plan_facts(engine: LocalEngine) -> list[Any]:
    """What decides the windows. A run may be resumed with others."""
    plan = engine.plan
    return [len(plan.parts), plan.bits, plan.fixed_bytes, list(engine.settings.dense)]


def _flight_name(step: int, bits: int) -> str:
    return f"the sync after step {step} at {bits} bits"


def _parts(pieces: Sequence[Piece], name: str, field: str) -> list[dict[str, Any]]:
    return [piece["tensors"][name][field] for piece in pieces if field in piece["tensors"].get(name, ())]
