"""Tensor parallelism inside a node, under FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fsdp_lowrank
from lowrank_tools.training.audit import TOLERANCE
from lowrank_tools.training.cores_audit import Follower
from lowrank_tools.training.probe import Probe, batch
from tests.backends.test_checkpoints import load_distributed, save_distributed
from tests.scripts import Script, mesh


def untied(seed=0):
    """Rows that do not divide evenly, and parameters that tensor parallelism leaves alone."""
    model = Probe(vocabulary=102, width=36, seed=seed)
    model.embedding.weight = nn.Parameter(model.head.weight.detach().clone())
    return model


class Parallel(Script):
    def __init__(self, shape, seed=0, **settings):
        super().__init__("tp", untied(seed))
        whole = mesh(*shape)
        plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        plan |= {"embedding": RowwiseParallel(input_layouts=Replicate())}
        parallelize_module(self.module, whole["tp"], plan | {"head": ColwiseParallel(output_layouts=Replicate())})
        for each in (*self.module.blocks, self.module):
            fully_shard(each, mesh=whole["shard"] if shape[0] == 1 else whole["replicate", "shard"])
        self._tp = shape[2]
        self.with_lowrank(node_size=None, **settings)

    def backward(self, step):
        tokens = batch(step, 24).chunk(dist.get_world_size() // self._tp)[dist.get_rank() // self._tp]
        self.model(tokens).backward()


def distance(shape, rule):
    script = Parallel(shape, rule=rule, max_grad_norm=0.5)
    follower = Follower(untied(), script.optimizer)
    for step in range(5):
        script.train([step])
        exact = follower.follow(follower.model(batch(step, 24)), 0.5)
        assert script.optimizer.stats.grad_norm == pytest.approx(exact, rel=0.1)
    assert script.optimizer.engine.layout.topology.nodes == shape[0]
    return follower.distance(script.weights())


@pytest.mark.parametrize(
    ("shape", "rule"),
    [
        ((2, 1, 2), "adam"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [((1, 2, 2), "muon"), ((2, 2, 2), "adam")]),
    ],
    ids=str,
)
def test_it_follows_the_reference(ranks, shape, rule):
    assert max(ranks(shape[0] * shape[1] * shape[2]).run(distance, shape, rule)) < TOLERANCE


def with_and_without(shape, rule, folder):
    parallel = Parallel(shape, rule=rule)
    parallel.train(range(3))
    fsdp_lowrank.save_checkpoint(folder / "own", parallel.optimizer)
    save_distributed(parallel, folder / "distributed")
    others = [Script(kind, untied(1)).with_lowrank(rule=rule) for kind in ("ddp", "hybrid")]
    others.append(Parallel(shape, seed=1, rule=rule))
    fsdp_lowrank.load_checkpoint(folder / "own", others[0].optimizer)
    load_distributed(others[1], folder / "distributed")
    fsdp_lowrank.save_checkpoint(folder / "back", others[1].optimizer)
    fsdp_lowrank.load_checkpoint(folder / "back", others[2].optimizer)
    for script in (parallel, *others):
        script.train(range(3, 6))
        torch.testing.assert_close(script.weights(), parallel.weights(), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "rule"), [((2, 1, 2), "eigen"), ((1, 2, 2), "adam")], ids=str)
def test_its_checkpoints_load_without_it_and_back(ranks, tmp_path, shape, rule):
    """The others have two nodes. The eigen rule measures each node's gradient, so on one it takes other steps."""
    ranks(4).run(with_and_without, shape, rule, tmp_path)


def eigen_with_and_without():
    eigen = {"rule": "eigen", "rank": 11, "max_grad_norm": 1e3}
    parallel, plain = Parallel((2, 1, 2), **eigen), Script("hybrid", untied()).with_lowrank(**eigen)
    for script in (parallel, plain):
        script.train(range(5))
    torch.testing.assert_close(parallel.weights(), plain.weights(), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_the_eigen_rule_gives_the_same_weights_with_it(ranks):
    ranks(4).run(eigen_with_and_without)


def local_steps_with_and_without():
    local = {"rank": None, "refresh_every": None, "local_steps": 3, "compression": 8, "max_grad_norm": 0.5}
    parallel, plain = Parallel((2, 1, 2), **local), Script("hybrid", untied()).with_lowrank(**local)
    for script in (parallel, plain):
        script.train(range(7))
        script.optimizer.synchronize()
    torch.testing.assert_close(parallel.weights(), plain.weights(), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_local_steps_give_the_same_weights_with_it(ranks):
    ranks(4).run(local_steps_with_and_without)
