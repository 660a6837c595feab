"""The state that an optimizer keeps outside its engine: of frozen parameters, and of those that are a rank's own."""

from collections.abc import Sequence

import torch

from lowrank_core.binding import Binding
from lowrank_core.comm.collectives import world_rank
from lowrank_core.engine.engine import REMAINDER
from lowrank_core.engine.handover import Kept
from lowrank_core.engine.strategy import is_unsent
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method.projection import RESIDUAL
from lowrank_core.spans import Span

from .facts import Facts, read_clock, stored_clock
from .parts import Piece, Tensors, assemble, covers, part, parts_in

WEIGHT = "weight"


def save_other_state(binding: Binding) -> tuple[Facts, Tensors]:
    """Return the facts of the frozen parameters, and the tensors of both kinds."""
    frozen, tensors = {}, Tensors()
    for shard in binding.engine.layout.shards:
        if (kept := binding.frozen.get(shard.key)) is not None:
            counts = {"rank": kept.rank, "steps": kept.steps, "updates": kept.updates, "lengths": kept.lengths}
            frozen[shard.name] = counts | {"clock": kept.clock and stored_clock(kept.clock)}
            frozen[shard.name]["is_with_owners"] = kept.is_with_owners
            tensors[shard.name] = {field: part(*share) for field, share in kept.fields.items()}
            tensors[shard.name] |= {field: part(Span(0, 0), values) for field, values in kept.whole.items()}
    for param, name in binding.own.names.items():
        fields = {WEIGHT: param.detach(), **binding.own.state_of(param)}
        tensors[name] = {field: part(Span(0, 0), values.reshape(-1)) for field, values in fields.items()}
    return frozen, tensors


def load_other_state(binding: Binding, pieces: Sequence[Piece], facts: Sequence[Facts]) -> None:
    """Whatever this rank cannot find begins anew, as the state of a parameter that is added does."""
    layout, binding.frozen = binding.engine.layout, {}
    nodes = [fact["node"] for fact in facts]
    node = layout.topology.node if layout.topology.node in nodes else nodes[0]
    of_node = [piece for piece, its_node in zip(pieces, nodes) if its_node == node]
    for shard in layout.shards:
        if (saved := facts[0]["frozen"].get(shard.name)) and (kept := _kept(shard, saved, of_node, facts[0], layout)):
            binding.frozen[shard.key] = kept
    own: Tensors = next((piece["tensors"] for piece, fact in zip(pieces, facts) if fact["rank"] == world_rank()), {})
    for param, name in binding.own.names.items():
        for field, values in {WEIGHT: param.detach(), **binding.own.state_of(param)}.items():
            if field in own.get(name, ()):
                values.copy_(own[name][field]["values"][:].view(values.shape))


def _kept(shard: Shard, saved: Facts, pieces: Sequence[Piece], facts: Facts, layout: Layout) -> Kept | None:
    fields, is_with_owners = {}, saved["is_with_owners"]
    for field in pieces[0]["tensors"][shard.name]:
        parts = parts_in(pieces, shard.name, field)
        span = layout.topology.share(saved["lengths"][field])
        if is_with_owners and field != REMAINDER:
            if len(pieces) == 1:  # The node's other ranks have the other pieces, or else the same.
                span = Span(parts[0]["start"], parts[0]["start"] + len(parts[0]["values"]))
        elif field in (RESIDUAL, REMAINDER) or "local" in facts:
            span = shard.gradient_span if field == RESIDUAL else shard.weight_span
        fields[field] = span, assemble(parts, span, torch.empty(0, dtype=layout.dtype, device="cpu"))
        if not is_unsent(field) and field != REMAINDER and not covers(parts, span):
            return None
    clock = saved["clock"] and read_clock(saved["clock"])
    return Kept(
        shard.info, saved["rank"], saved["steps"], saved["updates"], clock, fields, is_with_owners, saved["lengths"]
    )
