"""The ranks that the tests and the benchmarks run on."""

import os
import signal

import pytest
import torch.distributed as dist

from benchmarks.harness.cluster import Cluster, RankError


def test_a_rank_that_dies_in_a_call_is_named_with_its_exit_code():
    with Cluster(1) as cluster, pytest.raises(RankError, match="Rank 0 has ended, with the exit code 7"):
        cluster.run(os._exit, 7)


def test_a_rank_that_dies_between_calls_is_named_and_the_others_are_ended():
    with Cluster(2) as cluster:
        cluster.run(dist.barrier)
        survivor, victim = cluster.processes
        victim.kill()
        victim.join()
        with pytest.raises(RankError, match=f"Rank 1 has ended, with the exit code {-signal.SIGKILL}"):
            cluster.run(dist.barrier)
        assert not survivor.is_alive()
