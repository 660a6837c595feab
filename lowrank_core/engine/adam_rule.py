"""The default rule: Adam with its moments in the cores, and an update of their rank."""

from torch import Tensor

from lowrank_core.method import lift
from lowrank_core.method.adam import EXP_AVG, EXP_AVG_SQ, adam_direction, rotate_second_moment
from lowrank_core.method.drift import drift, lengthen
from lowrank_core.method.momentum import BasisChange, Momentum, facing
from lowrank_core.planning.budget import MatrixPlan
from lowrank_core.spans import widen

from .master import MasterWeights
from .node_state import State
from .rule import Cores, Hyperparameters, Rule, decay


class AdamRule(Rule):
    @staticmethod
    def shapes(plan: MatrixPlan) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((EXP_AVG, EXP_AVG_SQ), (plan.rank, plan.rank))

    def momentum(self, owned: State, group: Hyperparameters) -> Momentum:
        return Momentum(owned[EXP_AVG], self._betas(group)[0])

    def apply(self, owned: State, cores: Cores, step: int, group: Hyperparameters, masters: MasterWeights) -> None:
        if cores.change is not None:
            _follow(owned, cores.change)
        directions = self._directions(owned, cores, step, group)
        bases = cores.left_basis, cores.right_basis
        lefts, rights = lift.update_factors(*bases, directions, cores.live_rows, self._equalizes)
        self._lift(lefts, rights, float(group["lr"]) * self._plan.step_scale, decay(group), masters)

    def _directions(self, owned: State, cores: Cores, step: int, group: Hyperparameters) -> Tensor:
        exp_avg, exp_avg_sq = owned[EXP_AVG], owned[EXP_AVG_SQ]
        drifting = drift(cores.values, exp_avg) if self._equalizes else None
        # A sketch brings gradient that has already waited in the residual, so it is applied ahead of the momentum.
        nesterov = cores.change is not None
        directions = adam_direction(cores.values, exp_avg, exp_avg_sq, step, self._betas(group), group["eps"], nesterov)
        return directions if drifting is None else lengthen(directions, exp_avg_sq, drifting)

    def _betas(self, group: Hyperparameters) -> tuple[float, float]:
        beta1, beta2 = group["betas"]
        return beta1**self._shortening, beta2

    def _lift(self, lefts: Tensor, rights: Tensor, step_size: float, decay: float, masters: MasterWeights) -> None:
        """From the update's two factors on their owners."""
        blocks = self._weights
        (lefts,) = self._owners.deal([lefts], [blocks.windows])
        rights = self._owners.broadcast(rights)
        for block in blocks:
            members, held, elements = block.members.slice, block.held, block.elements
            for shard, left, right in zip(self._shards[members], blocks.rows_of(block, lefts), rights[members]):
                with masters.changing(shard, held) as master:
                    rows = widen(master.to(self._workspace.dtype), held, elements)
                    lift.lift(rows.view(-1, block.columns), left, right, step_size, decay)
                    if rows is not master:
                        master.copy_(held.within(elements).of(rows))


def _follow(owned: State, change: BasisChange) -> None:
    """Take the moments into a new basis."""
    rotated = rotate_second_moment(facing(owned[EXP_AVG_SQ], change.side), change.overlap)
    owned[EXP_AVG] = facing(change.exp_avg, change.side).contiguous()
    owned[EXP_AVG_SQ] = facing(rotated, change.side).contiguous()
