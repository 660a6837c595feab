"""The reference and the balance of the eigen rule."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowrank_core.comm.collectives import world, world_size
from lowrank_core.method.eigen import update
from lowrank_core.method.eigen.reference import Reference, out_of_frames
from lowrank_core.method.eigen.slab import WAITS
from lowrank_core.method.projection import BASES, RESIDUAL
from lowrank_core.patches import Patches
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.strategies.every_step.eigen import EigenBatch

from .whole_state import Twin, summed, whole_field


class EigenFollower(Twin):
    """It has a reference for each slab, and torch's AdamW for the rest. Collective."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        engine, settings, self._slabs = self._engine, optimizer.settings, {}
        matrices, nodes = engine.plan.matrices, engine.layout.topology.nodes
        for shard in (shard for shard in engine.shards if shard.name in matrices):
            slab, bases = matrices[shard.name].slab, [whole_field(engine, shard, name) for name in BASES]
            shape, beta1 = (slab.rows, slab.columns), settings.betas[0]
            self._slabs[shard] = [Reference(shape, pair, nodes, beta1, settings.eps) for pair in zip(*bases)]
        rest = [param for name, param in model.named_parameters() if name not in matrices and param.requires_grad]
        self._adamw = torch.optim.AdamW(rest, settings.lr, settings.betas, settings.eps, settings.weight_decay)
        self._forecast = engine.expected_clip

    def follow_batch(self, tokens: Tensor) -> None:
        weights = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        batches = tokens.chunk(self._engine.layout.topology.nodes)
        by_node = [torch.autograd.grad(self.model(part), list(weights.values())) for part in batches]
        self.follow_nodes(dict(zip(weights, map(torch.stack, zip(*by_node)))), self._engine.settings.max_grad_norm)

    def follow_nodes(self, gradients: Mapping[str, Tensor], max_norm: float | None) -> None:
        """Call it after each step. A gradient is (nodes, ...), and a parameter without one is left as it is."""
        engine, settings, sides, forecast = self._engine, self._engine.settings, self._sides, self._forecast
        self._sides, self._forecast = self._next_sides(), engine.expected_clip
        weights = dict(self.model.named_parameters())
        clip = min(1.0, (max_norm or torch.inf) / (engine.stats.grad_norm + 1e-6))
        for name, param in weights.items():
            param.grad = clip * gradients[name].mean(0) if name in gradients else None
        self._adamw.step()
        for shard, slabs in self._slabs.items():
            if shard.name not in gradients:
                continue
            plan, weight = engine.plan.matrices[shard.name], weights[shard.name].detach()
            are_due = whole_field(engine, shard, WAITS) == 0
            steps = zip(slabs, _as_slabs(gradients[shard.name], plan).unbind(1), are_due)
            parts = [slab.direction(part, due, sides[shard.name], forecast, clip) for slab, part, due in steps]
            size = 0.37 if shard.info.embedding and not shard.info.is_input else 0.83
            size *= settings.embedding_scale if shard.info.embedding else settings.scale
            weight.mul_(1 - settings.lr * settings.weight_decay)
            weight.sub_(torch.cat(parts)[: plan.rows].view_as(weight), alpha=settings.lr * size)


class EigenLedger:
    """For each slab, adds up the gradients that went in and all that arrived. The rest must be in the residuals."""

    def __init__(self, engine: Any) -> None:
        self._engine, plans = engine, engine.plan.matrices
        self.gradients: Mapping[str, Tensor] = {}
        """The exact mean over all ranks, for the coming step."""
        shapes = {name: (plan.slabs, plan.slab.rows, plan.columns) for name, plan in plans.items()}
        self._went_in = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        self._arrived = {name: zeros.clone() for name, zeros in self._went_in.items()}
        for matrices in engine.strategy.matrices:
            engine.layout.patches.around(matrices, "commit")(partial(self._record, matrices))

    def imbalance(self) -> float:
        """Collective. The largest share of a matrix's gradients that is in neither place."""
        engine, shares = self._engine, []
        for shard in (shard for shard in engine.shards if shard.name in self._went_in):
            residual, *bases = (whole_field(engine, shard, name) for name in (RESIDUAL, *BASES))
            waiting = summed(_plain(residual, bases, engine.plan.matrices[shard.name]), world()) / world_size()
            arrived = summed(self._arrived[shard.name].clone(), world()) / engine.layout.topology.nodes
            went_in = self._went_in[shard.name]
            shares.append((went_in - arrived - waiting).norm() / went_in.norm())
        return float(torch.stack(shares).max())

    def _record(
        self, matrices: EigenBatch, commit: Callable[..., None], task: Any, message: Any, factor: float, group: Any
    ) -> None:
        bases, rounds = [_exact_copy(matrices.state[name]) for name in BASES], []
        with Patches() as patches:

            @patches.around(update, "look_ahead")
            def look_ahead(stock: Callable[..., Tensor], momentum: Tensor, arrived: Tensor, *more: Any) -> Tensor:
                rounds.append(_exact_copy(arrived))
                return stock(momentum, arrived, *more)

            commit(task, message, factor, group)
        plan, owners = matrices.plan, matrices.owners
        for index, shard in enumerate(matrices.shards):
            self._went_in[shard.name] += factor * _as_slabs(self.gradients[shard.name][None], plan)[0]
            if rounds:
                arrived = owners.own_part(_plain(torch.cat(rounds), bases, plan), index)
                self._arrived[shard.name][owners.own_slabs(index).slice] += arrived


def _exact_copy(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float64, copy=True)


def _as_slabs(matrices: Tensor, plan: EigenPlan) -> Tensor:
    """(count, ...) -> (count, slabs, rows, columns)."""
    rows = matrices.reshape(len(matrices), plan.rows, plan.columns)
    return F.pad(rows, (0, 0, 0, plan.slabs * plan.slab.rows - plan.rows)).unflatten(1, (plan.slabs, -1))


def _plain(cores: Tensor, bases: Sequence[Tensor], plan: EigenPlan) -> Tensor:
    slabs = torch.stack([out_of_frames(each, pair) for each, *pair in zip(cores, *bases)])
    return slabs[:, : plan.slab.rows, : plan.columns].contiguous()
