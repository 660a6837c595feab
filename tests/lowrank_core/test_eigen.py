"""The eigen rule on its one-bit wire: what it keeps, what it finds, and what it costs."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.harness.panel.threaded_nodes import ThreadedNodes, plan_for
from lowrank_core.codecs import levels
from lowrank_core.method.eigen import energies, frame, tiles
from lowrank_core.method.eigen.slab import Stack
from lowrank_core.planning.budget import make_plan
from lowrank_core.settings import read_settings
from lowrank_tools.planner import measured
from lowrank_tools.planner.shapes import describe_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_nodes(layer, nodes, **settings):
    settings = read_settings({"rule": "eigen", "weight_decay": 0.0} | settings)
    return ThreadedNodes(nn.Sequential(layer), [{"params": [layer.weight]}], settings, nodes)


def state_of(engine):
    return engine.strategy.matrices[0].state


def plain(state, cores):
    """Return (1, rows, columns) in the frames of `state` as a plain matrix."""
    cores = cores.float().clone()
    left, right = state["left_basis"], state["right_basis"]
    frame.out_of_frame(cores, left)
    frame.out_of_frame(cores.mT, right)
    return cores[0, left.shape[2] :, right.shape[2] :]


def test_signs_keep_a_blocks_size_and_tell_zero_from_not_finite():
    blocks = torch.randn(31, 64) * 2.0 ** torch.arange(-15, 16)[:, None]
    data = levels.encode(blocks, 1)
    expected = 1.1 * blocks.abs().mean(1, keepdim=True) * blocks.sign()
    assert data.shape == (31, levels.block_bytes(1)) == (31, 9)
    torch.testing.assert_close(levels.decode(data, 1, torch.float32), expected, rtol=0.07, atol=0)
    assert torch.equal(levels.decode(data, 1, torch.bfloat16).float(), levels.decode(data, 1, torch.float32))
    odd = torch.tensor([0.0, 1e-30, 1e30, torch.inf, torch.nan])[:, None].expand(5, 64)
    zero, tiny, huge, *others = levels.decode(levels.encode(odd, 1), 1, torch.float32)
    assert not zero.any() and not tiny.any() and 2**15 < huge.min() < 2**16 and torch.stack(others).isnan().all()


def test_a_tile_is_sent_in_proportion_to_the_root_of_its_variance():
    both, waits, times = (torch.tensor([[9.0] * 4 + [1.0] * 4]), torch.ones(1, 64)), torch.zeros(1, 2, 16), 0
    for _ in range(640):
        tiles.Due(waits, both, (0.5, 0.5), count=1).count_step(waits)
        assert (waits == 0).sum() == 1
        times = times + (waits == 0)
    assert times[0, 0] / times[0, 1] == pytest.approx(16 * [3], rel=0.1)
    torch.testing.assert_close((640 / times - 1) / 2, tiles.mean_waits(both, (0.5, 0.5), 1), rtol=0.1, atol=0)


def test_the_mean_of_energies_does_not_depend_on_their_order():
    energy = torch.randn(1, 5000).mul(4).exp()
    means = {float(energies.exact_mean(energy[:, torch.randperm(5000)])) for _ in range(20)}
    assert len(means) == 1 and means.pop() == pytest.approx(float(energy.double().mean()), rel=1e-5)


@pytest.mark.parametrize(
    ("nodes", "kind"), [(2, nn.Linear), (4, nn.Embedding), pytest.param(18, nn.Linear, marks=pytest.mark.slow)]
)
def test_all_gradient_has_arrived_or_is_in_a_residual_that_stays_bounded(nodes, kind):
    """Eighteen nodes average in two stages."""
    layer, arrivals, stock = kind(64, 32), [], Stack._direction
    threads, total, sizes = on_nodes(layer, nodes, rank=8), 0, []
    first = state_of(threads.engines[0])

    def recording(stack, arrived, *more):
        if stack._state["right_basis"].data_ptr() == first["right_basis"].data_ptr():
            arrivals.append(plain(first, arrived))
        return stock(stack, arrived, *more)

    with mock.patch.object(Stack, "_direction", recording):
        for _ in range(20):
            gradients = 1e-3 * torch.randn(nodes, *layer.weight.shape) * torch.arange(1.0, layer.weight.shape[1] + 1)
            total = total + gradients.mean(0)
            threads.step({layer.weight: gradients.clone()})
            residuals = torch.stack([plain(first, state_of(engine)["residual"]) for engine in threads.engines])
            sizes.append(residuals.norm() / gradients.norm())
    assert (total - sum(arrivals) - residuals.mean(0)).norm() < 0.02 * total.norm()
    assert sum(arrivals).norm() > 0.5 * total.norm() and sizes[-1] < 1.2 * sizes[12]


def test_bases_find_the_strongest_directions_in_their_order_from_signs():
    layer, directions = nn.Linear(48, 32, bias=False), torch.linalg.qr(torch.randn(32, 32)).Q
    threads = on_nodes(layer, 3)
    for _ in range(80):
        threads.step({layer.weight: 1e-4 * directions @ (torch.randn(3, 32, 48) / torch.arange(1.0, 33)[:, None])})
    found = state_of(threads.engines[0])["left_basis"][0]
    assert ((found.T @ directions).diagonal()[:3].abs() > 0.95).all()


@pytest.mark.parametrize("make", [partial(nn.Embedding, 80, 32), partial(nn.Linear, 32, 80, bias=False)])
@pytest.mark.parametrize("late_step", [10, 11])
def test_a_row_that_never_had_a_gradient_stays_put_and_one_that_comes_late_is_trained(make, late_step):
    table = make()
    threads, start, late = on_nodes(table, 3), table.weight.detach().clone(), torch.randn(32)
    for step in range(20):
        gradients = torch.zeros(3, 80, 32)
        gradients[:, :41] = torch.randn(3, 41, 32)
        gradients[2, 41] = (step == late_step) * late
        threads.step({table.weight: gradients})
    assert torch.equal(table.weight[42:], start[42:])
    assert torch.cosine_similarity(start[41] - table.weight[41], late, 0) > 0.5


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_a_later_step_has_one_size_at_any_scale_of_the_gradient_and_fades_without_one(size):
    layer, lengths = nn.Linear(64, 32, bias=False), []
    threads = on_nodes(layer, 1, lr=1e-3, eps=1e-12)
    for step in range(110):
        before = layer.weight.detach().clone()
        threads.step({layer.weight: size * torch.randn(1, 32, 64) * (5 <= step < 41)})
        lengths.append(float((layer.weight.detach() - before).square().mean().sqrt()) / 1e-3)
    assert lengths[:5] == 5 * [0] and lengths[-1] < 0.05
    assert lengths[31:41] == pytest.approx(10 * [threads.engines[0].plan.matrices["0.weight"].step_scale], rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "sign", "factors"),
    [
        (nn.Linear, 1, [3, 2, 1]),
        (nn.Embedding, 1, [3, 2.55, 2.1]),
        (nn.Linear, -1, [1] * 3),
        (nn.Embedding, -1, [1] * 3),
    ],
)
def test_a_step_is_longer_only_while_the_gradient_keeps_its_direction_and_less_so_later(kind, sign, factors):
    layer, gradient, lengths = kind(64, 64), torch.randn(1, 64, 64), []
    threads = on_nodes(layer, 1, lr=1e-3, wire_bits=8, bits=12)
    usual = 1e-3 * threads.engines[0].plan.matrices["0.weight"].step_scale
    for step in range(36):
        before = layer.weight.detach().clone()
        threads.step({layer.weight: sign**step * gradient})
        lengths.append(float((layer.weight.detach() - before).square().mean().sqrt()) / usual)
    assert lengths[11::12] == pytest.approx(factors, rel=1e-3)


@pytest.mark.parametrize("bits", [None, 0.32, 0.05])
def test_7b_meets_its_budget_with_at_most_seven_bytes_of_state_a_parameter(bits):
    shape = describe_model("7b")
    plan = make_plan(shape.parameters, read_settings({"rule": "eigen", "bits": bits}), 2)
    assert 0.98 < 8 * plan.average_bytes / shape.numel / (bits or 32 / 30) <= 1
    assert sum(sum(matrix.state_bytes(rounds=True).values()) for matrix in plan.matrices.values()) < 7 * shape.numel


def test_the_planned_state_and_bytes_are_the_engines():
    layer = nn.Linear(200, 120, bias=False)
    threads = on_nodes(layer, 2)
    engine, sent = threads.engines[0], []
    for _ in range(8):
        threads.step({layer.weight: torch.randn(2, 120, 200)})
        sent.append(engine.stats.bytes_by_kind["cores"] + engine.stats.bytes_by_kind["refresh"])
    plan = engine.plan.matrices["0.weight"]
    assert {name: field.nbytes for name, field in state_of(engine).items()} == plan.state_bytes(rounds=True)
    assert (sent[-1] - sent[1]) / 6 == plan.average_bytes


def test_the_planner_quotes_its_losses_for_no_other_rule():
    for bits in torch.linspace(0.1, 2, 200).tolist():
        quoted = [measured.nearest(rule, None, 4, bits).rule for rule in ("adam", "muon", "eigen")]
        assert quoted == ["adam", "muon", "eigen"]


@pytest.mark.parametrize("rule", ["adam", "muon", "eigen"])
@pytest.mark.parametrize("bits", [0.32, 1.06])
def test_the_planner_counts_the_tokens_of_the_measurement_that_it_quotes_without_a_lead_over_adamw(rule, bits):
    quoted, best = measured.nearest(rule, None, 4, bits), measured.nearest(rule, None, 4, 1.06)
    expected = (1 + quoted.tokens) / min(1, 1 + best.tokens)
    assert measured.tokens_needed(rule, None, 4, quoted.bits) == pytest.approx(expected)


@pytest.mark.parametrize("is_tied", [False, True])
def test_only_an_input_embedding_that_is_no_head_takes_the_longer_step(is_tied):
    model = nn.ModuleDict({"tokens": nn.Embedding(96, 32), "places": nn.Embedding(64, 32), "head": nn.Linear(32, 96)})
    if is_tied:
        model.head.weight = model.tokens.weight
    plan = plan_for(model, read_settings({"embedding_scale": 1.0, "bits": 8}))
    scales = {name: matrix.step_scale for name, matrix in plan.matrices.items()}
    assert scales["tokens.weight"] == (0.37 if is_tied else 0.83)
    assert scales["places.weight"] == scales.get("head.weight", 0.37) == 0.37
