"""What one engine passes to the next, when the parameters to train have changed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from lowrank_core.layout.shard import Shard
from lowrank_core.planning.schedule import Clock
from lowrank_core.planning.selection import Parameter
from lowrank_core.spans import Span

from .engine import Engine

RESIDUAL, REMAINDER = "residual", "remainder"
Fields = dict[str, tuple[Span, Tensor]]


@dataclass(frozen=True)
class Kept:
    """All that this rank keeps for one parameter."""

    info: Parameter
    rank: int
    """0 for a dense one."""
    steps: int
    """That it has been trained for."""
    clock: Clock | None
    tensors: dict[str, Tensor]

    def on_host(self) -> "Kept":
        return replace(self, tensors={field: tensor.to("cpu", copy=True) for field, tensor in self.tensors.items()})


def fields_of(engine: Engine) -> dict[Shard, Fields]:
    """Writable views of this rank's part of each parameter's state."""
    fields: dict[Shard, Fields] = {shard: {} for shard in engine.shards}
    for shard, state in engine.node_state().items():
        fields[shard] = {name: (shard.weight_span, values) for name, values in state.items()}
    for batch in engine.parts.batches:
        for index, shard in enumerate(batch.shards):
            fields[shard] = {name: share for state in batch.states for name, share in state.shares(index).items()}
    for shard, residual in engine.residuals().items():
        fields[shard][RESIDUAL] = shard.gradient_span, residual
    for shard, remainder in engine.masters.remainders.items():
        fields[shard][REMAINDER] = shard.weight_span, remainder
    return fields


def kept_by(engine: Engine) -> dict[Tensor, Kept]:
    """By the parameters themselves, because a change to the model may rename them."""
    clocks = {shard: clock for batch, clock in zip(engine.matrices, engine.schedule.clocks) for shard in batch.shards}
    ranks, kept = engine.plan.ranks, {}
    for shard, fields in fields_of(engine).items():
        steps = engine.stats.steps - engine.roles[shard.name].missed
        tensors = {field: values for field, (_, values) in fields.items()}
        kept[shard.param] = Kept(shard.info, ranks.get(shard.name, 0), steps, clocks.get(shard), tensors)
    return kept


def inherit_state(engine: Engine, kept: Mapping[Tensor, Kept]) -> None:
    for shard, fields in fields_of(engine).items():
        tensors = kept[shard.param].tensors if shard.param in kept else {}
        for field in fields.keys() & tensors.keys():
            fields[field][1].copy_(tensors[field])
    by_batch = [[kept[shard.param] for shard in batch.shards if shard.param in kept] for batch in engine.matrices]
    engine.schedule.resume([[each.clock for each in batch if each.clock] for batch in by_batch])


def inherit_gradients(engine: Engine, old: Engine) -> None:
    """Once `old` has prepared its step, they are all reduced inside the node."""
    before = {shard.param: shard for shard in old.shards}
    for shard in engine.shards:
        was = before.get(shard.param)
        if was is None or was.info.shape != shard.info.shape:
            continue
        if (share := old.layout.gradients.share(was.name)) is not None:
            engine.layout.gradients.carry(shard.name, share)
        if was.name in old.arrivals:
            engine.arrivals[shard.name] = old.arrivals[was.name]
