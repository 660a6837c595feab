"""The default rule. For a compressed matrix it keeps its moments in the core, and its update has the core's rank."""

import math
from collections.abc import Sequence

from torch import Tensor

from lowrank_core.engine.node_state import State
from lowrank_core.method import lift
from lowrank_core.method.adam import EXP_AVG, EXP_AVG_SQ, Step, adam_direction, rotate_second_moment
from lowrank_core.method.drift import drift, lengthen
from lowrank_core.method.momentum import BasisChange, Momentum, facing
from lowrank_core.method.outliers import LARGEST_NORM, longest_adam_step
from lowrank_core.method.resize import resize_first_moment, resize_second_moment
from lowrank_core.planning.matrix_plans import MatrixPlan
from lowrank_core.spans import widen

from .cores import Cores, CoreUpdate
from .rule import Hyperparameters, Rule, Shape, StepBound, decay


class AdamInCores(CoreUpdate):
    @staticmethod
    def shapes(plan: MatrixPlan) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((EXP_AVG, EXP_AVG_SQ), (plan.rank, plan.rank))

    def resized(self, owned: State, rank: int) -> State:
        exp_avg, exp_avg_sq = resize_first_moment(owned[EXP_AVG], rank), resize_second_moment(owned[EXP_AVG_SQ], rank)
        return {EXP_AVG: exp_avg, EXP_AVG_SQ: exp_avg_sq}

    def momentum(self, owned: State, group: Hyperparameters) -> Momentum:
        return Momentum(owned[EXP_AVG], self._betas(group)[0])

    def apply(self, owned: State, cores: Cores, group: Hyperparameters) -> None:
        if cores.change is not None:
            _follow(owned, cores.change)
        directions = self._directions(owned, cores, group)
        bases = cores.left_basis, cores.right_basis
        lefts, rights = lift.update_factors(*bases, directions, cores.live_rows, self._equalizes)
        self._lift(lefts, rights, float(group["lr"]) * self._plan.step_scale, decay(group))

    def _directions(self, owned: State, cores: Cores, group: Hyperparameters) -> Tensor:
        exp_avg, exp_avg_sq = owned[EXP_AVG], owned[EXP_AVG_SQ]
        drifting = drift(cores.values, exp_avg) if self._equalizes else None
        # A sketch brings gradient that has already waited in the residual, so it gets Nesterov's extra step.
        nesterov, step = cores.change is not None, self._counts.of(self._shards[self._owners.mine.slice])
        directions = adam_direction(cores.values, exp_avg, exp_avg_sq, step, self._betas(group), group["eps"], nesterov)
        return directions if drifting is None else lengthen(directions, exp_avg_sq, drifting)

    def _betas(self, group: Hyperparameters) -> tuple[float, float]:
        beta1, beta2 = group["betas"]
        return beta1**self._shortening, beta2

    def _lift(self, lefts: Tensor, rights: Tensor, step_size: float, decay: float) -> None:
        """Apply the update, whose two factors are on their owners."""
        blocks = self._weights
        (lefts,) = self._owners.deal([lefts], [blocks.windows])
        rights = self._owners.broadcast(rights)
        for block in blocks:
            members, held, elements = block.members.slice, block.held, block.elements
            for shard, left, right in zip(self._shards[members], blocks.rows_of(block, lefts), rights[members]):
                with self._masters.changing(shard, held) as master:
                    rows = widen(master.to(self._workspace.dtype), held, elements)
                    lift.lift(rows.view(-1, block.columns), left, right, step_size, decay)
                    if rows is not master:
                        master.copy_(held.within(elements).of(rows))


class Adam(Rule):
    moments = (EXP_AVG, EXP_AVG_SQ)
    in_cores = AdamInCores

    def direction(self, gradient: Tensor, moments: Sequence[Tensor], step: Step, group: Hyperparameters) -> Tensor:
        exp_avg, exp_avg_sq = moments
        return adam_direction(gradient, exp_avg, exp_avg_sq, step, group["betas"], group["eps"], nesterov=False)

    def momentum(self, group: Hyperparameters) -> float:
        return float(group["betas"][0])

    def bound(self, shape: Shape, group: Hyperparameters) -> StepBound:
        length = float(group["lr"]) * min(longest_adam_step(group["betas"]), LARGEST_NORM)
        return StepBound(length, math.inf, 1 - decay(group))


def _follow(owned: State, change: BasisChange) -> None:
    """Take the moments into a new basis."""
    rotated = rotate_second_moment(facing(owned[EXP_AVG_SQ], change.side), change.overlap)
    owned[EXP_AVG] = facing(change.exp_avg, change.side).contiguous()
    owned[EXP_AVG_SQ] = facing(rotated, change.side).contiguous()
