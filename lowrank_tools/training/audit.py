"""Holds any back end, on any device, to the plain reference and to the balance of its error feedback."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core.comm import buckets
from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import Group, world, world_size
from lowrank_core.comm.replicas import checksum
from lowrank_core.devices import matmul_precision
from lowrank_core.engine.engine import Engine
from lowrank_core.method.equalize import equalizer
from lowrank_core.method.projection import BASES, ENERGIES, LEFT, as_factors
from lowrank_core.method.reference import Reference
from lowrank_core.patches import Patches
from lowrank_core.planning import chunks
from lowrank_core.planning.selection import clean_name
from lowrank_core.strategies.every_step.compressor import Arrival, Task
from lowrank_core.strategies.every_step.matrices import MatrixBatch

from .backends import Setup, prepare
from .launch import rank_device
from .probe import SETTINGS, Probe, batch, train_step

TOLERANCE = 2e-3
"""Of the distance from the reference, and of the imbalance, in fp32."""
BF16_TOLERANCE = 4e-2
"""Of the imbalance. bf16 gradients are that far from the exact ones."""


def as_for_a_large_model() -> Patches:
    """While it lasts, a small model gets several buckets and chunks, and so overlaps them with its backward pass."""
    patches = Patches()
    patches.replace(chunks, "CHUNK_BYTES", 50)
    patches.replace(buckets, "BUCKET_ELEMENTS", 2000)
    return patches


def whole_weights(engine: Engine) -> dict[str, Tensor]:
    """Collective. The trained weights as this rank has them, or else as its node has."""
    weights, group = {}, engine.layout.topology.fast if engine.layout.replicated else world()
    for shard in engine.shards:
        whole = torch.zeros(shard.info.numel, dtype=torch.float64)
        shard.weight_span.of(whole).copy_(shard.weight())
        whole = _summed(whole, group).view(shard.info.shape)
        is_unsharded = type(shard.param) is nn.Parameter and shard.param.shape == whole.shape and whole.ndim > 1
        weights[shard.name] = shard.param.detach().to("cpu", torch.float64, copy=True) if is_unsharded else whole
    return weights


def replicas_agree(engine: Engine) -> bool:
    """Collective. Whether every rank has the same bits as its counterparts on the other nodes."""
    sums = [int(checksum(tensor)) for tensor in engine.strategy.replicated_state()]
    everyones = gather_json([engine.layout.topology.local_rank, sums])
    return len({(local_rank, *theirs) for local_rank, theirs in everyones}) == engine.layout.topology.node_size


def _summed(values: Tensor, group: Group) -> Tensor:
    if group is not None:
        values = values.to(rank_device())
        dist.all_reduce(values, group=group)
    return values.cpu()


class Follower:
    """Steps the reference, in fp64 on the global batch, beside an optimizer that has not stepped yet. Collective."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.model, self._engine, settings = model.double(), optimizer.engine, optimizer.settings
        self._start = copy.deepcopy(model.state_dict())
        bases = {}
        for matrices in self._engine.strategy.matrices:
            for shard, *pair in zip(matrices.shards, *matrices.state.gather(*BASES).values()):
                bases[shard.name] = [basis.to("cpu", torch.float64, copy=True) for basis in pair]
        scales = {name: plan.scale for name, plan in self._engine.plan.matrices.items()}
        muon = {
            shard.name: shard.info.muon_shape for shard in self._engine.shards if shard.name in self._engine.plan.muon
        }
        adam = settings.lr, settings.betas, settings.eps, settings.weight_decay
        self._reference = Reference(bases, scales, *adam, muon, settings.momentum)
        self._sides = self._next_sides()

    def _next_sides(self) -> dict[str, int | None]:
        sides = zip(self._engine.strategy.matrices, self._engine.strategy.schedule.sides(self._engine.stats.steps + 1))
        return {shard.name: side for matrices, side in sides for shard in matrices.shards}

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

    def distance(self, weights: dict[str, Tensor]) -> float:
        """The largest difference from the reference of any weight tensor, relative to how far that has moved."""
        expected = self.model.state_dict()
        errors = [
            (value - expected[name]).norm() / (expected[name] - self._start[name]).norm().clamp_min(1e-3)
            for name, value in zip(map(clean_name, weights), weights.values())
        ]
        return float(torch.stack(errors).max()) if errors else 0.0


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
            shares.append(_summed(missing, world()).norm() / _summed(self._went_in[shard.name].clone(), world()).norm())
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


@dataclass
class Audit:
    error: float
    """On the worst rank."""
    replicas_agree: bool


def distance_from_reference(setup: Setup, model: nn.Module | None = None, steps: int = 6) -> float:
    """Collective. With an exact wire, on the worst rank."""
    return audit_against_reference(setup, model, steps).error


def audit_against_reference(setup: Setup, model: nn.Module | None = None, steps: int = 6) -> Audit:
    model = model or Probe()
    twin, trainee = copy.deepcopy(model), prepare(model, replace(setup, settings=SETTINGS | setup.settings))
    follower, engine = Follower(twin, trainee.optimizer), trainee.optimizer.engine
    with matmul_precision(tf32=False):  # TF32 in the model itself would be off by more than the tolerance.
        for step in range(steps):
            tokens = batch(step, 4 * setup.accumulation * world_size())
            train_step(trainee, tokens)
            follower.follow(follower.model(tokens), setup.settings.get("max_grad_norm"))
    distances = torch.tensor(gather_json(follower.distance(whole_weights(engine))))
    audit = Audit(float(distances.max()), replicas_agree(engine))
    trainee.close()
    return audit


def audit_error_feedback(setup: Setup, steps: int = 6) -> Audit:
    """Collective. The imbalance with the rounded wire and the adaptive refresh that lowrank ships with."""
    twin, trainee = Probe().double(), prepare(Probe(), replace(setup, settings={"rank": 5} | setup.settings))
    engine = trainee.optimizer.engine
    ledger = Ledger(engine)
    with matmul_precision(tf32=False):
        for step in range(steps):
            tokens = batch(step, 4 * setup.accumulation * world_size())
            twin.load_state_dict(whole_weights(engine), strict=False)
            twin.zero_grad()
            twin(tokens).backward()
            ledger.gradients = {name: param.grad for name, param in twin.named_parameters() if param.grad is not None}
            train_step(trainee, tokens)
    audit = Audit(ledger.imbalance(), replicas_agree(engine))
    trainee.close()
    return audit
