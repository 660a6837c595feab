from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lowrank_core.comm import message as wire
from lowrank_core.comm.message import Message
from lowrank_core.comm.topology import from_node_size
from lowrank_core.planning import parcels
from lowrank_core.planning.budget import make_plan
from lowrank_core.planning.selection import Parameter
from lowrank_core.settings import read_settings
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch
from tests.layouts import cases, everything, identical, probe, train


def round_trip(node_size, bits):
    torch.manual_seed(dist.get_rank())
    message, values = Message(from_node_size(node_size), torch.float32), [torch.randn(3, 7, 11), torch.randn(1, 500)]
    for key, value in enumerate(values):
        message.put(key, value, bits, "cores")
    message.put("other lane", torch.ones(1, 5), 16, "dense")
    for stage in (message.start, message.relay, message.wait):
        stage()
    return [
        torch.cat([t.flatten() for t in tensors])
        for tensors in (values, map(message.get, (0, 1)), map(message.own, (0, 1)))
    ]


@pytest.mark.parametrize(("world", "node_size"), [(2, 1), (3, 1), (4, 1), (4, 2)])
@pytest.mark.parametrize(("bits", "error"), [(2, 0.55), (4, 0.2), (32, 1e-6)])
def test_all_get_the_same_mean_and_no_rounding_goes_unaccounted(ranks, world, node_size, bits, error):
    given, means, sent = map(torch.stack, zip(*ranks(world).run(round_trip, node_size, bits)))
    exact = given.mean(0) * node_size
    assert (means == means[0]).all() and (means[0] - exact).norm() < error * exact.norm()
    torch.testing.assert_close(sent.mean(0), means[0])


def as_on_a_gpu():
    with mock.patch.object(wire.Trade, "POINT_TO_POINT", ()):
        return round_trip(1, 4)


@pytest.mark.parametrize("world", [2, 3])
def test_the_all_to_all_of_gpus_gives_the_same(ranks, world):
    assert all(map(identical, ranks(world).run(as_on_a_gpu), ranks(world).run(round_trip, 1, 4)))


def with_changing_accumulation(backend, node_size, early):
    """Step 3 has more micro-batches than any before it, and a pass before step 5 is thrown away."""
    with mock.patch.object(parcels, "PARCEL_BYTES", 50):
        trainee, begun = probe(backend, node_size, wire_bits=None), []
    optimizer = trainee.optimizer
    if not early:
        optimizer.engine.layout.collector.on_arrival = lambda index: None
    for step, passes in enumerate([1, 1, 1, 2, 2, 1]):
        for index in range(-2 if step == 5 else 0, passes):
            trainee.backward(lambda model, seed=99 + 7 * step + index: model(batch(seed + dist.get_rank(), 4)))
            if index == -1:
                optimizer.zero_grad()
        begun.append(optimizer.engine.exchange.begun)
        trainee.step()
    return begun, everything(trainee)


@cases("2", "3", "2x2", backends=("ddp", "fsdp2"))
def test_cores_leave_during_backward_and_the_result_is_the_same(ranks, backend, world, node_size):
    early, late = (ranks(world).run(with_changing_accumulation, backend, node_size, flag)[0] for flag in (True, False))
    assert early[0] == [False] + [True] * 5 and not any(late[0])
    assert identical(early[1], late[1])


def parcels_gone_as_blocks_begin(backend):
    model, gone = models.build_llama(models.llama_config(replace(models.PRESETS["micro"], layers=8)), 0), []
    with mock.patch.object(parcels, "PARCEL_BYTES", 50):
        trainee = probe(backend, model=model) if backend != "hsdp" else prepare(model, Setup("fsdp2", replicate=True))
    with mock.patch.object(wire, "Trade", wraps=wire.Trade) as trades:
        for block in model.model.layers:
            block.mlp.act_fn.register_full_backward_hook(lambda *_: gone.append(trades.call_count))
        for step in range(2):
            trades.reset_mock()
            trainee.backward(lambda model, step=step: models.next_token_loss(model, batch(step, 2)))
            trainee.step()
    return gone[8:]


@pytest.mark.parametrize("backend", ["zero2", "zero3", "hsdp", "fsdp2", "fsdp1", "ddp"])
def test_parcels_are_spread_over_the_backward_pass(ranks, backend):
    """Neither a batch that spans the layers nor a head in FSDP's root may hold them back."""
    gone = ranks(2).run(parcels_gone_as_blocks_begin, backend)[0]
    assert gone[3] >= 1 and gone[5] >= 2 and gone[7] == 3


def test_parcels_leave_at_even_intervals_and_the_embedding_takes_no_time():
    embedding = Parameter("embedding", (8000, 1024), embedding=True)
    parameters = [embedding, *(Parameter(name, (1024, 1024)) for name in "abcdefgh")]
    cut = parcels.cut(parameters, make_plan(parameters, read_settings({"compression": 30}), 4))
    assert [parcel.ready for parcel in cut] == [0.25, 0.5, 0.75, 1]
    assert [parcel.matrices for parcel in cut] == [["h", "g"], ["f", "e"], ["d", "c"], ["b", "a", "embedding"]]


def order_of_posting():
    calls = mock.Mock(isend=mock.Mock(wraps=dist.isend), irecv=mock.Mock(wraps=dist.irecv))
    with mock.patch.multiple(dist, isend=calls.isend, irecv=calls.irecv):
        received = wire.Trade(10 * dist.get_rank() + torch.arange(3)[:, None], dist.group.WORLD).wait()
    return [
        call[0] for call in calls.mock_calls if "." not in call[0] and "(" not in call[0]
    ], received.flatten().tolist()


def test_receives_are_posted_before_sends_so_that_both_directions_run_at_once(ranks):
    for rank, (order, received) in enumerate(ranks(3).run(order_of_posting)):
        assert order == ["irecv"] * 2 + ["isend"] * 2 and received == [rank, 10 + rank, 20 + rank]


def collectives_between_nodes(layers):
    with mock.patch.object(parcels, "PARCEL_BYTES", 50):
        trainee = probe("ddp", model=Probe(layers=layers), max_grad_norm=0.01)
    with mock.patch.object(wire, "Trade", wraps=wire.Trade) as calls:
        train(trainee, range(4))
    return calls.call_count / 4


@pytest.mark.parametrize(("world", "hops"), [(2, 1), (3, 2)])
def test_collectives_do_not_grow_with_the_matrices(ranks, world, hops):
    assert [ranks(world).run(collectives_between_nodes, layers)[0] for layers in (4, 16)] == [
        hops * parcels.PARCELS
    ] * 2


def drifting(backend, node_size):
    trainee = probe(backend, node_size, check_every=2)
    engine = trainee.optimizer.engine
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts:
        train(trainee, range(3))
    ours = [call for call in broadcasts.call_args_list if call.args and call.args[0].dtype == torch.uint8]
    assert not ours and not engine.stats.repairs
    if engine.layout.topology.node == 1:
        engine.shards[-1].weight().add_(1e-6)
    train(trainee, [3])
    return engine.stats.repairs, engine.shared_state()


@cases("2x2", backends=("zero2", "zero3", "fsdp2", "fsdp1", "ddp"))
def test_drifted_replicas_are_repaired(ranks, backend, world, node_size):
    results = ranks(world).run(drifting, backend, node_size)
    assert all(repairs == 1 and identical(state, results[rank % 2][1]) for rank, (repairs, state) in enumerate(results))


def broadcasts_at_start(backend, seed):
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts:
        probe(backend, model=Probe(seed=seed * dist.get_rank()))
    return sum(call.args[0].nbytes for call in broadcasts.call_args_list)


@pytest.mark.parametrize("backend", ["zero2", "ddp"])
def test_start_up_broadcasts_weights_only_if_they_differ(ranks, backend):
    assert ranks(2).run(broadcasts_at_start, backend, 0)[0] < 100
    assert ranks(2).run(broadcasts_at_start, backend, 1)[0] > 40_000
