"""A batch of matrices of one shape, taken through a step: its compressor, its rule, and the lift into the weights."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method import lift
from lowrank_core.method.norm_sketch import CountSketch, folds_of
from lowrank_core.method.projection import LEFT, RIGHT
from lowrank_core.method.rules import CoreAdam, Hyperparameters, Rule
from lowrank_core.planning.budget import MatrixPlan, PublishedPlan
from lowrank_core.settings import Settings
from lowrank_core.spans import widen

from .alternating import AlternatingRefresh
from .blocks import Block, Blocks, stack_rows
from .compressor import BASES, Arrival, Compressor, Survey, Task
from .master import MasterWeights
from .node_state import NodeState
from .published import PublishedRefresh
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
        self._gradients, self._workspace, self._evens_out = layout.gradients, workspace, settings.equalize
        spans = [layout.node_spans[shard.name] for shard in shards]
        cut = partial(
            Blocks, me=layout.topology.local_rank, columns=plan.columns, most_elements=workspace.tactics.block_elements
        )
        self._gradient_blocks = cut([each.gradient for each in spans])
        self._weight_blocks = cut([each.weight for each in spans])

        kind, names = COMPRESSORS[type(plan)], [shard.name for shard in shards]
        self._rule: Rule = CoreAdam(plan.rank, min(plan.rows, plan.columns), plan.step_scale, settings.residual)
        self.state = NodeState(len(shards), self._rule.shapes() | kind.shapes(plan), workspace, turn)
        self.compressor = kind(names, plan, settings, self.state, self._gradient_blocks, workspace)

    @property
    def folds(self) -> int:
        """What it takes of the norm's sketch."""
        return len(self.shards) * folds_of(self.plan.rows * self.plan.columns)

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
        """Write the residual, refresh, move the moments and lift. Collective in the node."""
        rule, owned = self._rule, self.state.collect()
        cores, change = self.compressor.commit(self._gradient_rows, task, arrival, owned, rule.momentum(owned, group))
        if change is not None:
            rule.follow(owned, change)
        directions = rule.direction(owned, cores, task.step, group, from_sketch=change is not None)
        self.state.keep({name: owned[name] for name in (*rule.shapes(), *self.compressor.changed_fields(task))})

        lefts, rights = lift.update_factors(owned[BASES[LEFT]], directions, owned[BASES[RIGHT]], self._evens_out)
        decay = 1 - float(group["lr"]) * group["weight_decay"]
        self._lift(lefts, rights, rule.step_size(group), decay, masters)

    def _lift(self, lefts: Tensor, rights: Tensor, step_size: float, decay: float, masters: MasterWeights) -> None:
        """From the update's two factors on their owners."""
        blocks, owners = self._weight_blocks, self.state.owners
        (lefts,) = owners.deal([lefts], [blocks.windows])
        rights = owners.broadcast(rights)
        for block in blocks:
            members, held, elements = block.members.slice, block.held, block.elements
            for shard, left, right in zip(self.shards[members], blocks.rows_of(block, lefts), rights[members]):
                with masters.changing(shard, held) as master:
                    rows = widen(master.to(self._workspace.dtype), held, elements)
                    lift.lift(rows.view(-1, block.columns), left, right, step_size, decay)
                    if rows is not master:
                        master.copy_(held.within(elements).of(rows))

    def _gradient_rows(self, scale: Tensor | None = None) -> Iterator[tuple[Block, Tensor]]:
        shares = [self._gradients.share(shard.name) for shard in self.shards]
        for block in self._gradient_blocks:
            its_scale = None if scale is None else self._gradient_blocks.rows_of(block, scale)
            yield block, stack_rows(block, shares, self._workspace, its_scale)
