"""What a step asks of an accelerator, counted on meta tensors."""

from statistics import fmean

import pytest
import torch

from benchmarks.harness.counting import Counter, Counts
from benchmarks.harness.large_models import saved_config, with_experts
from benchmarks.step_counts import count
from lowrank_core.planning.budget import make_plan
from lowrank_core.settings import read_settings
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.planner.step_cost import step_cost


def test_the_counter_counts_what_a_device_would_do():
    matrix, row = torch.empty(10, 20, device="meta"), torch.empty(20, dtype=torch.bfloat16, device="meta")
    with Counter() as counter:
        matrix.T.mT.mul_(row.expand(10, 20))
        (matrix @ matrix.T).cpu()
    assert (counter.counts.kernels, counter.counts.host_waits, counter.counts.tensor_core_operations) == (2, 1, 4000)
    assert counter.counts.memory_bytes == (800 + 40 + 800) + (800 + 800 + 400)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "memory_bytes"), [("fsdp2", 100e9), ("zero", 120e9)])
def test_a_rank_of_7b_on_4_nodes_of_8(backend, memory_bytes):
    steps = count("7b", backend, rule="adam")
    most = Counts.over(steps, max)
    assert most.kernels <= 4000 and most.node_collectives <= 120 and most.host_waits == 1 and most.link_hops == 8
    mean = Counts.over(steps, fmean)
    assert mean.memory_bytes <= memory_bytes and mean.link_copies == 2 * mean.link_hops
    assert backend != "fsdp2" or (mean.kernels - mean.link_copies <= 3166 and mean.node_collectives <= 107)


@pytest.mark.slow
def test_kernels_do_not_grow_with_the_number_of_experts():
    kernels = []
    for experts in (32, 256):
        with saved_config(with_experts(experts) | {"num_hidden_layers": 2}) as model:
            kernels.append(Counts.over(count(str(model), "fsdp2"), fmean).kernels)
    assert kernels[1] <= 1.05 * kernels[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "backend", "node_size", "rule"),
    [
        ("1b", "zero", 4, "adam"),
        ("1b", "fsdp2", 1, "adam"),
        ("7b", "fsdp2", 4, "adam"),
        ("1b", "fsdp2", 2, "muon"),
        ("1b", "zero", 4, "eigen"),
    ],
)
def test_the_planner_has_the_counts_of_layouts_that_it_was_not_fitted_to(model, backend, node_size, rule):
    counted = Counts.over(count(model, backend, 3, node_size, rule), fmean)
    parameters = describe_model(model).parameters
    planned = step_cost(
        parameters, make_plan(parameters, read_settings({"rule": rule}), 2), node_size, backend == "zero"
    )
    figures = planned._asdict()
    figures["tensor_core_operations"] = figures.pop("matmul_operations") + figures.pop("bf16_operations")
    assert figures == pytest.approx({name: vars(counted)[name] for name in figures}, rel=0.2)
