"""A run's weights and state, put together from its ranks, and a twin in fp64 to compare them with."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import Group, world
from lowrank_core.comm.replicas import checksum
from lowrank_core.engine.engine import Engine
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.planning.selection import clean_name

from .launch import rank_device


def whole_weights(engine: Engine) -> dict[str, Tensor]:
    """Collective. The trained weights as this rank has them, or else as its node has."""
    weights, group = {}, engine.layout.topology.fast if engine.layout.replicated else world()
    for shard in engine.shards:
        whole = torch.zeros(shard.info.numel, dtype=torch.float64)
        shard.weight_span.of(whole).copy_(shard.weight())
        whole = summed(whole, group).view(shard.info.shape)
        is_unsharded = type(shard.param) is nn.Parameter and shard.param.shape == whole.shape and whole.ndim > 1
        weights[shard.name] = shard.param.detach().to("cpu", torch.float64, copy=True) if is_unsharded else whole
    return weights


def whole_field(engine: Engine, shard: Shard, field: str) -> Tensor:
    """Collective in the node. Return (slabs, ...): this node's field of a matrix under the eigen rule."""
    plan = engine.plan.matrices[shard.name]
    assert isinstance(plan, EigenPlan)
    whole = torch.zeros(plan.slabs, *plan.slab.shapes[field], dtype=torch.float64)
    if not whole.numel():
        return whole
    span, values = engine.fields()[shard][field]
    span.of(whole.view(-1)).copy_(values)
    return summed(whole, engine.layout.topology.fast)


def replicas_agree(engine: Engine) -> bool:
    """Collective. Whether every rank has the same bits as its counterparts on the other nodes."""
    sums = [int(checksum(tensor)) for tensor in engine.strategy.replicated_state()]
    everyones = gather_json([engine.layout.topology.local_rank, sums])
    return len({(local_rank, *theirs) for local_rank, theirs in everyones}) == engine.layout.topology.node_size


def summed(values: Tensor, group: Group) -> Tensor:
    if group is not None:
        values = values.to(rank_device())
        dist.all_reduce(values, group=group)
    return values.cpu()


class Twin(ABC):
    """A copy of a model, which a rule's reference trains beside an optimizer that has not stepped yet."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.model, self._engine = model.double(), optimizer.engine
        self._start, self._sides = copy.deepcopy(model.state_dict()), self._next_sides()

    @abstractmethod
    def follow_batch(self, tokens: Tensor) -> None:
        """Collective. Call it after each step, with the batch of all ranks. The model has to return its loss."""

    def distance(self, weights: dict[str, Tensor]) -> float:
        """The largest difference from the reference of any weight tensor, relative to how far that has moved."""
        expected = self.model.state_dict()
        errors = [
            (value - expected[name]).norm() / (expected[name] - self._start[name]).norm().clamp_min(1e-3)
            for name, value in zip(map(clean_name, weights), weights.values())
        ]
        return float(torch.stack(errors).max()) if errors else 0.0

    def _next_sides(self) -> dict[str, int | None]:
        sides = zip(self._engine.strategy.matrices, self._engine.strategy.schedule.sides(self._engine.stats.steps + 1))
        return {shard.name: side for matrices, side in sides for shard in matrices.shards}
