"""What one engine passes to the next, when the parameters to train have changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.move import move
from lowrank_core.layout.shard import Key, Shard
from lowrank_core.layout.taken import TakenGradients
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.planning.schedule import Clock
from lowrank_core.planning.selection import Parameter
from lowrank_core.spans import Span

from .engine import Engine
from .strategy import Fields


@dataclass(frozen=True)
class Kept:
    """All that this rank keeps for one parameter."""

    info: Parameter
    rank: int
    """It is 0 for a dense parameter."""
    steps: int
    """The steps of the run in which the parameter was trainable."""
    updates: int
    """Those of them in which it had a gradient."""
    clock: Clock | None
    fields: Fields
    is_with_owners: bool
    """Whether its fields lie with the owners of its slabs. Other ranks own those once the parameters change."""
    lengths: dict[str, int] = field(default_factory=dict)
    """For a frozen parameter, the length of each field on the whole node."""
    whole: dict[str, Tensor] = field(default_factory=dict)
    """For a frozen parameter, what the node's first rank had in its mirror."""


def kept_by(engine: Engine) -> dict[Key, Kept]:
    clocks, ranks, kept = engine.strategy.clocks(), engine.plan.ranks, {}
    for shard, fields in engine.fields().items():
        steps, updates = engine.stats.steps - engine.roles[shard.name].missed, int(engine.parts.counts.views[shard])
        rank, clock = ranks.get(shard.name, 0), clocks.get(shard.name)
        kept[shard.key] = Kept(shard.info, rank, steps, updates, clock, fields, _is_with_owners(engine, shard))
    return kept


def set_aside(engine: Engine, frozen: Mapping[Key, Kept]) -> dict[Key, Kept]:
    """Return copies in host memory of what `engine` kept for parameters that are now frozen. Collective in the node."""
    if not frozen:
        return {}
    ends = [{name: span.stop for name, (span, _) in kept.fields.items()} for kept in frozen.values()]
    wholes, copies = engine.mirror.whole_fields() if engine.mirror else {}, {}
    for (key, kept), *by_rank in zip(frozen.items(), *gather_json_in(engine.layout.topology.neighbours, ends)):
        fields = {name: (span, values.to("cpu", copy=True)) for name, (span, values) in kept.fields.items()}
        lengths = {name: max(its_ends[name] for its_ends in by_rank) for name in fields}
        whole = {name: values for (shard, name), values in wholes.items() if shard.param is key.param}
        copies[key] = replace(kept, fields=fields, lengths=lengths, whole=whole)
    return copies


def inherit_state(engine: Engine, kept: Mapping[Key, Kept]) -> None:
    """Collective in the node."""
    clocks: dict[str, Clock] = {}
    for shard, fields in engine.fields().items():
        old = kept.get(shard.key)
        if _is_with_owners(engine, shard):
            old = _at_new_owners(engine, old, fields)
        elif old is not None and old.is_with_owners:
            old = None  # Its group has another rule now.
        if old is None:
            continue
        for name in fields.keys() & old.fields.keys():
            fields[name][1].copy_(old.fields[name][1])
        engine.parts.counts.views[shard].fill_(old.updates)
        clocks |= {shard.name: old.clock} if old.clock else {}
    engine.strategy.resume_clocks(clocks)
    engine.state_changed()


def _is_with_owners(engine: Engine, shard: Shard) -> bool:
    return isinstance(engine.plan.matrices.get(shard.name), EigenPlan)


def _at_new_owners(engine: Engine, old: Kept | None, fields: Fields) -> Kept | None:
    """Return `old` with the spans of `fields`, or None if any rank has nothing to go on. Collective in the node."""
    topology, spans = engine.layout.topology, None
    if old is not None and old.is_with_owners and old.fields.keys() >= fields.keys():
        spans = {name: [old.fields[name][0], span] for name, (span, _) in fields.items()}
    by_rank = gather_json_in(topology.neighbours, spans)
    if old is None or None in by_rank:
        return None
    moved: Fields = {}
    for name, (span, new) in fields.items():
        held, wanted = ([Span(*each[name][which]) for each in by_rank] for which in (0, 1))
        values = old.fields[name][1].to(engine.layout.device, new.dtype)
        moved[name] = span, move([values], [held], [wanted], topology.fast)[0]
    return replace(old, fields=moved)


def inherit_gradients(engine: Engine, old: Engine) -> None:
    """`old` has prepared its step, so its gradients are reduced inside the node. Those in `.grad` stay there."""
    gradients, before = engine.layout.gradients, {shard.key: shard for shard in old.shards}
    if old.pending is not None:
        engine.pending_step().follow(old.pending)
    if not isinstance(gradients, TakenGradients):
        return
    for shard in engine.shards:
        was = before.get(shard.key)
        share = old.layout.gradients.share(was.name) if was and was.info.shape == shard.info.shape else None
        if share is not None:
            gradients.replace(shard.name, share)
