"""The link between nodes: its mean, its timeout, what it says of a missing node, its interface, and repairs."""

import io
import os
import re
import subprocess
import time
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.harness import network
from benchmarks.harness.cluster import Cluster
from lowrank_core.comm import peers, rendezvous
from lowrank_core.comm.agreement import all_ranks
from lowrank_core.comm.topology import from_node_size
from lowrank_core.errors import CommunicationError, LostPeer
from lowrank_core.links import process_group, repair
from lowrank_core.links.message import Message
from lowrank_core.links.process_group import ProcessGroupLink
from lowrank_tools.training.whole_state import replicas_agree
from tests.layouts import probe, train
from tests.local_steps.common import local

CPU = torch.device("cpu")


def round_trip(bits, largest_team):
    torch.manual_seed(dist.get_rank())
    message = Message("a test", torch.tensor([dist.get_rank(), -dist.get_rank()], dtype=torch.float64))
    values, topology = [torch.randn(3, 7, 11), torch.randn(1, 500)], from_node_size(1)
    for key, value in enumerate(values):
        message.put(key, value.clone(), bits)
    message.put("another width", torch.ones(1, 5), 16)
    with (
        mock.patch.object(process_group, "LARGEST_TEAM", largest_team),
        mock.patch.object(peers, "PIECE_BYTES", 50),
        mock.patch.object(topology.counterparts, "swap", wraps=topology.counterparts.swap) as swaps,
    ):
        link = ProcessGroupLink(topology, CPU, torch.float32)
        link.wait(link.start(message, 0))
    assert message.reply.header.tolist() == [dist.get_world_size() - 1, 0]
    assert list(message.reply.participants) == list(range(dist.get_world_size()))
    reached = {peer for call in swaps.call_args_list for peer in call.args[0]}
    means, sent = zip(*map(message.read, (0, 1)))
    flat = (torch.cat([each.flatten() for each in tensors]) for tensors in (values, means, sent))
    return *flat, torch.tensor(len(reached))


@pytest.mark.parametrize(("nodes", "largest_team", "peers"), [(2, 16, 1), (3, 16, 2), (4, 16, 3), (4, 2, 2), (6, 3, 3)])
@pytest.mark.parametrize(("bits", "error"), [(2, 0.7), (4, 0.22), (32, 1e-6)])
def test_all_get_the_same_mean_and_no_rounding_goes_unaccounted(ranks, nodes, largest_team, peers, bits, error):
    given, means, sent, connections = map(torch.stack, zip(*ranks(nodes).run(round_trip, bits, largest_team)))
    exact = given.mean(0)
    assert (means == means[0]).all() and (means[0] - exact).norm() < error * exact.norm()
    torch.testing.assert_close(sent.mean(0), means[0])
    assert (connections == peers).all()


def test_a_rank_of_256_nodes_has_30_peers():
    assert process_group.team_sizes(256) == [16, 16] and process_group.team_sizes(34) == [2, 17]
    assert process_group.hops(256) == 4


def test_receives_are_posted_before_sends_so_that_both_directions_run_at_once():
    backend = mock.Mock()
    peers.Peers(backend, "abc", 1, timeout=60).all_gather(torch.zeros(1), "a test")
    posted = [(name, arguments[1]) for name, arguments, _ in backend.method_calls]
    assert posted == [("recv", 0), ("recv", 2), ("send", 0), ("send", 2)]


def failure_of_the_link(cause, after_steps):
    with pytest.raises(CommunicationError) as caught:
        if after_steps:
            trainee = probe("ddp")
            broken = mock.Mock(**{"recv.side_effect": RuntimeError(cause)})
            with mock.patch.object(trainee.optimizer.engine.layout.topology.counterparts, "_backend", broken):
                train(trainee, [0])
        with mock.patch.object(rendezvous, "new_gloo_backend", side_effect=RuntimeError(cause)):
            rendezvous.connect([[0, 1]])
    return str(caught.value)


@pytest.mark.parametrize(
    ("cause", "after_steps", "diagnosis"),
    [
        ("Connection closed by peer", True, "lost a peer"),
        ("Gloo error: invalid usage", True, "A collective failed"),
        ("connect: Connection timed out", False, "Allow all TCP between the nodes"),
    ],
)
def test_a_failure_of_the_link_is_told_apart_and_keeps_its_cause(ranks, cause, after_steps, diagnosis):
    for message in ranks(2).run(failure_of_the_link, cause, after_steps):
        assert cause in message and diagnosis in message and ("lost a peer" in message) == ("peer" in cause)


def lose_the_second_node(make, node_size, dies):
    trainee = make("ddp", node_size, link_timeout=3)
    train(trainee, range(4))
    trainee.optimizer.engine.link.wait()
    if dist.get_rank() // node_size == 1:
        return os._exit(0) if dies else None
    with (
        mock.patch.object(peers, "FIRST_WARNING_SECONDS", 1),
        redirect_stderr(io.StringIO()) as logged,
        pytest.raises(LostPeer) as caught,
    ):
        train(trainee, range(4, 9))
    return str(caught.value), logged.getvalue()


@pytest.mark.parametrize(
    ("make", "nodes", "node_size", "phase"),
    [(probe, 3, 1, "step 5 of .*, chunk 0"), (local, 2, 2, "the sync after step 5")],
    ids=["every step", "local steps"],
)
@pytest.mark.slow
def test_a_hang_names_the_step_the_phase_and_the_missing_node(make, nodes, node_size, phase):
    """The default group's timeout is two minutes, so it is the link's own that ends this."""
    with Cluster(nodes * node_size) as cluster:
        results = cluster.run(lose_the_second_node, make, node_size, False, seconds=60)
    for rank, (error, logged) in ((rank, result) for rank, result in enumerate(results) if result):
        report = rf"node 1 \(rank {node_size + rank % node_size} on \S+\) has been silent for \d+ s, in {phase}"
        assert re.search(f"lost a peer: {report}", error) and re.search(f"is waiting: {report}", logged)
    assert len(list(filter(None, results))) == (nodes - 1) * node_size


def test_a_node_that_dies_is_named_at_once():
    with Cluster(2) as cluster:
        cluster.start(lose_the_second_node, probe, 1, True)
        assert re.search(r"node 1 \(rank 1 on \S+\) has died or given up, in step 5", cluster.result(0, 60)[0])


def outlast_the_timeout(how):
    """Only the first rank of a node has much to send, so its neighbour has to wait for it.

    All ranks meet before any sends, as when an optimizer is built. One that was still connecting would queue behind its
    neighbour's data for each round trip, and be silent for longer than this timeout.
    """
    topology = from_node_size(2)
    all_ranks().barrier("a test")
    topology.set_timeout(1.5)
    began = time.monotonic()
    link = ProcessGroupLink(topology, CPU, torch.float32)
    values = torch.full((1, 64 if topology.local_rank else 250_000), float(topology.node))
    with (
        mock.patch.object(peers, "PIECE_BYTES", 20_000),
        mock.patch.multiple(repair, PIECE_BYTES=50_000, PROGRESS_SECONDS=0.5),
        redirect_stderr(io.StringIO()) as logged,
    ):
        if how == "repair":
            link.reconcile([values], "a test")
        else:
            message = Message("a test", torch.zeros(1))
            message.put("values", values, 32)
            link.wait_as_node(link.start(message, 0))
            values = message.read("values")[0]
    return values.unique().tolist(), time.monotonic() - began > 1.5, logged.getvalue()


@pytest.mark.parametrize(("how", "value"), [("sync", 0.5), ("repair", 0)])
@pytest.mark.slow
def test_a_slow_transfer_is_no_silence_and_the_whole_node_waits_for_it_on_the_host(machines, how, value):
    cluster = machines(2, 2)
    cluster.network.limit(250_000)
    try:
        values, has_outlasted, logged = zip(*cluster.run(outlast_the_timeout, how))
    finally:
        cluster.network.limit(None)
    assert values == ([value],) * 4 and all(has_outlasted)
    if how == "repair":
        assert "copying 1 MB from node 0" in logged[2] and logged[2].count("% of that") > 1 and not logged[3]


def repair_from(source, node_size):
    """The ranks of a node have different amounts to copy, and the last has none."""
    topology, rank = from_node_size(node_size), dist.get_rank()

    def tensors(node):
        generator = torch.Generator().manual_seed(node * (topology.local_rank < max(1, node_size - 1)))
        odd_ones = [torch.rand(7, 3, generator=generator).T, torch.rand((), generator=generator).bfloat16()]
        return [torch.ones(9), *odd_ones, torch.rand(0), torch.rand(500, generator=generator) > 0.5]

    mine = tensors(rank // node_size)
    with (
        mock.patch.object(repair, "PIECE_BYTES", 64),
        mock.patch.object(repair, "host_buffer", wraps=repair.host_buffer) as buffers,
    ):
        differing, _ = repair.reconcile(mine, topology, CPU, "a test", source)
    assert all(call.args[0][0] <= 64 for call in buffers.call_args_list)
    return differing, all(map(torch.equal, mine, tensors(source)))


@pytest.mark.parametrize(("nodes", "node_size", "source"), [(2, 1, 1), (4, 1, 2), (3, 2, 0)])
def test_a_repair_reaches_every_node_in_bounded_pieces(ranks, nodes, node_size, source):
    expected = [(3, True), (0, True)][:node_size] * nodes
    assert ranks(nodes * node_size).run(repair_from, source, node_size) == expected


def train_with_no_interface_named(master_is_loopback):
    """On Debian and Ubuntu, a machine's own name stands for 127.0.1.1."""
    del os.environ["GLOO_SOCKET_IFNAME"]
    master = "127.0.1.1" if master_is_loopback and dist.get_rank() == 0 else os.environ["MASTER_ADDR"]
    with mock.patch.object(rendezvous, "_host_of", lambda store, stock=rendezvous._host_of: stock(store) and master):
        trainee = probe("ddp")
    train(trainee, range(2))
    return replicas_agree(trainee.optimizer.engine)


@pytest.mark.parametrize("master_is_loopback", [False, True])
@pytest.mark.slow
def test_the_link_takes_the_interface_that_leads_to_the_master(master_is_loopback):
    if not network.available():
        pytest.skip("needs network namespaces: iproute2, and root or unshare -rn")
    with network.Network(2) as machines, Cluster(2, 1, machines, timeout=30) as cluster:
        for node in range(2):  # A fabric that does not reach the other node.
            for command in ("link add a0 type bridge", f"address add 10.76.{node}.1/24 dev a0", "link set a0 up"):
                subprocess.run([*machines.inside(node), "ip", *command.split()], check=True)
        assert cluster.run(train_with_no_interface_named, master_is_loopback) == [True, True]
