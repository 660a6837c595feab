"""Nodes of several machines."""

import functools
import os
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from fsdp_lowrank import sockets_between_nodes
from fsdp_lowrank.pipeline import renumber, topology_of_stage
from lowrank_core import LowRankError
from lowrank_core.comm.topology import from_sharding
from lowrank_core.patches import Patches
from lowrank_tools.cli import main

SCRIPT = """
import torch
from torch.distributed import distributed_c10d as c10d
def make(ranks, backend="nccl", **more):
    c10d._new_process_group_helper(len(ranks) or 8, 0, ranks, backend, None, "name", **more)
make([], device_id=torch.device("cuda", 0))
make([0, 1, 2, 3], device_id=torch.device("cuda", 0))
make([1, 5], "cpu:gloo,cuda:nccl", backend_options=torch.distributed.ProcessGroupNCCL.Options(priority=True))
make([1, 5], "gloo")
"""


def nccl_options(**given):
    return types.SimpleNamespace(config=types.SimpleNamespace(), **given)


@pytest.mark.parametrize("flags", [["--set", "node_size=4"], []])
def test_under_lowrank_run_only_nccl_groups_that_span_nodes_get_sockets(tmp_path, flags):
    """torch has no NCCL here, so this records what it would be asked for."""
    made = []

    @functools.wraps(distributed_c10d._new_process_group_helper)
    def record(*args, backend_options=None, device_id=None, **kwargs):
        made.append((backend_options, device_id))

    (tmp_path / "train.py").write_text(SCRIPT)
    with (
        mock.patch.object(distributed_c10d, "_new_process_group_helper", record),
        mock.patch.object(dist, "ProcessGroupNCCL", types.SimpleNamespace(Options=nccl_options), create=True),
        mock.patch.object(dist, "is_initialized", return_value=False),
        mock.patch.multiple("sys", argv=[], path=sys.path[:]),
    ):
        assert main(["run", *flags, str(tmp_path / "train.py")]) == 0
    transports = [options and getattr(options.config, "net_name", None) for options, _ in made]
    assert transports == (["Socket", None, "Socket", None] if flags else [None] * 4) and made[2][0].priority
    assert [device for _, device in made[:2]] == [None if flags else torch.device("cuda", 0), torch.device("cuda", 0)]


def warns(nodes, ranks_a_machine, node_size):
    machine = str(dist.get_rank() // ranks_a_machine)
    with mock.patch.dict("os.environ", GROUP_RANK=machine), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert from_sharding(nodes, node_size, "").node_size == len(nodes[0])
    return any("spans several machines" in str(each.message) for each in caught)


def too_late():
    with pytest.raises(LowRankError, match="has chosen its transport"):
        sockets_between_nodes(2)


@pytest.mark.slow
def test_shard_groups_of_whole_machines_are_islands_and_others_get_a_warning(ranks):
    assert not ranks(4).run(warns, [[0, 1], [2, 3]], 1, None)[0]
    assert not ranks(4).run(warns, [[0, 1, 2, 3]], 2, 4)[0]
    assert ranks(4).run(warns, [[0, 2], [1, 3]], 2, None)[0]
    assert ranks(4).run(warns, [[0, 1, 2, 3]], 2, None)[0]
    ranks(4).run(too_late)


@pytest.mark.parametrize(("ranks", "node_size", "stages"), [(8, 4, 2), (24, 8, 4), (4, 4, 2)])
def test_renumbered_ranks_keep_every_pipeline_in_its_node(ranks, node_size, stages):
    node_by_new_rank = {}
    for rank in range(ranks):
        launcher = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(node_size)}
        with mock.patch.dict("os.environ", launcher), Patches() as patches:
            node_of = renumber(stages, None, patches)
            node_by_new_rank[new := int(os.environ["RANK"])] = rank // node_size
        assert node_of(new) == rank // node_size
    mesh = torch.tensor([node_by_new_rank[new] for new in range(ranks)]).view(stages, ranks // node_size, -1)
    assert (mesh == torch.arange(ranks // node_size)[:, None]).all()


def a_stage_on_each_machine():
    stage, _ = divmod(dist.get_rank(), 2)
    with mock.patch.dict("os.environ", GROUP_RANK=str(stage)), pytest.raises(LowRankError, match="--stages 2"):
        topology_of_stage([[2 * stage], [2 * stage + 1]], None)


@pytest.mark.slow
def test_a_pipeline_across_the_slow_link_is_refused(ranks):
    ranks(4).run(a_stage_on_each_machine)
