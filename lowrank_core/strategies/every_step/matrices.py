"""A batch of matrices that is sent as cores and sketches, and taken through a step by its compressor and its rule."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from lowrank_core.engine.node_state import NodeState
from lowrank_core.engine.parts import Parts
from lowrank_core.engine.strategy import Fields
from lowrank_core.layout.shard import Shard
from lowrank_core.links.message import Message
from lowrank_core.log import phase
from lowrank_core.method.norm_sketch import CountSketch
from lowrank_core.method.projection import RESIDUAL
from lowrank_core.planning.matrix_plans import MatrixPlan, PublishedPlan
from lowrank_core.rules.cores import CoreUpdate
from lowrank_core.rules.lifted import LiftedUpdate
from lowrank_core.rules.rule import Hyperparameters

from .alternating import AlternatingRefresh
from .batch import CompressedBatch
from .compressor import Arrival, BasisSearch, Compressor, Task
from .published import PublishedRefresh

COMPRESSORS: dict[type[MatrixPlan], type[Compressor]] = {
    MatrixPlan: AlternatingRefresh,
    PublishedPlan: PublishedRefresh,
}


class MatrixBatch(CompressedBatch):
    def __init__(self, shards: Sequence[Shard], parts: Parts, turn: int) -> None:
        """Collective in the node. `turn` differs between batches, to spread their owners."""
        super().__init__(shards, parts)
        plan, workspace = self.plan, parts.workspace
        kind, names = COMPRESSORS[type(plan)], [shard.name for shard in shards]
        self.schedule, self.searches_bases = kind.schedule, kind.searches_bases
        update: type[CoreUpdate] = parts.rule_of(shards[0]).in_cores or LiftedUpdate
        self.state = NodeState(len(shards), update.shapes(plan) | kind.shapes(plan), workspace, turn)
        self.compressor = kind(names, plan, parts.settings, self.state, self._gradient_blocks, workspace)
        self._update = update(shards, self.state, self._blocks([each.weight for each in self._spans]), parts)
        self._turn = turn

    @property
    def states(self) -> list[NodeState]:
        return [self.state, *self._update.own_states]

    def adopt_plan(self) -> None:
        """The residual, and a rule's dense moments, do not depend on the rank."""
        old_rank = self.plan.rank
        super().adopt_plan()
        if (plan := self.plan).rank != old_rank:
            owned, shapes = self.state.collect(), self._update.shapes(plan) | self.compressor.shapes(plan)
            self.state = NodeState(len(self.shards), shapes, self._workspace, self._turn)
            self.state.keep(owned | self.compressor.resized(owned, plan.rank) | self._update.resized(owned, plan.rank))
        self.compressor.adopt(plan, self.state)
        self._update.adopt(plan)

    def search(self, task: Task) -> BasisSearch | None:
        return self.compressor.search(self._gradient_rows, task)

    def send(self, task: Task, message: Message, norm: CountSketch, first_fold: int) -> Counter[str]:
        with phase("project"):
            values = self.compressor.start(partial(self._measured_rows, norm, first_fold), task)
        with phase("encode"):
            message.put(self, values, self.plan.bits)
        if task.side is None:
            return Counter(cores=self.plan.core_bytes * len(self.shards))
        return Counter(refresh=self.plan.sketch_bytes[task.side] * len(self.shards))

    def commit(self, task: Task, message: Message, factor: float, group: Hyperparameters) -> None:
        arrival, update, owned = Arrival(*message.read(self), factor), self._update, self.state.collect()
        cores = self.compressor.commit(self._gradient_rows, task, arrival, owned, update.momentum(owned, group))
        update.apply(owned, cores, group)
        changed = (*update.shapes(self.plan), *self.compressor.changed_fields(task))
        self.state.keep({name: owned[name] for name in changed})

    def fields(self) -> list[Fields]:
        fields = [
            {name: share for state in self.states for name, share in state.shares(index).items()}
            for index in range(len(self.shards))
        ]
        residual = self.compressor.residual
        for its_fields, shard, share in zip(fields, self.shards, residual.shares() if residual else ()):
            its_fields[RESIDUAL] = shard.gradient_span, share
        return fields

    def replicated_state(self) -> list[Tensor]:
        return [state.held for state in self.states]
