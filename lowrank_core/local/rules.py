"""A node's own optimizer: plain AdamW or Muon on the node's mean gradient. State lies where the weights do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lowrank_core.comm.collectives import size
from lowrank_core.comm.move import move
from lowrank_core.engine.master import MasterWeights
from lowrank_core.engine.rule import Hyperparameters, decay
from lowrank_core.engine.workspace import Workspace
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method import muon
from lowrank_core.method.adam import EXP_AVG, EXP_AVG_SQ, adam_direction
from lowrank_core.method.outliers import LARGEST_NORM, LARGEST_SINGULAR_VALUE, longest_adam_step
from lowrank_core.spans import Span

from .limits import StepBound


def node_gradients(shards: Sequence[Shard], layout: Layout) -> list[Tensor]:
    """The node's mean, on this rank's span of each weight. Collective in the node."""
    shares = []
    for shard in shards:
        share = layout.gradients.share(shard.name)
        if share is None:
            share = torch.zeros(shard.gradient_span.length, dtype=layout.dtype, device=layout.device)
        shares.append(share.to(layout.device))
    spans = [layout.node_spans[shard.name] for shard in shards]
    if all(each.gradient == each.weight for each in spans):
        return shares
    alike = [share.to(layout.dtype) for share in shares]
    return move(alike, [each.gradient for each in spans], [each.weight for each in spans], layout.topology.fast)


class NodeRule(ABC):
    """For parameters with one role."""

    def __init__(self, shards: Sequence[Shard], layout: Layout, workspace: Workspace, masters: MasterWeights) -> None:
        self.shards, self._layout, self._workspace, self._masters = shards, layout, workspace, masters
        self.state: dict[Shard, dict[str, Tensor]] = {shard: {} for shard in shards}
        self._allocate()

    @abstractmethod
    def commit(self, factor: float, step: int, group: Hyperparameters) -> None:
        """Take a step on the gradients times `factor`. Collective in the node."""

    @abstractmethod
    def step_bound(self, group: Hyperparameters) -> StepBound:
        """Return the most that `commit` can change each of the parameters."""

    @abstractmethod
    def _allocate(self) -> None: ...

    def _large_zeros(self, shard: Shard) -> Tensor:
        return self._workspace.offload.zeros((shard.weight_span.length,), self._workspace.dtype)

    def _scaled(self, gradient: Tensor, factor: float) -> Tensor:
        return gradient.to(self._workspace.dtype) * factor


def _adam(gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: int, group: Hyperparameters) -> Tensor:
    return adam_direction(gradient, exp_avg, exp_avg_sq, step, group["betas"], group["eps"], nesterov=False)


class NodeAdam(NodeRule):
    def step_bound(self, group: Hyperparameters) -> StepBound:
        length = float(group["lr"]) * min(longest_adam_step(group["betas"]), LARGEST_NORM)
        return StepBound(length, math.inf, 1 - decay(group))


class SmallAdam(NodeAdam):
    """Small parameters of one dtype, end to end."""

    def _allocate(self) -> None:
        lengths = [shard.weight_span.length for shard in self.shards]
        self._moments = {field: self._workspace.zeros(sum(lengths)) for field in (EXP_AVG, EXP_AVG_SQ)}
        for field, moment in self._moments.items():
            for shard, part in zip(self.shards, moment.split(lengths)):
                self.state[shard][field] = part

    def commit(self, factor: float, step: int, group: Hyperparameters) -> None:
        gradient = self._scaled(torch.cat(node_gradients(self.shards, self._layout)), factor)
        direction = _adam(gradient, self._moments[EXP_AVG], self._moments[EXP_AVG_SQ], step, group)
        with self._masters.changing_all(self.shards) as master:
            master.mul_(decay(group)).sub_(direction, alpha=float(group["lr"]))


class LargeAdam(NodeAdam):
    """A block at a time."""

    def _allocate(self) -> None:
        for shard, state in self.state.items():
            state.update({field: self._large_zeros(shard) for field in (EXP_AVG, EXP_AVG_SQ)})

    def commit(self, factor: float, step: int, group: Hyperparameters) -> None:
        on_device = self._workspace.offload.on_device
        for shard, state in self.state.items():
            (gradient,) = node_gradients([shard], self._layout)
            for block in shard.weight_span.blocks(self._workspace.tactics.block_elements):
                local = block.within(shard.weight_span)
                with on_device(local.of(state[EXP_AVG])) as first, on_device(local.of(state[EXP_AVG_SQ])) as second:
                    direction = _adam(self._scaled(local.of(gradient), factor), first, second, step, group)
                with self._masters.changing(shard, block) as master:
                    master.mul_(decay(group)).sub_(direction, alpha=float(group["lr"]))


class NodeMuon(NodeRule):
    """A few matrices of one shape. Each goes whole to one rank of the node, to be orthogonalised."""

    def _allocate(self) -> None:
        for shard, state in self.state.items():
            state[muon.MOMENTUM] = self._large_zeros(shard)

    def commit(self, factor: float, step: int, group: Hyperparameters) -> None:
        info, node = self.shards[0].info, self._workspace.node
        gradients = node_gradients(self.shards, self._layout)
        ahead = [self._look_ahead(shard, self._scaled(g, factor), group) for shard, g in zip(self.shards, gradients)]
        held = [self._layout.node_spans[shard.name].weight for shard in self.shards]
        ranks = range(size(node))
        owned = [
            [Span(0, info.numel if index % len(ranks) == rank else 0) for rank in ranks] for index in range(len(held))
        ]
        wholes = move(ahead, held, owned, node)
        matrices = torch.cat(wholes).view(-1, *info.muon_shape)
        directions = muon.orthogonalize(matrices, group).reshape(-1).split([len(whole) for whole in wholes])
        for shard, direction in zip(self.shards, move(directions, owned, held, node)):
            with self._masters.changing(shard, shard.weight_span) as master:
                master.mul_(decay(group)).sub_(direction, alpha=muon.step_size(info.muon_shape, group))

    def step_bound(self, group: Hyperparameters) -> StepBound:
        shape = self.shards[0].info.muon_shape
        return StepBound(LARGEST_SINGULAR_VALUE * muon.step_size(shape, group), min(shape), 1 - decay(group))

    def _look_ahead(self, shard: Shard, gradient: Tensor, group: Hyperparameters) -> Tensor:
        dtype = torch.bfloat16 if self._workspace.tensor_cores else self._workspace.dtype
        with self._workspace.offload.on_device(self.state[shard][muon.MOMENTUM]) as buffer:
            return muon.look_ahead(gradient, buffer, group["momentum"], group["nesterov"]).to(dtype, copy=True)
