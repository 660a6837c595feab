"""The reference and the balance of the rules that send cores and sketches."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core.comm.collectives import world
from lowrank_core.method.equalize import equalizer
from lowrank_core.method.projection import BASES, ENERGIES, LEFT, as_factors
from lowrank_core.method.reference import Reference
from lowrank_core.strategies.every_step.compressor import Arrival, Task
from lowrank_core.strategies.every_step.matrices import MatrixBatch

from .whole_state import Twin, summed


class Follower(Twin):
    """Steps the reference, in fp64 on the global batch, beside an optimizer that has not stepped yet. Collective."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        settings, bases = optimizer.settings, {}
        for matrices in self._engine.strategy.matrices:
            for shard, *pair in zip(matrices.shards, *matrices.state.gather(*BASES).values()):
                bases[shard.name] = [basis.to("cpu", torch.float64, copy=True) for basis in pair]
        scales = {name: plan.scale for name, plan in self._engine.plan.matrices.items()}
        muon = {
            shard.name: shard.info.muon_shape for shard in self._engine.shards if shard.name in self._engine.plan.muon
        }
        adam = settings.lr, settings.betas, settings.eps, settings.weight_decay
        self._reference = Reference(bases, scales, *adam, muon, settings.momentum)

    def follow_batch(self, tokens: Tensor) -> None:
        self.follow(self.model(tokens), self._engine.settings.max_grad_norm)

    def follow(self, loss: Tensor, max_norm: float | None = None) -> float:
        """Call it after each step, with `self.model`'s loss. Returns the gradient's exact norm."""
        weights = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        self.model.zero_grad()
        loss.backward()
        gradients = {name: param.grad for name, param in weights.items() if param.grad is not None}
        if not self._engine.layout.gradients.skips_unused:
            gradients = {name: gradients.get(name, torch.zeros_like(param)) for name, param in weights.items()}
        self._reference.step(weights, gradients, self._sides, self._engine.stats.grad_norm, max_norm)
        self._sides = self._next_sides()
        return float(nn.utils.get_total_norm(list(gradients.values())))


class Ledger:
    """For each matrix, adds up the gradients that went in and all that arrived. The rest must be in the residuals."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.gradients: Mapping[str, Tensor] = {}
        """The exact mean over all ranks, for the coming step."""
        shapes = {name: (plan.rows, plan.columns) for name, plan in engine.plan.matrices.items()}
        self._went_in = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        self._arrived = copy.deepcopy(self._went_in)
        for matrices in engine.strategy.matrices:
            engine.layout.patches.around(matrices.compressor, "commit")(partial(self._record, matrices))

    def imbalance(self) -> float:
        """Collective. The largest share of a matrix's gradients that is in neither place."""
        shares = []
        for shard, residual in self._engine.residuals().items():
            missing = (self._went_in[shard.name] - self._arrived[shard.name]).flatten()
            shard.gradient_span.of(missing).sub_(residual.cpu())
            shares.append(summed(missing, world()).norm() / summed(self._went_in[shard.name].clone(), world()).norm())
        return float(torch.stack(shares).max())

    def _record(
        self, matrices: MatrixBatch, commit: Callable[..., Any], rows: Any, task: Task, arrival: Arrival, *more: Any
    ) -> Any:
        owned = {name: field.to("cpu", torch.float64) for name, field in more[0].items()}
        row_scales, column_scales = (equalizer(owned[name]) for name in ENERGIES)
        lefts, rights = as_factors(arrival.mean.to("cpu", torch.float64), owned[BASES[0]], owned[BASES[1]], task.side)
        if task.side != LEFT:
            lefts = lefts * (owned[ENERGIES[LEFT]] > 0)[..., None]
        correction = arrival.factor / task.factor
        correction = correction if task.side is None else min(correction, 1.0)
        for index, shard in enumerate(matrices.shards[matrices.state.owners.mine.slice]):
            gradient = self.gradients[shard.name].view_as(self._went_in[shard.name])
            self._went_in[shard.name] += arrival.factor * row_scales[index, :, None] * gradient * column_scales[index]
            self._arrived[shard.name] += correction * lefts[index] @ rights[index].T
        return commit(rows, task, arrival, *more)
