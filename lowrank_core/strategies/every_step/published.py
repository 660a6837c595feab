"""The compressor of TSR-Adam as published (arXiv 2602.08007).

A refresh is a whole randomized SVD, with one power iteration, in one step. It takes four exchanges of its own, and the
moments are left as they are.
"""

import torch
from torch import Tensor

from lowrank_core.engine.node_state import State
from lowrank_core.method.momentum import Momentum
from lowrank_core.method.projection import BASES, LEFT, RIGHT
from lowrank_core.method.refresh import orthonormalize
from lowrank_core.planning.schedule import CoresOnly
from lowrank_core.rules.cores import Cores

from .compressor import Arrival, BasisSearch, Compressor, Rows, Task

ITERATIONS = 2


class PublishedRefresh(Compressor):
    schedule = CoresOnly
    searches_bases = True

    def search(self, rows: Rows, task: Task) -> BasisSearch | None:
        return self._randomized_svd(rows, task.step) if (task.step - 1) % self._plan.refresh_every == 0 else None

    def commit(self, rows: Rows, task: Task, arrival: Arrival, owned: State, momentum: Momentum) -> Cores:
        owned.update(task.new_bases)
        left, right = (owned[basis] for basis in BASES)
        all_rows = left.new_ones(left.shape[:2], dtype=torch.bool)
        return Cores(arrival.mean.mul_(arrival.factor / task.factor), left, right, all_rows, None)

    def changed_fields(self, task: Task) -> list[str]:
        return list(task.new_bases)

    def _randomized_svd(self, rows: Rows, step: int) -> BasisSearch:
        right = self._normal(str(step), self._plan.columns, self._plan.sketch_width)
        for _ in range(ITERATIONS):
            left = orthonormalize(_finite((yield self._product(rows, right, LEFT))))
            small = _finite((yield self._product(rows, left, RIGHT)))
            right = orthonormalize(small)
        right, _, rotation = torch.linalg.svd(small, full_matrices=False)
        left, right = left @ rotation.mT[..., : self._plan.rank], right[..., : self._plan.rank]
        # The moments are not carried, so they mean something only while the vectors keep their signs.
        agreement = (left * self._state.collect()[BASES[LEFT]]).sum(1, keepdim=True)
        signs = torch.where(agreement < 0, -1.0, 1.0)
        return {BASES[LEFT]: left * signs, BASES[RIGHT]: right * signs}

    def _product(self, rows: Rows, factor: Tensor, side: int) -> Tensor:
        """The node's G @ factor, or Gᵀ @ factor. Both `factor` and the result are on their owners."""
        if side == LEFT:
            factor = self._owners.broadcast(factor)
        else:
            (factor,) = self._owners.deal([factor], [self._blocks.windows])
        terms = self._multiply(rows(), factor.to(self._workspace.gradient_dtype), side)
        return self._sum_sketches(terms.to(self._workspace.dtype), side)


def _finite(sketch: Tensor) -> Tensor:
    """A step with such numbers will be skipped, but the SVD must not fail on the way."""
    return torch.where(sketch.abs() < 1e18, sketch, 0.0)
