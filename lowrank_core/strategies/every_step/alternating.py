"""The default compressor: error feedback, equalizing, and sketches that refresh the two bases in turn."""

from torch import Tensor

from lowrank_core.engine.node_state import State
from lowrank_core.method import projection
from lowrank_core.method.equalize import sum_of_squares, track_energy
from lowrank_core.method.momentum import BasisChange, Momentum, facing
from lowrank_core.method.projection import BASES, ENERGIES, LEFT, RIGHT
from lowrank_core.method.refresh import captured_share, refresh
from lowrank_core.rules.cores import Cores

from .compressor import CAPTURED, Arrival, Compressor, Rows, Task
from .residual import Residual

CAPTURED_MEMORY = 8
"""The number of refreshes that the captured share averages."""


class AlternatingRefresh(Compressor):
    def commit(self, rows: Rows, task: Task, arrival: Arrival, owned: State, momentum: Momentum) -> Cores:
        correction = arrival.factor / task.factor
        if self.residual is not None:
            if task.side is not None:
                correction = min(correction, 1.0)  # A sketch must not take more from the residual than it holds.
            self._keep_unsent(self.residual, rows, task, arrival, owned, correction)
        mean = arrival.mean if correction == 1 else arrival.mean.mul_(correction)
        values, change = (mean, None) if task.side is None else self._refresh(owned, mean, task, task.side, momentum)
        return Cores(values, owned[BASES[LEFT]], owned[BASES[RIGHT]], owned[ENERGIES[LEFT]] > 0, change)

    def changed_fields(self, task: Task) -> list[str]:
        return [] if task.side is None else [BASES[task.side], ENERGIES[task.side], CAPTURED]

    def _keep_unsent(
        self, residual: Residual, rows: Rows, task: Task, arrival: Arrival, owned: State, correction: float
    ) -> None:
        """residual += the equalized matrices - what this node sent. That was rounded, so the rounding is kept too."""
        assert task.scales is not None
        dtype, windows, column_scale = self._workspace.gradient_dtype, self._blocks.windows, task.scales.columns
        left, right = projection.as_factors(arrival.sent, owned[BASES[LEFT]], owned[BASES[RIGHT]], task.side)
        rights = self._owners.broadcast(projection.scale_rows(right, 1 / column_scale[self._owners.mine.slice], dtype))
        lefts = None if task.side == LEFT else self._state.own_rows(BASES[LEFT], windows)
        if lefts is None:
            (lefts,) = self._owners.deal([left.to(dtype)], [windows])
        # A left sketch is how rows come to life. Through the basis, nothing is sent for those that have not.
        lefts = lefts.to(dtype) if task.side == LEFT else projection.scale_rows(lefts, task.scales.live_rows, dtype)
        for block, stack in rows(task.scales.rows * (arrival.factor / task.factor)):
            members = block.members.slice
            sent = self._blocks.rows_of(block, lefts), rights[members]
            with residual.changing(block) as unsent:
                projection.keep_unsent(unsent, stack, *sent, correction, column_scale[members])

    def _refresh(
        self, owned: State, sketches: Tensor, task: Task, side: int, momentum: Momentum
    ) -> tuple[Tensor, BasisChange]:
        squares = sum_of_squares(sketches)
        new = refresh(sketches, owned[BASES[side]], facing(momentum.exp_avg, side), momentum.beta1)
        owned[BASES[side]] = new.basis
        sketches_seen = task.clock.refreshes[side] + 1
        track_energy(owned[ENERGIES[side]], squares / self._plan.rank, sketches_seen, self._settings.equalize)
        waited = 1 if self.residual is None else task.step - task.clock.refreshed_at[side]
        captured = captured_share(squares.sum(1), new.old_core, waited)
        owned[CAPTURED].lerp_(captured[:, None], 1 / min(sum(task.clock.refreshes) + 1, CAPTURED_MEMORY))
        return facing(new.core, side).contiguous(), BasisChange(side, new.overlap, new.exp_avg)
