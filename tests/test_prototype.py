"""The prototype of the next rule loses no gradient, finds the strong directions, and schedules in integers."""

import pytest
import torch

from benchmarks.harness.panel.eigen.bases import Reflectors, TrackedBasis
from benchmarks.harness.panel.eigen.constants import Constants
from benchmarks.harness.panel.eigen.energies import UNIT, Energies
from benchmarks.harness.panel.eigen.stack import Stack
from benchmarks.harness.panel.eigen.tiles import Tiles


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_reflectors_are_a_rotation_that_begins_with_their_columns():
    columns, identity = torch.randn(2, 24, 4), torch.eye(24).expand(2, -1, -1)
    reflectors = Reflectors(columns)
    basis = reflectors.rotate(identity, 0, back=True)
    torch.testing.assert_close(basis.mT @ basis, identity)
    torch.testing.assert_close(reflectors.rotate(identity, 1), basis)
    assert reflectors.rotate(columns, 0).tril(-1).abs().max() < 1e-5


def test_a_basis_finds_the_strongest_directions_in_their_order_from_signs():
    directions, sizes = torch.linalg.qr(torch.randn(32, 32)).Q, 1 / torch.arange(1.0, 33)[:, None]
    basis = TrackedBasis(nodes=4, count=1, length=32, strong=4, columns_a_turn=2)
    for _ in range(60):
        cores = basis.reflectors.rotate(directions @ (sizes * torch.randn(4, 1, 32, 48)), 0)
        basis.add(cores, torch.ones(1, 48))
        basis.turn(cores.square().mean((0, 3)), pull=0.7, everything=False)
    assert (basis.reflectors.rotate(directions[None], 0)[0].diagonal()[:3].abs() > 0.97).all()


def test_energies_reach_the_mean_over_nodes_although_each_node_rounds_its_own():
    energies, by_node = Energies(nodes=4, count=1, length=16), 1e-9 * (0.5 + torch.rand(4, 1, 16))
    for factor in [1] + 60 * [300]:
        energies.add(factor * by_node)
        energies.exchange(memory=4)
    assert energies.logs.dtype == torch.int64
    assert (energies.logs / UNIT - (300 * by_node.mean(0)).log2()).abs().max() < 0.5


def test_a_tile_is_sent_in_proportion_to_its_weight_in_messages_of_one_size():
    tiles, times = Tiles(count=1, rows=8, columns=64, each_step=2), torch.zeros(8 * 64)
    tiles.weigh(torch.tensor([[30] * 4 + [10] * 4]), torch.ones(1, 64, dtype=torch.int64))
    for _ in range(640):
        places, _ = tiles.take_due()
        assert places.shape == (1, 32)
        times[places[0]] += 1
    torch.testing.assert_close(times.view(8, 64) / 640, tiles.rates()[0], rtol=0.1, atol=0)
    assert times[0] / times[-1] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("is_table", [False, True])
def test_all_gradient_has_arrived_or_is_in_a_residual_while_the_bases_turn(is_table):
    stack, total = Stack((2, 64, 32), 4, is_table, 0.5 * 64 * 32, Constants()), 0
    send_due, arrivals = stack._send_due, []
    stack._send_due = lambda residuals: arrivals.append(stack.rotate(sent := send_due(residuals), back=True)) or sent
    for _ in range(30):
        gradients = 1e-3 * torch.randn(4, 2, 64, 32) * torch.arange(1.0, 33)
        total = total + gradients.mean(0)
        stack.direction(gradients, beta1=0.8)
    missing = total - sum(arrivals) - stack.rotate(stack.residuals.float().mean(0), back=True)
    assert missing.norm() < 0.02 * total.norm() and sum(arrivals).norm() > 0.5 * total.norm()
