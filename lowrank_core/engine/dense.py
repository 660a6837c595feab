"""A batch of parameters of one size and dtype that stay dense (norms, biases, thin matrices): plain AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.comm.collectives import all_gather, reduce_scatter, size
from lowrank_core.layout.gradients import Gradients
from lowrank_core.layout.shard import Shard
from lowrank_core.method.rules import EXP_AVG, EXP_AVG_SQ, Hyperparameters, adam_direction

from .master import MasterWeights
from .node_state import NodeState
from .workspace import Workspace


class DenseBatch:
    """Each rank of a node sends, and runs Adam on, its even share of every parameter."""

    def __init__(self, shards: Sequence[Shard], gradients: Gradients, workspace: Workspace) -> None:
        self.shards, self._gradients, self._workspace = shards, gradients, workspace
        self.state = NodeState(len(shards), dict.fromkeys((EXP_AVG, EXP_AVG_SQ), (shards[0].info.numel,)), workspace)

    def start(self, factor: float) -> Tensor:
        """(count, width): this rank's even share of the node's gradients, times `factor`. Collective in the node."""
        count, width = self.state.padded[EXP_AVG].shape
        whole = self._workspace.zeros(count, size(self._workspace.node), width)
        places, shares = [], []
        for shard, row in zip(self.shards, whole.flatten(1)):
            if (share := self._gradients.share(shard.name)) is not None:
                places.append(shard.gradient_span.of(row))
                shares.append(share)
        copy_each(places, shares)
        return reduce_scatter(whole.transpose(0, 1), self._workspace.node).mul_(factor)

    def commit(self, gradients: Tensor, step: int, group: Hyperparameters, masters: MasterWeights) -> None:
        """`gradients` are the mean of `start` over the nodes. Collective in the node."""
        moments, lr = (self.state.padded[EXP_AVG], self.state.padded[EXP_AVG_SQ]), float(group["lr"])
        shares = adam_direction(gradients, *moments, step, group["betas"], group["eps"], nesterov=False)
        directions = all_gather(shares, self._workspace.node).transpose(0, 1).flatten(1)
        mine = torch.cat([shard.weight_span.of(direction) for shard, direction in zip(self.shards, directions)])
        with masters.changing_all(self.shards) as master:
            master.mul_(1 - lr * group["weight_decay"]).sub_(mine, alpha=lr)
