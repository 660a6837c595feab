"""A batch of matrices of one shape, taken through a step by its compressor and its rule."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method.norm_sketch import CountSketch, folds_of
from lowrank_core.planning.budget import MatrixPlan, PublishedPlan
from lowrank_core.settings import Settings

from .adam_rule import AdamRule
from .alternating import AlternatingRefresh
from .blocks import Block, Blocks, stack_rows
from .compressor import Arrival, Compressor, Survey, Task
from .master import MasterWeights
from .muon_rule import MuonRule
from .node_state import NodeState
from .published import PublishedRefresh
from .rule import Hyperparameters, Rule
from .workspace import Workspace

COMPRESSORS: dict[type[MatrixPlan], type[Compressor]] = {
    MatrixPlan: AlternatingRefresh,
    PublishedPlan: PublishedRefresh,
}


class MatrixBatch:
    def __init__(
        self,
        shards: Sequence[Shard],
        plan: MatrixPlan,
        settings: Settings,
        layout: Layout,
        workspace: Workspace,
        turn: int,
    ) -> None:
        """Collective in the node. `turn` differs between batches, to spread their owners."""
        self.shards, self.plan = shards, plan
        self._gradients, self._workspace = layout.gradients, workspace
        spans = [layout.node_spans[shard.name] for shard in shards]
        cut = partial(
            Blocks, me=layout.topology.local_rank, columns=plan.columns, most_elements=workspace.tactics.block_elements
        )
        self._gradient_blocks = cut([each.gradient for each in spans])

        kind, names = COMPRESSORS[type(plan)], [shard.name for shard in shards]
        rule: type[Rule] = AdamRule if plan.muon_shape is None else MuonRule
        self.state = NodeState(len(shards), rule.shapes(plan) | kind.shapes(plan), workspace, turn)
        self.compressor = kind(names, plan, settings, self.state, self._gradient_blocks, workspace)
        self._rule = rule(shards, plan, settings, self.state, cut([each.weight for each in spans]), workspace)
        self.states = [self.state, *self._rule.own_states]

    @property
    def folds(self) -> int:
        """What it takes of the norm's sketch."""
        return len(self.shards) * folds_of(self.plan.numel)

    def survey(self, task: Task) -> Survey | None:
        return self.compressor.survey(self._gradient_rows, task)

    def start(self, task: Task, norm: CountSketch, first_fold: int) -> Tensor:
        """The node's cores or sketches, on their owners. Adds to `norm` on the way. Collective in the node."""
        folds_each = self.folds // len(self.shards)

        def rows(scale: Tensor | None = None) -> Iterator[tuple[Block, Tensor]]:
            for block, stack in self._gradient_rows(scale):
                fold = first_fold + block.members.start * folds_each
                norm.add(stack.flatten(1), block.elements.start, fold, folds_each)
                yield block, stack

        return self.compressor.start(rows, task)

    def commit(self, task: Task, arrival: Arrival, group: Hyperparameters, masters: MasterWeights) -> None:
        """Write the residual, refresh, and change the weights. Collective in the node."""
        rule, owned = self._rule, self.state.collect()
        cores = self.compressor.commit(self._gradient_rows, task, arrival, owned, rule.momentum(owned, group))
        rule.apply(owned, cores, task.step, group, masters)
        self.state.keep(
            {name: owned[name] for name in (*rule.shapes(self.plan), *self.compressor.changed_fields(task))}
        )

    def _gradient_rows(self, scale: Tensor | None = None) -> Iterator[tuple[Block, Tensor]]:
        shares = [self._gradients.share(shard.name) for shard in self.shards]
        for block in self._gradient_blocks:
            its_scale = None if scale is None else self._gradient_blocks.rows_of(block, scale)
            yield block, stack_rows(block, shares, self._workspace, its_scale)
