"""A batch of matrices of one shape, taken through a step by its compressor and its rule."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from lowrank_core.engine.blocks import Block, Blocks, stack_rows
from lowrank_core.engine.node_state import NodeState
from lowrank_core.engine.parts import Parts
from lowrank_core.layout.shard import Shard
from lowrank_core.method.norm_sketch import CountSketch, folds_of
from lowrank_core.planning.budget import MatrixPlan, PublishedPlan
from lowrank_core.rules.cores import CoreUpdate
from lowrank_core.rules.lifted import LiftedUpdate
from lowrank_core.rules.rule import Hyperparameters

from .alternating import AlternatingRefresh
from .compressor import Arrival, BasisSearch, Compressor, Task
from .published import PublishedRefresh

COMPRESSORS: dict[type[MatrixPlan], type[Compressor]] = {
    MatrixPlan: AlternatingRefresh,
    PublishedPlan: PublishedRefresh,
}


class MatrixBatch:
    def __init__(self, shards: Sequence[Shard], parts: Parts, turn: int) -> None:
        """Collective in the node. `turn` differs between batches, to spread their owners."""
        layout, workspace, plan = parts.layout, parts.workspace, parts.plan.matrices[shards[0].name]
        self.shards, self.plan = shards, plan
        self._gradients, self._workspace = layout.gradients, workspace
        spans = [layout.node_spans[shard.name] for shard in shards]
        cut = partial(
            Blocks, me=layout.topology.local_rank, columns=plan.columns, most_elements=workspace.tactics.block_elements
        )
        self._gradient_blocks = cut([each.gradient for each in spans])

        kind, names = COMPRESSORS[type(plan)], [shard.name for shard in shards]
        update: type[CoreUpdate] = parts.rule_of(shards[0]).in_cores or LiftedUpdate
        self.state = NodeState(len(shards), update.shapes(plan) | kind.shapes(plan), workspace, turn)
        self.compressor = kind(names, plan, parts.settings, self.state, self._gradient_blocks, workspace)
        self._update = update(shards, self.state, cut([each.weight for each in spans]), parts)
        self.states = [self.state, *self._update.own_states]

    @property
    def folds(self) -> int:
        """Return how much of the norm's sketch it takes."""
        return len(self.shards) * folds_of(self.plan.numel)

    def search(self, task: Task) -> BasisSearch | None:
        return self.compressor.search(self._gradient_rows, task)

    def start(self, task: Task, norm: CountSketch, first_fold: int) -> Tensor:
        """Return the node's cores or sketches, on their owners, and add to `norm`. Collective in the node."""
        return self.compressor.start(partial(self._measured_rows, norm, first_fold), task)

    def add_to_norm(self, norm: CountSketch, first_fold: int) -> None:
        for _ in self._measured_rows(norm, first_fold):
            pass

    def commit(self, task: Task, arrival: Arrival, group: Hyperparameters) -> None:
        """Write the residual, refresh, and change the weights. Collective in the node."""
        update, owned = self._update, self.state.collect()
        cores = self.compressor.commit(self._gradient_rows, task, arrival, owned, update.momentum(owned, group))
        update.apply(owned, cores, group)
        changed = (*update.shapes(self.plan), *self.compressor.changed_fields(task))
        self.state.keep({name: owned[name] for name in changed})

    def _measured_rows(
        self, norm: CountSketch, first_fold: int, scale: Tensor | None = None
    ) -> Iterator[tuple[Block, Tensor]]:
        folds_each = self.folds // len(self.shards)
        for block, stack in self._gradient_rows(scale):
            norm.add(stack.flatten(1), block.elements.start, first_fold + block.members.start * folds_each, folds_each)
            yield block, stack

    def _gradient_rows(self, scale: Tensor | None = None) -> Iterator[tuple[Block, Tensor]]:
        shares = [self._gradients.share(shard.name) for shard in self.shards]
        for block in self._gradient_blocks:
            its_scale = None if scale is None else self._gradient_blocks.rows_of(block, scale)
            yield block, stack_rows(block, shares, self._workspace, its_scale)
