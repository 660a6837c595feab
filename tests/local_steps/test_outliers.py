"""The guard against outliers takes no honest node's work away, and lets no faulty node's through."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdp_lowrank
from lowrank_core.method.adam import adam_direction
from lowrank_core.method.outliers import find_outliers, longest_adam_step

from .common import is_same_everywhere


@pytest.mark.parametrize(
    ("norms", "limits", "outliers"),
    [
        ([1e-9, 1], [5, 5], []),
        ([0, 0, 1], [0, 0, 5], []),
        ([1, 1000], [5, 5], [1]),
        ([0, 1000, 1000], [0, 5, 5], [1, 2]),
        ([900, 1000], [5, 5], []),
        ([2e15, 1, float("nan")], [1e15] * 3, [0, 2]),
    ],
    ids=["unused expert", "idle nodes", "one fault", "two faults", "an edit on all nodes", "not finite"],
)
def test_an_outlier_is_beyond_its_own_limit(norms, limits, outliers):
    assert find_outliers(norms, limits) == outliers


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.5, 0.99), (0.0, 0.9)])
def test_adams_bound_holds_and_the_worst_gradients_come_near_it(betas):
    """Gradients that grow by beta2 / beta1 a step are the worst. The other columns grow at other rates."""
    rates = torch.linspace(1, 2 * betas[1] / max(betas[0], 0.01), 400, dtype=torch.float64)
    first, second, longest = torch.zeros_like(rates), torch.zeros_like(rates), 0.0
    for first_step in (1, 10**5):
        for index in range(60):
            direction = adam_direction(rates**index, first, second, first_step + index, betas, 0.0, nesterov=False)
            longest = max(longest, float(direction.max()))
        first.zero_(), second.zero_()
    assert 0.95 * longest_adam_step(betas) < longest <= 1.0001 * longest_adam_step(betas)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, seed, used=range(4)):
        inputs = torch.randn(16, 64, generator=torch.Generator().manual_seed(seed))
        return sum((self.experts[index](inputs) - inputs).square().mean() for index in used)

    def copies(self):
        return [expert.weight.detach().clone() for expert in self.experts]


def train(model, optimizer, steps, used=lambda step: range(4), rate=lambda step: 0.01):
    for step in steps:
        optimizer.param_groups[0]["lr"] = rate(step)
        if experts := used(step):
            model(100 * step + dist.get_rank(), experts).backward()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "optimizer.step.. found no gradient")
            optimizer.step()


def differ_honestly(how):
    model, is_first = Experts(), dist.get_rank() == 0
    optimizer = fsdp_lowrank.wrap(model, local_steps=4, outer_lr=0.8, outer_momentum=0.6)
    loops = {
        "an expert on one node": {"used": lambda step: range(4 if is_first else 2)},
        "the others are idle": {"used": lambda step: range(4 if is_first or step < 6 else 0)},
        "the others warm up": {"rate": lambda step: 0.01 if is_first else 1e-6 * step},
    }
    train(model, optimizer, range(80), **loops[how])
    optimizer.synchronize()
    return optimizer.stats.rejected_syncs, (model(10**6, [3]) / Experts()(10**6, [3])).item()


@pytest.mark.parametrize("how", ["an expert on one node", "the others are idle", "the others warm up"])
@pytest.mark.parametrize("nodes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_node_that_works_alone_keeps_its_work(ranks, nodes, how):
    for rejected, loss_left in ranks(nodes).run(differ_honestly, how):
        assert rejected == 0 and loss_left < 0.3


def draw_a_run(seed):
    """Without the acquittal, so that the limits alone decide."""
    shared, own, model = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}"), Experts()
    with torch.no_grad():
        model.to(shared.choice([torch.float32, torch.bfloat16])).experts[0].weight.mul_(shared.choice([1, 1000]))
    settings = {"local_steps": shared.choice([1, 3, 7]), "weight_decay": shared.choice([0, 1])}
    settings |= {"rule": shared.choice(["adam", "muon"]), "compression": shared.choice([None, 150])}
    optimizer = fsdp_lowrank.wrap(model, betas=shared.choice([(0.9, 0.999), (0.5, 0.9), (0.9, 0.5)]), **settings)
    beyond, rates = [], [own.choice([0, 1e-9, 1e-4, 0.03]) for _ in range(4)]
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for step in range(40):
            train(model, optimizer, [step], lambda _: own.sample(range(4), own.randrange(4)), lambda s: rates[s // 10])
            norms, limits, *_ = optimizer.engine.strategy.syncs.in_flight[-1].outcome
            beyond += [(step, norm, limit) for norm, limit in zip(norms, limits) if norm > limit]
    return beyond


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_no_honest_delta_is_beyond_its_limit(ranks, seed):
    assert ranks(3).run(draw_a_run, seed) == [[]] * 3


def with_a_thousandfold_delta(rule, resumes):
    """The first step's sync is that of the first expert."""
    model = Experts()
    optimizer = fsdp_lowrank.wrap(model, local_steps=4, sync_delay=1, rule=rule)
    train(model, optimizer, range(12))
    with optimizer.shared_weights():
        shared_before = model.copies()
    if dist.get_rank() == 1:
        model.experts[0].weight.detach().lerp_(shared_before[0], -999.0)
    if resumes:
        state, optimizer = optimizer.state_dict(), None
        model = Experts()
        optimizer = fsdp_lowrank.wrap(model, local_steps=4, sync_delay=1, rule=rule)
        optimizer.load_state_dict(state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, range(12, 14))
    own = model.copies()
    with optimizer.shared_weights():
        shared = model.copies()
    assert optimizer.stats.rejected_syncs == 1 and torch.equal(shared[0], shared_before[0])
    return list(map(torch.equal, own, shared)), sum("experts.0.weight" in str(each.message) for each in caught)


@pytest.mark.parametrize(("rule", "resumes"), [("adam", False), ("muon", False), ("adam", True)])
def test_a_thousandfold_delta_is_dropped_and_only_in_its_part(ranks, rule, resumes):
    healthy, faulty = ranks(2).run(with_a_thousandfold_delta, rule, resumes)
    assert healthy == ([False] * 4, 0) and faulty == ([True, False, False, False], 1)


def edit_on_every_node():
    model = Experts()
    optimizer = fsdp_lowrank.wrap(model, local_steps=4, outer_lr=1.0, outer_momentum=0.0, wire_bits=16)
    train(model, optimizer, range(6), rate=lambda step: 1e-4)
    nn.init.constant_(model.experts[1].weight, 3.0)
    train(model, optimizer, range(6, 16), rate=lambda step: 1e-4)
    optimizer.synchronize()
    assert is_same_everywhere(model.state_dict())
    return optimizer.stats.rejected_syncs, model.experts[1].weight.mean().item()


def test_weights_that_the_script_sets_on_every_node_are_no_outlier(ranks):
    assert ranks(2).run(edit_on_every_node) == [(0, pytest.approx(3, abs=0.01))] * 2
