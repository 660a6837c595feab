"""Holds any back end, on any device, to the plain reference and to the balance of its error feedback."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from lowrank_core.comm import buckets
from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import world_size
from lowrank_core.devices import matmul_precision
from lowrank_core.patches import Patches
from lowrank_core.planning import chunks

from .backends import Setup, prepare
from .cores_audit import Follower, Ledger
from .eigen_audit import EigenFollower, EigenLedger
from .probe import SETTINGS, Probe, batch, train_step
from .whole_state import Twin, replicas_agree, whole_weights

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


def follower_of(model: nn.Module, optimizer: Any) -> Twin:
    """Collective. `model` has the optimizer's first weights, and follows the reference of its rule."""
    return (EigenFollower if optimizer.settings.rule == "eigen" else Follower)(model, optimizer)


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
    follower, engine = follower_of(twin, trainee.optimizer), trainee.optimizer.engine
    with matmul_precision(tf32=False):  # TF32 in the model itself would be off by more than the tolerance.
        for step in range(steps):
            tokens = batch(step, 4 * setup.accumulation * world_size())
            train_step(trainee, tokens)
            follower.follow_batch(tokens)
    distances = torch.tensor(gather_json(follower.distance(whole_weights(engine))))
    audit = Audit(float(distances.max()), replicas_agree(engine))
    trainee.close()
    return audit


def audit_error_feedback(setup: Setup, steps: int = 6) -> Audit:
    """Collective. The imbalance with the rounded wire and the adaptive refresh that lowrank ships with."""
    twin, trainee = Probe().double(), prepare(Probe(), replace(setup, settings={"rank": 5} | setup.settings))
    engine = trainee.optimizer.engine
    ledger = EigenLedger(engine) if engine.settings.rule == "eigen" else Ledger(engine)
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
