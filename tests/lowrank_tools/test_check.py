import json
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.harness import network
from benchmarks.harness.cluster import Cluster
from lowrank_core.codecs import levels
from lowrank_core.layout import taken
from lowrank_core.method import lift
from lowrank_core.method.eigen import update
from lowrank_core.strategies.every_step import eigen
from lowrank_tools.cli import main
from lowrank_tools.islands import Link, advice, find_islands
from lowrank_tools.training.backends import BACKENDS


def check(*flags):
    with redirect_stdout(StringIO()) as printed:
        status = main(["check", "--json", *flags])
    return status, printed.getvalue()


@pytest.mark.slow
def test_verifies_every_back_end_and_measures_both_links(machines):
    status, printed = machines(2, 2).run(check)[0]
    result = json.loads(printed.splitlines()[-1])
    assert status == 0 and tuple(result["distance_from_reference"]) == BACKENDS
    assert result["links"].keys() == {"inside a node", "between nodes"}


@pytest.mark.slow
def test_finds_islands_by_their_links():
    """Each island is a namespace, with two machines of one rank."""
    with network.Network(2) as islands, Cluster(2, 2, islands, 60) as cluster:
        islands.limit(5e6)
        status, printed = cluster.run(check_as_a_machine)[0]
    assert status == 0 and json.loads(printed.splitlines()[-1])["islands"] == [2, 2]
    assert "2 islands of 2 + 2 ranks. Set node_size to 2." in printed


def check_as_a_machine():
    with mock.patch.dict("os.environ", GROUP_RANK=str(dist.get_rank())):
        return check("--backend", "ddp")


NEAR, SLOW, FAR = Link(1e-4, 1e10), Link(1e-4, 1e9), Link(0.02, 1e10)


@pytest.mark.parametrize(
    ("machines", "links", "islands", "said"),
    [
        ([8] * 4, [NEAR, FAR, NEAR], [16, 16], "Set node_size to 16."),
        ([8] * 3, [SLOW, NEAR], [8, 16], "set node_size to 8, or make each island a site"),
        ([8] * 3, [NEAR, Link(1.5e-3, 6e9)], [8, 8, 8], "leave node_size out"),
        ([8, 4, 8], [SLOW, SLOW], [8, 4, 8], "set node_size to 4"),
    ],
)
def test_a_slow_or_far_link_parts_islands(machines, links, islands, said):
    assert find_islands(machines, links) == islands and said in advice(machines, islands)


def two_percent_off(*arguments, stock=update.normalizer):
    return 1.02 * stock(*arguments)


def lifts_two_percent_off(rows, left, right, step_size, decay, stock=lift.lift):
    stock(rows, left, right, 1.02 * step_size, decay)


def one_bit_off(group, stock=eigen.decay):
    return stock(group) * (1 + 2**-22)


def loses_bf16_micro_batches(sums, name, gradient, stock=taken.accumulate):
    if name not in sums or gradient.dtype != torch.bfloat16:
        stock(sums, name, gradient)


def misreads_four_bits(data, bits, dtype, stock=levels.decode):
    return stock(data, bits, dtype) * (0.5 if bits == 4 else 1)


def check_with_a_fault_on_the_last_rank(module, name, fault, backend):
    rule = ["--rule", "adam"] if name == "lift" else []
    with mock.patch(f"{module}.{name}", fault) if dist.get_rank() == dist.get_world_size() - 1 else nullcontext():
        return check("--backend", backend, *rule)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "fault", "verdict"),
    [
        (update, "normalizer", two_percent_off, "DOES NOT FOLLOW"),
        (lift, "lift", lifts_two_percent_off, "DOES NOT FOLLOW"),
        (eigen, "decay", one_bit_off, "replicas DIFFER"),
        (taken, "accumulate", loses_bf16_micro_batches, "LOSES"),
        (levels, "decode", misreads_four_bits, "replicas DIFFER"),
    ],
    ids=["2% off", "2% off under adam", "one bit off", "bf16 accumulation", "the rounded wire"],
)
def test_notices_a_fault_of_one_rank(ranks, module, name, fault, verdict):
    (status, printed), (other, _) = ranks(2).run(
        check_with_a_fault_on_the_last_rank, module.__name__, name, fault, "zero2"
    )
    assert status == other == 1 and verdict in printed
