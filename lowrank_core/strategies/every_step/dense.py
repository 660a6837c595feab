"""A batch of parameters of one size and dtype that are sent whole: norms, biases and thin matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.comm.collectives import all_gather, reduce_scatter, size
from lowrank_core.engine.node_state import NodeState
from lowrank_core.engine.parts import Parts
from lowrank_core.engine.strategy import Fields
from lowrank_core.layout.shard import Shard
from lowrank_core.rules.rule import Hyperparameters, decay
from lowrank_core.spans import ceil_div


class DenseBatch:
    """Each rank of a node sends, and keeps the moments of, its even share of every parameter."""

    def __init__(self, shards: Sequence[Shard], parts: Parts) -> None:
        self.shards, self._parts, self._node = shards, parts, parts.workspace.node
        self._rule, self._info = parts.rule_of(shards[0]), shards[0].info
        self.state = NodeState(len(shards), dict.fromkeys(self._rule.moments, (self._info.numel,)), parts.workspace)
        self.share_shape = len(shards), ceil_div(self._info.numel, size(self._node))

    def fields(self) -> list[Fields]:
        return [self.state.shares(index) for index in range(len(self.shards))]

    def replicated_state(self) -> list[Tensor]:
        return [self.state.held]

    def start(self, factor: float) -> Tensor:
        """Return this rank's even share of the node's gradients, times `factor`. Collective in the node."""
        count, width = self.share_shape
        whole = self._parts.workspace.zeros(count, size(self._node), width)
        places, shares = [], []
        for shard, row in zip(self.shards, whole.flatten(1)):
            if (share := self._parts.layout.gradients.share(shard.name)) is not None:
                places.append(shard.gradient_span.of(row))
                shares.append(share)
        copy_each(places, shares)
        return reduce_scatter(whole.transpose(0, 1), self._node).mul_(factor)

    def commit(self, gradients: Tensor, group: Hyperparameters) -> None:
        """`gradients` are the mean of `start` over the nodes. Collective in the node."""
        rule, info, step = self._rule, self._info, self._parts.counts.of(self.shards)
        shares = rule.direction(gradients, list(self.state.padded.values()), step, group)
        directions = all_gather(shares.contiguous(), self._node).transpose(0, 1).flatten(1)
        if rule.needs_matrices:  # They are small, so every rank transforms them all.
            matrices = directions[:, : info.numel].reshape(-1, *info.muon_shape)
            directions = rule.transform(matrices, group).reshape(-1, info.numel)
        mine = torch.cat([shard.weight_span.of(direction) for shard, direction in zip(self.shards, directions)])
        with self._parts.masters.changing_all(self.shards) as master:
            master.mul_(decay(group)).sub_(mine, alpha=rule.step_size(info.muon_shape, group))
