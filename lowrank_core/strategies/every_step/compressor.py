"""Compressors: what stands for a batch of matrices on the wire, and how their bases change."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_core.engine.blocks import Block, Blocks
from lowrank_core.engine.node_state import NodeState, State
from lowrank_core.engine.workspace import Workspace
from lowrank_core.method import projection
from lowrank_core.method.equalize import equalizer
from lowrank_core.method.momentum import Momentum
from lowrank_core.method.projection import BASES, ENERGIES, LEFT, RIGHT
from lowrank_core.method.refresh import orthonormalize, seeded_normal
from lowrank_core.method.resize import resize_basis
from lowrank_core.planning.matrix_plans import MatrixPlan
from lowrank_core.planning.schedule import Clock, Schedule
from lowrank_core.rules.cores import Cores
from lowrank_core.settings import Settings
from lowrank_core.spans import splits_evenly

from .residual import Residual

CAPTURED = "captured"

BasisSearch = Generator[Tensor, Tensor, State]
"""Yields tensors on their owners, is sent their means over the nodes, and returns new bases."""


class Rows(Protocol):
    def __call__(self, scale: Tensor | None = None) -> Iterable[tuple[Block, Tensor]]:
        """Goes through this rank's rows of the matrices that are compressed, as `stack_rows` gives them."""


class Scales(NamedTuple):
    """The equalizing factors."""

    rows: Tensor
    """(count, rows of this rank's window), times the task's factor."""
    columns: Tensor
    """(count, n)"""
    live_rows: Tensor
    """For each row of the window, whether it has had a gradient."""

    def of(self, side: int) -> Tensor:
        return self.rows if side == LEFT else self.columns


@dataclass
class Task:
    """What a step asks of one batch. It is known before the step's backward pass."""

    step: int
    side: int | None
    """The basis whose sketch is sent, or None for the core."""
    factor: float
    """The matrices are multiplied by this: a forecast of the clipping and the loss scale."""
    clock: Clock
    new_bases: State = field(default_factory=dict)
    """From a search, on their owners. They count once the step is committed."""
    scales: Scales | None = None
    """`start` notes here the factors that it has used."""


class Arrival(NamedTuple):
    """A batch's cores or sketches, on their owners."""

    mean: Tensor
    sent: Tensor
    """This node's term of the mean."""
    factor: float
    """What the matrices should have been multiplied by."""


class Compressor(ABC):
    """Two-sided projection of a batch of matrices of one shape. Its kinds differ in how they refresh the bases.

    Every rank of a node works on its own rows. Work on whole cores, sketches and bases is done by their owner.
    """

    schedule: ClassVar[type[Schedule]] = Schedule
    searches_bases: ClassVar[bool] = False
    """Whether a step may need exchanges of its own before it projects, and so cannot begin during backward."""

    def __init__(
        self,
        names: Sequence[str],
        plan: MatrixPlan,
        settings: Settings,
        state: NodeState,
        blocks: Blocks,
        workspace: Workspace,
    ) -> None:
        """Collective in the node. `state` has the fields of `shapes`."""
        self._plan, self._settings, self._workspace = plan, settings, workspace
        self._state, self._blocks = state, blocks
        self._owners, self._count = state.owners, len(names)
        self._owned_names = names[self._owners.mine.slice]
        self.residual: Residual | None = Residual(blocks, workspace) if settings.residual else None
        lengths = zip(BASES, (plan.rows, plan.columns))
        state.keep({basis: orthonormalize(self._normal(basis, length, plan.rank)) for basis, length in lengths})

    @staticmethod
    def shapes(plan: MatrixPlan) -> dict[str, tuple[int, ...]]:
        """Return the shapes of its fields, for one matrix."""
        left = {BASES[LEFT]: (plan.rows, plan.rank), ENERGIES[LEFT]: (plan.rows,)}
        right = {BASES[RIGHT]: (plan.columns, plan.rank), ENERGIES[RIGHT]: (plan.columns,)}
        return left | right | {CAPTURED: (1,)}

    def resized(self, owned: State, rank: int) -> State:
        """Return its fields that depend on the rank, at another one."""
        return {
            name: resize_basis(owned[name], self._normal(f"{name} at {rank}", owned[name].shape[1], rank))
            for name in BASES
        }

    def adopt(self, plan: MatrixPlan, state: NodeState) -> None:
        self._plan, self._state = plan, state

    def search(self, rows: Rows, task: Task) -> BasisSearch | None:
        return None

    def start(self, rows: Rows, task: Task) -> Tensor:
        """The node's cores (mine, r, r), or its sketches, on their owners. Reads `rows` once, and changes no state."""
        bases, scales = self._gather(task)
        task.scales = scales
        if task.side is None:
            return self._owners.sum(self._cores(rows, bases, scales))
        return self._sum_sketches(self._sketches(rows, bases[1 - task.side], scales, task.side), task.side)

    @abstractmethod
    def commit(self, rows: Rows, task: Task, arrival: Arrival, owned: State, momentum: Momentum) -> Cores:
        """Write the residual, and this compressor's fields of `owned`. Returns the cores in the new bases."""

    @abstractmethod
    def changed_fields(self, task: Task) -> list[str]: ...

    def _gather(self, task: Task) -> tuple[dict[int, Tensor], Scales]:
        """By side, the bases that the task needs and the equalizing factors. The left ones have this rank's rows."""
        window, needed = self._blocks.window.slice, [side for side in (LEFT, RIGHT) if side != task.side]
        own_rows = self._state.own_rows(BASES[LEFT], self._blocks.windows)
        missing = [BASES[side] for side in needed if side == RIGHT or own_rows is None]
        whole = self._state.gather(*missing, *ENERGIES)
        whole |= {name: self._owners.broadcast(basis) for name, basis in task.new_bases.items()}
        bases = {RIGHT: whole[BASES[RIGHT]]} if RIGHT in needed else {}
        if BASES[LEFT] in whole:
            bases[LEFT] = whole[BASES[LEFT]][:, window]
        elif own_rows is not None:
            bases[LEFT] = own_rows
        energies = [whole[name] for name in ENERGIES]
        row_scale, column_scale = map(equalizer if self._settings.equalize else torch.ones_like, energies)
        return bases, Scales(row_scale[:, window] * task.factor, column_scale, energies[LEFT][:, window] > 0)

    def _cores(self, rows: Rows, bases: dict[int, Tensor], scales: Scales) -> Tensor:
        """Between refreshes the residual has nothing inside the bases, so a core needs only the matrices."""
        shorter = LEFT if self._blocks.window.length <= self._plan.columns else RIGHT
        sketches = self._equalized_sketches(rows, bases[1 - shorter], scales, shorter)
        return bases[LEFT].mT @ sketches if shorter == LEFT else sketches.mT @ bases[RIGHT]

    def _sketches(self, rows: Rows, basis: Tensor, scales: Scales, side: int) -> Tensor:
        """This rank's terms of the sketches of the equalized matrices plus the residual."""
        if self.residual is not None and not self._workspace.tensor_cores:
            return self._multiply(self._with_residual(rows, scales, self.residual), basis, side)
        # Two products cost less than the passes over memory that would add the matrices first.
        sketches = self._equalized_sketches(rows, basis, scales, side)
        if self.residual is not None:
            for block in self._blocks:
                with self.residual.reading(block) as unsent:
                    self._add_term(sketches, block, unsent, basis, side, is_first=False)
        return sketches

    def _equalized_sketches(self, rows: Rows, basis: Tensor, scales: Scales, side: int) -> Tensor:
        """The factors go into the basis and the result, which are far smaller than the matrices."""
        scaled_basis = projection.scale_rows(basis, scales.of(1 - side), self._workspace.gradient_dtype)
        return projection.scale_rows(self._multiply(rows(), scaled_basis, side), scales.of(side), self._workspace.dtype)

    def _with_residual(self, rows: Rows, scales: Scales, residual: Residual) -> Iterable[tuple[Block, Tensor]]:
        for block, stack in rows():
            row_scale, column_scale = self._blocks.rows_of(block, scales.rows), scales.columns[block.members.slice]
            with residual.reading(block) as unsent:
                total = projection.equalized_plus_residual(stack, row_scale, column_scale, unsent)
            yield block, total

    def _multiply(self, stacks: Iterable[tuple[Block, Tensor]], basis: Tensor, side: int) -> Tensor:
        """Left: (count, this rank's rows, width). Right: this rank's terms of (count, n, width)."""
        length = self._blocks.window.length if side == LEFT else self._plan.columns
        allocate = basis.new_empty if self._blocks.fill_window else basis.new_zeros
        sketches = allocate((self._count, length, basis.shape[2]))
        for block, stack in stacks:
            self._add_term(sketches, block, stack, basis, side, is_first=side == LEFT or block.is_first)
        return sketches

    def _add_term(
        self, sketches: Tensor, block: Block, stack: Tensor, basis: Tensor, side: int, is_first: bool
    ) -> None:
        members = block.members.slice
        if side == LEFT:
            projection.add_left_sketch(self._blocks.rows_of(block, sketches), stack, basis[members], is_first)
        else:
            projection.add_right_sketch(sketches[members], stack, self._blocks.rows_of(block, basis), is_first)

    def _sum_sketches(self, terms: Tensor, side: int) -> Tensor:
        """The node's sketches, on their owners."""
        if side == RIGHT:
            return self._owners.sum(terms)
        rows, window = self._plan.rows, self._blocks.window
        if splits_evenly(self._blocks.windows, rows):  # Each row then has a single term.
            return self._owners.collect(terms.flatten(1)).flatten(1).unflatten(1, (rows, terms.shape[2]))
        return self._owners.sum(F.pad(terms, (0, 0, window.start, rows - window.stop)))

    def _normal(self, label: str, *shape: int) -> Tensor:
        """Random numbers for the matrices that this rank owns. No other rank draws them."""
        values = self._workspace.empty(len(self._owned_names), *shape)
        for name, matrix in zip(self._owned_names, values):
            matrix.copy_(seeded_normal(self._settings.seed, f"{name} {label}", *shape))
        return values
