"""What the exchange asks of a batch of compressed matrices of one shape, whatever their rule."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

from lowrank_core.engine.blocks import Block, Blocks, stack_rows
from lowrank_core.engine.parts import Parts
from lowrank_core.engine.strategy import Fields
from lowrank_core.layout.shard import Shard
from lowrank_core.links.message import Message
from lowrank_core.method.norm_sketch import CountSketch, folds_of
from lowrank_core.planning.schedule import Schedule
from lowrank_core.rules.rule import Hyperparameters
from lowrank_core.spans import Span

from .compressor import BasisSearch, Task


class CompressedBatch(ABC):
    schedule: type[Schedule] = Schedule
    searches_bases = False
    """Whether a step may need exchanges of its own before it sends, and so cannot begin during backward."""

    def __init__(self, shards: Sequence[Shard], parts: Parts) -> None:
        self.shards, self.plan = shards, parts.plan.matrices[shards[0].name]
        self._parts, self._workspace = parts, parts.workspace
        self._spans = [parts.layout.node_spans[shard.name] for shard in shards]
        self._gradient_blocks = self._blocks([each.gradient for each in self._spans])

    @abstractmethod
    def send(self, task: Task, message: Message, norm: CountSketch, first_fold: int) -> Counter[str]:
        """Put this rank's part into `message`, and add to `norm`. Return the node's bytes by kind.

        It changes no state. Collective in the node.
        """

    @abstractmethod
    def commit(self, task: Task, message: Message, factor: float, group: Hyperparameters) -> None:
        """Change the state and the weights. The gradients count `factor` times. Collective in the node."""

    @abstractmethod
    def fields(self) -> list[Fields]:
        """Return the state of each matrix."""

    @abstractmethod
    def replicated_state(self) -> list[Tensor]: ...

    def adopt_plan(self) -> None:
        """Go on with the plan of another budget. Collective in the node."""
        self.plan = self._parts.plan.matrices[self.shards[0].name]

    def search(self, task: Task) -> BasisSearch | None:
        return None

    @property
    def folds(self) -> int:
        """Return how much of the norm's sketch it takes."""
        return len(self.shards) * folds_of(self.plan.numel)

    def add_to_norm(self, norm: CountSketch, first_fold: int) -> None:
        for _ in self._measured_rows(norm, first_fold):
            pass

    def _blocks(self, spans: Sequence[Sequence[Span]]) -> Blocks:
        me, most_elements = self._parts.layout.topology.local_rank, self._workspace.tactics.block_elements
        return Blocks(spans, me, self.plan.columns, most_elements)

    def _measured_rows(
        self, norm: CountSketch, first_fold: int, scale: Tensor | None = None
    ) -> Iterator[tuple[Block, Tensor]]:
        folds_each = self.folds // len(self.shards)
        for block, stack in self._gradient_rows(scale):
            norm.add(stack.flatten(1), block.elements.start, first_fold + block.members.start * folds_each, folds_each)
            yield block, stack

    def _gradient_rows(self, scale: Tensor | None = None) -> Iterator[tuple[Block, Tensor]]:
        shares = [self._parts.layout.gradients.share(shard.name) for shard in self.shards]
        for block in self._gradient_blocks:
            its_scale = None if scale is None else self._gradient_blocks.rows_of(block, scale)
            yield block, stack_rows(block, shares, self._workspace, its_scale)
