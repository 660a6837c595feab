"""A batch of parameters of one size and dtype that stay dense (norms, biases, thin matrices): plain AdamW or Muon."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.comm.collectives import all_gather, reduce_scatter, size
from lowrank_core.layout.gradients import Gradients
from lowrank_core.layout.shard import Shard
from lowrank_core.method import muon
from lowrank_core.method.adam import EXP_AVG, EXP_AVG_SQ, adam_direction

from .master import MasterWeights
from .node_state import NodeState
from .rule import Hyperparameters, decay
from .workspace import Workspace


class DenseBatch(ABC):
    """Each rank of a node sends, and keeps the moments of, its even share of every parameter."""

    fields: ClassVar[tuple[str, ...]]

    def __init__(self, shards: Sequence[Shard], gradients: Gradients, workspace: Workspace) -> None:
        self.shards, self._gradients, self._workspace = shards, gradients, workspace
        self.state = NodeState(len(shards), dict.fromkeys(self.fields, (shards[0].info.numel,)), workspace)
        self.states = [self.state]

    def start(self, factor: float) -> Tensor:
        """(count, width): this rank's even share of the node's gradients, times `factor`. Collective in the node."""
        count, width = self.state.padded[self.fields[0]].shape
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
        directions, step_size = self._directions(gradients, step, group)
        mine = torch.cat([shard.weight_span.of(direction) for shard, direction in zip(self.shards, directions)])
        with masters.changing_all(self.shards) as master:
            master.mul_(decay(group)).sub_(mine, alpha=step_size)

    @abstractmethod
    def _directions(self, gradients: Tensor, step: int, group: Hyperparameters) -> tuple[Tensor, float]:
        """Whole and flat, with the size of the step along them."""

    def _whole(self, shares: Tensor) -> Tensor:
        return all_gather(shares, self._workspace.node).transpose(0, 1).flatten(1)


class DenseAdam(DenseBatch):
    fields = (EXP_AVG, EXP_AVG_SQ)

    def _directions(self, gradients: Tensor, step: int, group: Hyperparameters) -> tuple[Tensor, float]:
        exp_avg, exp_avg_sq = self.state.padded.values()
        shares = adam_direction(gradients, exp_avg, exp_avg_sq, step, group["betas"], group["eps"], nesterov=False)
        return self._whole(shares), float(group["lr"])


class DenseMuon(DenseBatch):
    """For matrices of one shape. Every rank orthogonalises them all."""

    fields = (muon.MOMENTUM,)

    def _directions(self, gradients: Tensor, step: int, group: Hyperparameters) -> tuple[Tensor, float]:
        info, buffer = self.shards[0].info, self.state.padded[muon.MOMENTUM]
        shares = muon.look_ahead(gradients, buffer, group["momentum"], group["nesterov"])
        matrices = self._whole(shares.contiguous())[:, : info.numel].reshape(-1, *info.muon_shape)
        return muon.orthogonalize(matrices, group).reshape(-1, info.numel), muon.step_size(info.muon_shape, group)
