"""With local steps, a script's optimizer stays its own, and gets the gradients that it would have had."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_tools.training.probe import Probe, batch
from tests.scripts import gathered, mine

from .common import is_same_everywhere


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.unused = nn.Embedding(101, 8, sparse=True), nn.Linear(8, 101), nn.Linear(2, 2)

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.table(tokens.flatten())), (tokens.flatten() + 1) % 101)


class Counting(torch.optim.AdamW):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        return super().step(closure)


def like_a_dense_run_of_the_node(way):
    """Until the first sync lands, a node is a dense run on its own data."""

    def begin(model):
        dense = [*model.head.parameters(), *model.unused.parameters()]
        optimizers = [
            Counting(dense, lr=0.1, amsgrad=True, fused=way == "fused"),
            torch.optim.SparseAdam([model.table.weight]),
        ]
        optimizers[1].register_step_pre_hook(lambda *_: layouts.append(model.table.weight.grad.layout))
        return optimizers

    def train(model, optimizers, tokens):
        scaler = torch.amp.GradScaler("cpu", enabled=way in ("scaler", "fused"))
        for step in range(3):
            closure = lambda step=step: scaler.scale(model(tokens(step))).backward()  # noqa: E731
            optimizers[0].step(closure) if way == "closure" else (closure(), scaler.step(optimizers[0]))
            scaler.step(optimizers[1])
            scaler.update()
            model.zero_grad()

    layouts, node, stock = [], dist.get_rank() // 2, Sparse()
    stock_optimizers = begin(stock)
    train(stock, stock_optimizers, lambda step: batch(step, 24).chunk(2)[node])
    with fsdp_lowrank.enable(local_steps=4, sync_delay=4, node_size=2):
        model = DistributedDataParallel(Sparse())
        optimizers = begin(model.module)
        train(model, optimizers, mine)
    assert type(optimizers[0]) is Counting and optimizers[0].steps == optimizers[0].stats.steps == 3
    assert layouts == [torch.sparse_coo] * 6
    torch.testing.assert_close(dict(model.module.named_parameters()), dict(stock.named_parameters()))
    torch.testing.assert_close(list(optimizers[0].state.values()), list(stock_optimizers[0].state.values()))
    optimizers[1].synchronize()
    assert is_same_everywhere(model.state_dict())


@pytest.mark.parametrize("way", ["plain", "closure", "scaler", "fused"])
def test_it_steps_as_it_is_on_the_nodes_mean_sparse_gradients_too(ranks, way):
    ranks(4).run(like_a_dense_run_of_the_node, way)


def test_a_stock_checkpoint_and_ours_load_into_each_other():
    """Its moments carry over both ways. Once the stock one has stepped, lowrank's part of its state is out of date."""

    def run(steps, saved=None):
        model = Probe()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for holder, state in zip((model, optimizer), saved or ()):
            holder.load_state_dict(state)
        for step in steps:
            model(batch(step, 4)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()])

    saved = None
    for first in range(0, 8, 2):
        with fsdp_lowrank.enable(local_steps=8, sync_delay=8) if first % 4 else torch.enable_grad():
            saved = run(range(first, first + 2), saved)
    torch.testing.assert_close(saved[0], run(range(8))[0])


def saved_by_hand():
    optimizer = fsdp_lowrank.wrap(model := DistributedDataParallel(Probe()), local_steps=3)
    model(mine(0)).backward()
    optimizer.step()
    with optimizer.shared_weights():
        assert torch.equal(*gathered(model.module.state_dict()["head.weight"]))
    with pytest.warns(UserWarning, match=r"optimizer\.synchronize\(\)") as caught:
        model.module.state_dict(), model.state_dict()
    return len(caught)


def test_a_save_by_hand_gets_one_message(ranks):
    assert ranks(2).run(saved_by_hand) == [1, 1]
