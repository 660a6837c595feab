"""The layouts that tests run over, and what they share."""

from unittest import mock

import pytest
import torch

from lowrank_tools.training.backends import BACKENDS, Setup, prepare
from lowrank_tools.training.probe import SETTINGS, Probe, batch, train_step


def cases(*worlds, backends=BACKENDS):
    """Parametrize `backend`, `world` and `node_size`. A world is "3", or "2x2" for two nodes of two ranks."""
    params = []
    for name in worlds:
        nodes, _, size = name.partition("x")
        for backend in backends:
            if _is_worth_running(backend, name, worlds, backends):
                tier = () if f"{backend}-{name}" in QUICK else pytest.mark.slow
                values = backend, int(nodes) * int(size or 1), int(size or 1)
                params.append(pytest.param(*values, id=f"{backend}-{name}", marks=tier))
    return pytest.mark.parametrize(("backend", "world", "node_size"), params)


def _is_worth_running(backend, world, worlds, backends):
    if backend not in DISTINCT:
        return world == {"zero0": "2", "zero1": "2x2"}[backend]
    if world == "3x2" and len(backends) > 1:
        return backend in ("zero3", "fsdp2")
    if world in ("2", "3") and {"2", "3"} <= set(worlds):  # Three ranks cut shards unevenly.
        return (world == "3") == (backend in ("zero3", "fsdp2", "fsdp1"))
    return True


DISTINCT = ("zero2", "zero3", "fsdp2", "fsdp1", "ddp")
"""ZeRO stages 0 and 1 share nearly all their code with stage 2, so `cases` gives each one world."""
QUICK = ("zero2-2", "fsdp2-2x2")


def probe(backend, node_size=1, model=None, dtype="fp32", accumulation=1, config=None, **settings):
    """A trainee for the probe model. A setting of None takes the package's default."""
    setup = Setup(backend, SETTINGS | {"node_size": node_size} | settings, False, dtype, accumulation, config or {})
    return prepare(model or Probe(), setup)


def train(trainee, steps):
    return [train_step(trainee, batch(step, 24)) for step in steps]


def link_hops(trainee):
    """A block that records what this rank swaps with other nodes."""
    counterparts = trainee.optimizer.engine.layout.topology.counterparts
    return mock.patch.object(counterparts, "swap", wraps=counterparts.swap)


def everything(trainee):
    """Copies of all that this rank keeps from step to step."""
    engine = trainee.optimizer.engine
    tensors = [*engine.residuals().values(), *(shard.weight() for shard in engine.shards)]
    return [
        tensor.clone()
        for tensor in (*tensors, *engine.masters.remainders.values(), *engine.strategy.replicated_state())
    ]


def identical(first, second):
    first, second = (list(x.values()) if isinstance(x, dict) else x for x in (first, second))
    return len(first) == len(second) > 0 and all(map(torch.equal, first, second))


def with_frozen_as_buffers(probe):
    """The panel's contestants train every parameter."""
    for block in probe.blocks:
        frozen = block.frozen.data
        del block.frozen
        block.register_buffer("frozen", frozen)
    return probe
