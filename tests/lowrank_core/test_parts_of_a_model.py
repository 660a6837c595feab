"""Ranks that hold different parameters, as the stages of a pipeline do, each train with their own counterparts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lowrank_core import LowRankError
from lowrank_core.comm.topology import from_nodes, from_parts
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.optimizer import LowRankOptimizer

STAGES = [[[0], [2]], [[1], [3]]]


def stage(index, width=32):
    torch.manual_seed(index)
    return nn.Sequential(nn.Linear(32, width), *(nn.Linear(width, width, bias=False) for _ in range(2 * index)))


def train(model, topology, node, settings):
    groups = [{"params": list(layer.parameters())} for layer in model]
    optimizer = LowRankOptimizer(groups, lr=0.01, **settings)
    optimizer.bind(model, lambda trained: unsharded_layout(model, trained, topology()))
    for step in range(9):
        optimizer.zero_grad()
        model(torch.randn(8, 32, generator=torch.Generator().manual_seed(2 * step + node))).square().mean().backward()
        optimizer.step()
    optimizer.detach()
    return [param.detach() for param in model.parameters()]


def side_by_side(settings):
    node, index = divmod(dist.get_rank(), 2)
    return train(stage(index), lambda: from_parts(STAGES), node, settings)


def alone(index, settings):
    return train(stage(index), lambda: from_nodes([[0], [1]]), dist.get_rank(), settings)


@pytest.mark.parametrize("settings", [{"rank": 4, "compress": ["weight"]}, {"local_steps": 3}], ids=str)
@pytest.mark.slow
def test_each_stage_ends_as_it_would_in_a_job_of_its_own(ranks, settings):
    together = ranks(4).run(side_by_side, settings)
    for index in (0, 1):
        for node, weights in enumerate(ranks(2).run(alone, index, settings)):
            torch.testing.assert_close(together[2 * node + index], weights, rtol=0, atol=0)


def one_stage_differs():
    model = stage(dist.get_rank() % 2, width=16 if dist.get_rank() == 3 else 32)
    with pytest.raises(LowRankError, match=r"parameter 0\.bias: rank 1 has .* and rank 3 has"):
        train(model, lambda: from_parts(STAGES), 0, {})


def test_the_holders_of_one_stage_must_still_agree(ranks):
    ranks(4).run(one_stage_differs)
