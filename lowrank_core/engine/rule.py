"""Rules: what turns the averaged cores of a batch of matrices into a change of their weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lowrank_core.layout.shard import Shard
from lowrank_core.method.momentum import BasisChange, Momentum, shortening
from lowrank_core.planning.budget import MatrixPlan
from lowrank_core.settings import Settings

from .blocks import Blocks
from .master import MasterWeights
from .node_state import NodeState, State
from .workspace import Workspace

Hyperparameters = Mapping[str, Any]
"""A parameter group of the optimizer."""


class Cores(NamedTuple):
    """What has arrived, on its owners: each matrix is left_basis @ values @ right_basis.T, in its live rows."""

    values: Tensor
    left_basis: Tensor
    right_basis: Tensor
    live_rows: Tensor
    """(b, m): False for a row that has had no gradient, whatever weight the basis gives it."""
    change: BasisChange | None
    """If they came from a sketch."""


class Rule(ABC):
    def __init__(
        self,
        shards: Sequence[Shard],
        plan: MatrixPlan,
        settings: Settings,
        state: NodeState,
        weights: Blocks,
        workspace: Workspace,
    ) -> None:
        """`state` has the fields of `shapes`, beside a compressor's."""
        self._shards, self._plan, self._weights, self._workspace = shards, plan, weights, workspace
        self._owners, self._equalizes = state.owners, settings.equalize
        self._shortening = shortening(plan.rank, min(plan.rows, plan.columns)) if settings.residual else 1

    @staticmethod
    def shapes(plan: MatrixPlan) -> dict[str, tuple[int, ...]]:
        """Of the fields, for one matrix, that go to its owner in each step. They begin as zeros."""
        return {}

    @property
    def own_states(self) -> list[NodeState]:
        """What it keeps that is too large for that."""
        return []

    @abstractmethod
    def momentum(self, owned: State, group: Hyperparameters) -> Momentum: ...

    @abstractmethod
    def apply(self, owned: State, cores: Cores, step: int, group: Hyperparameters, masters: MasterWeights) -> None:
        """Change the weights, and this rule's fields of `owned`. Collective in the node."""


def decay(group: Hyperparameters) -> float:
    """What a step leaves of a weight."""
    return 1 - float(group["lr"]) * group["weight_decay"]
