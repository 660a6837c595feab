"""What DDP does besides averaging gradients: buffers, ignored parameters, and a second DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_tools.training.probe import SETTINGS, Probe, batch
from tests.layouts import identical
from tests.scripts import gathered, mesh, mine


class Normed(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width)
        self.register_buffer("constant", torch.randn(100_000))
        self.register_buffer("seen", torch.zeros(width * width // 100))

    def forward(self, seed):
        inputs = torch.randn(8, self.first.in_features, generator=torch.Generator().manual_seed(seed))
        self.seen += seed
        return (self.last(self.norm(self.first(inputs + dist.get_rank()))) - inputs).square().mean()


def with_buffers(settings, folder):
    def begin():
        model = DistributedDataParallel(Normed(256))
        return model, fsdp_lowrank.wrap(model, node_size=2, bits=2, **settings)

    def train(model, optimizer, steps):
        for step in steps:
            model(4 * step + dist.get_rank()).backward()
            optimizer.step()

    straight, resumed = begin(), begin()
    train(*straight, range(17))
    fsdp_lowrank.save_checkpoint(folder, straight[1])
    fsdp_lowrank.load_checkpoint(folder, resumed[1])
    stats, before = straight[1].stats, copy.deepcopy(straight[1].stats)
    for each in (straight, resumed):
        train(*each, range(17, 65))
    bits = 8 * (stats.bytes_sent - before.bytes_sent) / 48 / sum(param.numel() for param in straight[0].parameters())
    buffer_bytes = (stats.bytes_by_kind["buffers"] - before.bytes_by_kind["buffers"]) / 48
    assert identical(straight[0].state_dict(), resumed[0].state_dict())
    straight[1].synchronize()
    assert all(torch.equal(buffer, theirs) for buffer in straight[0].buffers() for theirs in gathered(buffer))
    assert straight[0].module.seen[0] == sum(range(0, 4 * 65, 4)) and straight[0].module.norm.num_batches_tracked == 65
    return bits, buffer_bytes


@pytest.mark.parametrize("local_steps", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_buffers_that_change_follow_rank_0_within_the_budget_and_others_never_travel(ranks, tmp_path, local_steps):
    settings = {"local_steps": 2, "wire_bits": 4} if local_steps else {}
    bits, buffer_bytes = ranks(4).run(with_buffers, settings, tmp_path)[0]
    assert bits < 2 * 1.03 and buffer_bytes == 4 * (2 * 256 + 8 + 655) / (local_steps or 1)


def with_an_own_head(folder):
    def trained(make):
        torch.manual_seed(0)
        model = Probe()
        model.own = nn.ParameterList([torch.full([3], float(dist.get_rank()))])
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own.0"])
        optimizer = make(ddp := DistributedDataParallel(model))
        for step in range(4):
            (ddp(mine(step)) + (model.own[0] - 2 * dist.get_rank()).square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    adam = {key: SETTINGS[key] for key in ("lr", "eps", "weight_decay")}
    stock, _ = trained(lambda ddp: torch.optim.AdamW(ddp.parameters(), **adam))
    model, optimizer = trained(lambda ddp: fsdp_lowrank.wrap(ddp, dense=["*"], node_size=2, **SETTINGS))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=2e-5, rtol=0)
    fsdp_lowrank.save_checkpoint(folder, optimizer)
    before = copy.deepcopy([model.own[0].data, optimizer.state[model.own[0]]["exp_avg"]])
    model.own[0].data.zero_(), optimizer.state.clear()
    fsdp_lowrank.load_checkpoint(folder, optimizer)
    assert identical(before, [model.own[0].data, optimizer.state[model.own[0]]["exp_avg"]])


def test_a_parameter_that_ddp_ignores_is_each_ranks_own_and_is_saved(ranks, tmp_path):
    ranks(4).run(with_an_own_head, tmp_path)


def ignored_by_fsdp():
    model = Probe()
    bias = model.blocks[0].up.bias
    fully_shard(model, mesh=mesh(2, 2), ignored_params={bias})
    optimizer, before = fsdp_lowrank.wrap(model, **SETTINGS), bias.detach().clone()
    model(mine(0)).backward()
    optimizer.step()
    torch.testing.assert_close(bias, before * (1 - 0.001) - 0.01 * bias.grad / (bias.grad.abs() + 1e-4))


def test_so_is_one_that_fully_shard_ignores(ranks):
    ranks(4).run(ignored_by_fsdp)


def beside_a_second_ddp():
    system = nn.ModuleList(DistributedDataParallel(Probe(seed=seed)) for seed in range(2))
    optimizers = [fsdp_lowrank.wrap(system, system[0].parameters()), torch.optim.SGD(system[1].parameters(), lr=0.5)]
    for step in range(3):
        sum(network(mine(step)) for network in system).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return all(torch.equal(*gathered(param.detach())) for param in system.parameters())


def test_a_ddp_with_none_of_our_parameters_goes_on_averaging(ranks):
    assert all(ranks(2).run(beside_a_second_ddp))


def refusals():
    with fsdp_lowrank.enable(), pytest.raises(LowRankError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(Probe().parameters(), torch.optim.AdamW)
    with pytest.raises(LowRankError, match="weight is complex"):
        fsdp_lowrank.wrap(nn.Linear(3, 3, dtype=torch.cfloat))


def test_what_cannot_be_replaced_is_refused_by_name(ranks):
    ranks(2).run(refusals)


@pytest.mark.slow
def test_a_compiled_function_may_call_the_step():
    def trained(compile):
        optimizer = fsdp_lowrank.wrap(model := Probe(), **SETTINGS)
        update = compile(lambda: optimizer.step())
        for step in range(3):
            model(batch(step, 4)).backward()
            update()
        return model.state_dict()

    assert identical(trained(lambda function: torch.compile(function, backend="aot_eager")), trained(lambda each: each))
