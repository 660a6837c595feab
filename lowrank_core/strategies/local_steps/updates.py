"""How a rule is applied to the node's mean gradient. The moments lie where the weights do."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lowrank_core.comm.collectives import size
from lowrank_core.comm.move import move
from lowrank_core.devices import multiplies_bf16
from lowrank_core.engine.parts import Parts
from lowrank_core.layout.shard import Shard
from lowrank_core.rules.lifted import matrices_a_round
from lowrank_core.rules.rule import Hyperparameters, decay
from lowrank_core.spans import Span


class NodeUpdate(ABC):
    """Its parameters have one rule and one role."""

    def __init__(self, shards: Sequence[Shard], parts: Parts) -> None:
        self.shards, self._parts, self._workspace, self._masters = shards, parts, parts.workspace, parts.masters
        self._rule = parts.rule_of(shards[0])
        by_moment = {name: self._zeros() for name in self._rule.moments}
        self.state = {shard: {name: by_moment[name][i] for name in by_moment} for i, shard in enumerate(shards)}

    @abstractmethod
    def commit(self, factor: float, group: Hyperparameters) -> None:
        """Take a step on the gradients times `factor`. Collective in the node."""

    def _zeros(self) -> Sequence[Tensor]:
        """Allocate one moment, for each parameter."""
        return [self._workspace.offload.zeros((s.weight_span.length,), self._workspace.dtype) for s in self.shards]

    def _gradients(self, shards: Sequence[Shard]) -> list[Tensor]:
        """Return the node's mean, on this rank's span of each weight. Collective in the node."""
        layout = self._parts.layout
        shares = [layout.gradients.share_or_zeros(shard, layout.device) for shard in shards]
        spans = [layout.node_spans[shard.name] for shard in shards]
        if all(each.gradient == each.weight for each in spans):
            return shares
        alike = [share.to(layout.dtype) for share in shares]
        return move(alike, [each.gradient for each in spans], [each.weight for each in spans], layout.topology.fast)

    def _direction(self, shard: Shard, span: Span, gradient: Tensor, factor: float, group: Hyperparameters) -> Tensor:
        """`span` is counted from the start of this rank's part."""
        scaled = span.of(gradient).to(self._workspace.dtype) * factor
        with ExitStack() as stack:
            on_device = self._workspace.offload.on_device
            moments = [stack.enter_context(on_device(span.of(each))) for each in self.state[shard].values()]
            direction = self._rule.direction(scaled, moments, self._parts.counts.of([shard]), group)
            return direction.clone() if any(direction is moment for moment in moments) else direction


class JoinedUpdate(NodeUpdate):
    """For small parameters of one dtype, which are worked on end to end."""

    def __init__(self, shards: Sequence[Shard], parts: Parts) -> None:
        self._lengths = [shard.weight_span.length for shard in shards]
        self._joined: list[Tensor] = []
        super().__init__(shards, parts)

    def commit(self, factor: float, group: Hyperparameters) -> None:
        gradient = torch.cat(self._gradients(self.shards)).to(self._workspace.dtype).mul_(factor)
        step = self._parts.counts.of(self.shards, self._lengths)
        direction = self._rule.direction(gradient, self._joined, step, group)
        with self._masters.changing_all(self.shards) as master:
            master.mul_(decay(group)).sub_(direction, alpha=self._rule.step_size(self.shards[0].info.muon_shape, group))

    def _zeros(self) -> Sequence[Tensor]:
        self._joined.append(self._workspace.zeros(sum(self._lengths)))
        return self._joined[-1].split(self._lengths)


class BlockUpdate(NodeUpdate):
    """For large parameters, which are worked on a block at a time."""

    def commit(self, factor: float, group: Hyperparameters) -> None:
        for shard in self.shards:
            (gradient,), step_size = self._gradients([shard]), self._rule.step_size(shard.info.muon_shape, group)
            for block in shard.weight_span.blocks(self._workspace.tactics.block_elements):
                direction = self._direction(shard, block.within(shard.weight_span), gradient, factor, group)
                with self._masters.changing(shard, block) as master:
                    master.mul_(decay(group)).sub_(direction, alpha=step_size)


class MatrixUpdate(NodeUpdate):
    """For a few matrices of one shape. Each goes whole to one rank of the node, to be transformed."""

    def commit(self, factor: float, group: Hyperparameters) -> None:
        info, node = self.shards[0].info, self._workspace.node
        dtype = self._transform_dtype()
        own_spans = [
            self._direction(shard, Span(0, len(gradient)), gradient, factor, group).to(dtype)
            for shard, gradient in zip(self.shards, self._gradients(self.shards))
        ]
        held, ranks = [self._parts.layout.node_spans[shard.name].weight for shard in self.shards], range(size(node))
        owned = [[Span(0, info.numel * (index % len(ranks) == rank)) for rank in ranks] for index in range(len(held))]
        wholes = move(own_spans, held, owned, node)
        matrices = self._rule.transform(torch.cat(wholes).view(-1, *info.muon_shape), group)
        directions = matrices.reshape(-1).split([len(whole) for whole in wholes])
        for shard, direction in zip(self.shards, move(directions, owned, held, node)):
            with self._masters.changing(shard, shard.weight_span) as master:
                master.mul_(decay(group)).sub_(direction, alpha=self._rule.step_size(info.muon_shape, group))

    def _transform_dtype(self) -> torch.dtype:
        """Return bf16 where that is faster, as in torch's Muon. No other node has to get the same bits."""
        workspace = self._workspace
        may_round = workspace.rounds and workspace.dtype == torch.float32
        return torch.bfloat16 if may_round and multiplies_bf16(workspace.device) else workspace.dtype


def node_updates(parts: Parts) -> list[NodeUpdate]:
    """Return the updates of all parameters that no optimizer of the script's steps."""
    alike: dict[tuple[type[NodeUpdate], Hashable], list[Shard]] = {}
    for shard in parts.shards:
        role, rule = parts.roles[shard.name], parts.plan.rules[shard.name]
        if role.optimizer is not None:
            continue
        kind: type[NodeUpdate] = BlockUpdate if parts.plan.is_large(shard.info) else JoinedUpdate
        kind = MatrixUpdate if parts.rule_of(shard).needs_matrices else kind
        shape = None if rule == "adam" else shard.info.shape
        alike.setdefault((kind, (role, rule, shape, shard.weight().dtype)), []).append(shard)
    updates, workspace = [], parts.workspace
    for (kind, _), shards in alike.items():
        count = len(shards)
        if kind is MatrixUpdate:
            count = matrices_a_round(shards[0].info.numel, size(workspace.node), workspace.tactics.block_elements)
        updates += [kind(shards[first : first + count], parts) for first in range(0, len(shards), count)]
    return updates
