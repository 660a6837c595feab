"""Trainees with local steps, and the plain simulation that they are held to."""

import json

import torch
import torch.distributed as dist

from benchmarks.harness.panel.contestant import Run
from benchmarks.harness.panel.local_steps import LocalSteps
from benchmarks.harness.panel.wire import bits_a_number
from benchmarks.harness.panel.workload import Workload
from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.replicas import checksum
from lowrank_core.planning.syncs import LAST_AVERAGE_BITS
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch
from lowrank_tools.training.whole_state import whole_weights
from tests.layouts import with_frozen_as_buffers

ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "betas": (0.9, 0.95)}
LOCAL = {"local_steps": 3, "sync_delay": 2, "max_grad_norm": 1.0, "outer_lr": 0.8, "outer_momentum": 0.6}


def local(backend, node_size=1, model=None, dtype="fp32", config=None, accumulation=1, **settings):
    settings = ADAM | LOCAL | {"node_size": node_size} | settings
    return prepare(model or Probe(), Setup(backend, settings, False, dtype, accumulation, config or {}))


def own(trainee):
    return whole_weights(trainee.optimizer.engine)


def shared(trainee):
    with trainee.optimizer.shared_weights():
        return own(trainee)


def is_same_everywhere(weights):
    return len({tuple(sums) for sums in gather_json([int(checksum(each)) for each in weights.values()])}) == 1


def simulate(steps, nodes, rule, bits, wire_bits, ends):
    """In fp64, with a budget of `bits`. Returns the shared weights, and this rank's node's own."""
    model = with_frozen_as_buffers(Probe().double())
    hidden = [param for name, param in model.named_parameters() if param.ndim > 1 and "blocks" in name]
    rest = [param for param in model.parameters() if param not in set(hidden)]
    options = LOCAL | {"wire_bits": wire_bits}
    workload = Workload("", 0, "", 0, steps if ends else 10**9, 0)
    budget = bits + bits_a_number(LAST_AVERAGE_BITS) / workload.steps
    momenta = {"muon_momentum": 0.8, "outer_momentum": 0.6, "outer_lr": 0.8}
    run = Run(workload, "", 0, 0, None, rule, budget, settings=json.dumps(options), nodes=nodes, bf16=False, **momenta)
    simulation = LocalSteps(model, [ADAM | {"params": hidden}, ADAM | {"params": rest}], run)
    for step in range(steps):
        simulation.train_step(model, batch(step, 24))
    node = dist.get_rank() * nodes // dist.get_world_size()
    return simulation.shared, {name: weights[node] for name, weights in simulation.weights.items()}


def distance(weights, expected):
    """The largest difference of any tensor, relative to how far that has moved."""
    start = {name: param.detach().flatten() for name, param in Probe().named_parameters()}
    moved = {name: (expected[name].flatten() - start[name]).norm() for name in weights}
    errors = [(weights[name].flatten() - expected[name].flatten()).norm() / moved[name] for name in weights]
    return float(torch.stack(errors).max())
