"""How a rule is applied to a batch of compressed matrices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lowrank_core.engine.blocks import Blocks
from lowrank_core.engine.node_state import NodeState, State
from lowrank_core.engine.parts import Parts
from lowrank_core.layout.shard import Shard
from lowrank_core.method.momentum import BasisChange, Momentum, shortening
from lowrank_core.planning.matrix_plans import MatrixPlan

from .rule import Hyperparameters


class Cores(NamedTuple):
    """What has arrived, on its owners: each matrix is left_basis @ values @ right_basis.T, in its live rows."""

    values: Tensor
    left_basis: Tensor
    right_basis: Tensor
    live_rows: Tensor
    """(b, m): False for a row that has had no gradient, whatever weight the basis gives it."""
    change: BasisChange | None
    """It is set if the cores came from a sketch."""


class CoreUpdate(ABC):
    def __init__(self, shards: Sequence[Shard], state: NodeState, weights: Blocks, parts: Parts) -> None:
        """`state` has the fields of `shapes`, beside a compressor's."""
        self._shards, self._weights, self._owners = shards, weights, state.owners
        self._rule, self._workspace = parts.rule_of(shards[0]), parts.workspace
        self._masters, self._counts, self._equalizes = parts.masters, parts.counts, parts.settings.equalize
        self._has_residual = parts.settings.residual
        self.adopt(parts.plan.matrices[shards[0].name])

    def adopt(self, plan: MatrixPlan) -> None:
        self._plan = plan
        self._shortening = shortening(plan.rank, min(plan.rows, plan.columns)) if self._has_residual else 1

    def resized(self, owned: State, rank: int) -> State:
        """Return the fields of `shapes` at another rank."""
        return {}

    @staticmethod
    def shapes(plan: MatrixPlan) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the fields that go to a matrix's owner in each step. They begin as zeros."""
        return {}

    @property
    def own_states(self) -> list[NodeState]:
        """Return the state that is too large to go to an owner."""
        return []

    @abstractmethod
    def momentum(self, owned: State, group: Hyperparameters) -> Momentum:
        """Return the momentum that a new basis has to span."""

    @abstractmethod
    def apply(self, owned: State, cores: Cores, group: Hyperparameters) -> None:
        """Change the weights, and this update's fields of `owned`. Collective in the node."""
