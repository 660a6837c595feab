"""Bytes between nodes, by the kernel's counters."""

import pytest

from benchmarks.local_steps import LOCAL, over_budget
from benchmarks.traffic import Traffic, measure
from lowrank_tools.planner.estimate import sent_bytes
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.training.backends import Setup
from tests.layouts import DISTINCT

MODEL, STEPS = "tiny", 12


def traffic(cluster, backend, node_size=None, dense=False, **settings) -> Traffic:
    setup = Setup(backend, {"node_size": node_size, "max_grad_norm": 1.0} | settings, dense)
    return measure(cluster, setup, MODEL, 2 if dense else STEPS)


@pytest.mark.parametrize(("nodes", "node_size"), [(2, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize("backend", DISTINCT)
@pytest.mark.slow
def test_own_count_and_plan_agree_with_the_kernel(machines, backend, nodes, node_size):
    measured = traffic(machines(nodes, node_size), backend)
    planned = sent_bytes(describe_model(MODEL), {}, 4, nodes, node_size, backend)
    assert measured.own == pytest.approx(measured.kernel, rel=0.05)
    assert planned.total == pytest.approx(measured.kernel, rel=0.05)


@pytest.mark.parametrize(("backend", "nodes", "node_size"), [("zero2", 3, 1), ("fsdp2", 2, 2)])
@pytest.mark.slow
def test_the_eigen_rule_sends_what_it_counts_and_plans(machines, backend, nodes, node_size):
    measured = traffic(machines(nodes, node_size), backend, rule="eigen")
    planned = sent_bytes(describe_model(MODEL), {"rule": "eigen"}, 4, nodes, node_size, backend)
    assert measured.own == pytest.approx(measured.kernel, rel=0.05)
    assert planned.total == pytest.approx(measured.kernel, rel=0.05)


@pytest.mark.parametrize(
    ("backend", "node_size", "stock_node_size", "saving"),
    [("zero2", 1, None, 15), ("fsdp2", 2, None, 15), ("fsdp1", 2, None, 15), ("zero3", 2, 1, 30)],
)
@pytest.mark.slow
def test_saving_against_the_stock_twin(machines, backend, node_size, stock_node_size, saving):
    cluster = machines(2, node_size)
    assert traffic(cluster, backend, stock_node_size, dense=True).kernel > saving * traffic(cluster, backend).kernel


@pytest.mark.parametrize("backend", ["zero3", "fsdp2", "fsdp1"])
@pytest.mark.slow
def test_flat_sharding_sends_little_more_than_its_gathers(machines, backend):
    measured = traffic(machines(2, 1), backend)
    assert measured.gathers < measured.kernel < 1.1 * measured.gathers


@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
@pytest.mark.slow
def test_local_steps_keep_their_budget(machines, backend):
    sent, share = over_budget(machines(2, 2), backend, "10m", 10)
    assert share == pytest.approx(1, abs=0.1)
    assert sent_bytes(describe_model("10m"), LOCAL, 4, 2, 2, backend).total == pytest.approx(sent, rel=0.05)


@pytest.mark.slow
def test_syncs_that_outlast_their_step_are_counted(machines):
    cluster = machines(2, 1)
    cluster.network.limit(100_000)
    try:
        measured = measure(cluster, Setup("ddp", LOCAL | {"compression": 50}), MODEL, 1)
    finally:
        cluster.network.limit(None)
    assert measured.own < measured.kernel < 1.5 * measured.own
