from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lowrank_core import LowRankError
from lowrank_core.comm.owners import Owners
from lowrank_core.comm.peers import Peers
from lowrank_core.engine.passes import LoopForecast
from lowrank_core.planning import chunks
from lowrank_core.planning.budget import make_plan
from lowrank_core.planning.selection import Parameter
from lowrank_core.settings import read_settings
from lowrank_core.spans import Span
from lowrank_tools.training import models
from lowrank_tools.training.audit import as_for_a_large_model
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch
from tests.layouts import cases, everything, identical, link_hops, probe, train


def through_owners(count, turn):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    owners, items = Owners(count, dist.group.WORLD, turn), torch.arange(count * ranks * 2.0).view(count, ranks, 2)
    mine = owners.collect(items[:, rank].contiguous())
    assert torch.equal(mine, items[owners.mine.slice]) and torch.equal(owners.broadcast(mine), items)
    assert torch.equal(owners.sum(items.clone()), ranks * mine)
    parts = [Span(0, k) for k in range(ranks)]
    assert torch.equal(owners.deal([mine], [parts])[0], items[:, :rank])
    return list(range(*owners.mine))


@pytest.mark.parametrize(("count", "turn"), [(1, 0), (1, 2), (3, 1), (4, 0), (4, 2), (7, 5)])
def test_each_item_has_one_owner_who_can_collect_it_and_deal_it_out(ranks, count, turn):
    assert [item for owned in ranks(3).run(through_owners, count, turn) for item in owned] == list(range(count))


def with_changing_accumulation(backend, node_size, early):
    """Step 3 has more micro-batches than any before it, and a pass before step 5 is thrown away."""
    with as_for_a_large_model():
        trainee, begun = probe(backend, node_size, wire_bits=None), []
    optimizer = trainee.optimizer
    for step, passes in enumerate([1, 1, 1, 2, 2, 1]):
        with mock.patch.object(LoopForecast, "is_regular", early and step > 0):
            for index in range(-2 if step == 5 else 0, passes):
                trainee.backward(lambda model, seed=99 + 7 * step + index: model(batch(seed + dist.get_rank(), 4)))
                for param in trainee.model.parameters() if index == -1 else ():
                    if param.grad is not None:
                        param.grad.zero_()
            optimizer.engine.parts.background.wait()
            begun.append(optimizer.engine.pending.sent["control"] > 0)
            trainee.step()
    return begun, everything(trainee)


@pytest.mark.slow
@cases("2", "3", "2x2", "3x2", backends=("ddp", "fsdp2"))
def test_cores_leave_during_backward_and_the_result_is_the_same(ranks, backend, world, node_size):
    early, late = (ranks(world).run(with_changing_accumulation, backend, node_size, flag)[0] for flag in (True, False))
    assert early[0] == [False] + [True] * 5 and not any(late[0])
    assert identical(early[1], late[1])


def chunks_gone_as_blocks_begin(backend):
    model, gone = models.build_llama(models.llama_config(replace(models.PRESETS["micro"], layers=8)), 0), []
    with mock.patch.object(chunks, "CHUNK_BYTES", 50):
        trainee = probe(backend, model=model) if backend != "hsdp" else prepare(model, Setup("fsdp2", replicate=True))
    engine = trainee.optimizer.engine
    for block in model.model.layers:
        block.mlp.act_fn.register_full_backward_hook(
            lambda *_: gone.append(engine.pending and engine.pending.chunks_gone)
        )
    for step in range(2):
        trainee.backward(lambda model, step=step: models.next_token_loss(model, batch(step, 2)))
        trainee.step()
    return gone[8:]


def hops_before_the_step():
    with as_for_a_large_model():
        trainee = probe("ddp", 2, Probe(layers=8))
    train(trainee, [0])
    parts = trainee.optimizer.engine.parts
    with link_hops(trainee) as swaps:
        trainee.backward(lambda model: model(batch(dist.get_rank(), 4)))
        parts.background.wait()
        trainee.optimizer.engine.link.wait()
        hops = swaps.call_count
    trainee.step()
    return hops


def test_the_reduction_in_the_node_and_both_hops_need_not_wait_for_the_step(ranks):
    # A rank that owns no matrix of a chunk sends only its header, in one hop.
    assert max(ranks(6).run(hops_before_the_step)) == 2 * (chunks.CHUNKS - 1)


@pytest.mark.parametrize("backend", ["zero2", "zero3", "hsdp", "fsdp2", "fsdp1", "ddp"])
def test_chunks_are_spread_over_the_backward_pass(ranks, backend):
    """Neither a batch that spans the layers nor a head in FSDP's root may hold them back."""
    gone = ranks(2).run(chunks_gone_as_blocks_begin, backend)[0]
    assert gone[3] >= 1 and gone[5] >= 2 and gone[7] == 3


def test_chunks_leave_at_even_intervals_and_the_embedding_takes_no_time():
    embedding = Parameter("embedding", (8000, 1024), embedding=True)
    parameters = [embedding, *(Parameter(name, (1024, 1024)) for name in "abcdefgh")]
    plan = make_plan(parameters, read_settings({"compression": 30}), 4)
    batches = chunks.make_batches(parameters, plan, {})
    cut = chunks.cut(parameters, batches, chunks.chunk_count(plan))
    names = [{matrix.name for index in chunk.batches for matrix in batches[index]} for chunk in cut]
    assert [chunk.ready for chunk in cut] == [0.25, 0.5, 0.75, 1]
    assert names == [{"h", "g"}, {"f", "e"}, {"d", "c"}, {"b", "a", "embedding"}]


def collectives_between_nodes(layers):
    with mock.patch.object(chunks, "CHUNK_BYTES", 50):
        trainee = probe("ddp", model=Probe(layers=layers), max_grad_norm=0.01)
    with link_hops(trainee) as calls:
        train(trainee, range(4))
    return calls.call_count / 4


@pytest.mark.parametrize(("world", "hops"), [(2, 1), (3, 2)])
def test_collectives_do_not_grow_with_the_matrices(ranks, world, hops):
    assert [ranks(world).run(collectives_between_nodes, layers)[0] for layers in (8, 16)] == [hops * chunks.CHUNKS] * 2


def drifting(backend, node_size):
    trainee = probe(backend, node_size, check_every=2)
    engine = trainee.optimizer.engine
    with link_hops(trainee) as swaps:
        train(trainee, range(3))
    checks = [call.args[0] for call in swaps.call_args_list if "check of replicas" in call.args[2]]
    assert [sent.nbytes for outgoing in checks for sent in outgoing.values()] == [8] and not engine.stats.repairs
    if engine.layout.topology.node == 1:
        engine.shards[-1].weight().add_(1e-6)
    train(trainee, [3])
    return engine.stats.repairs, engine.strategy.replicated_state()


@cases("2x2", backends=("zero2", "zero3", "fsdp2", "fsdp1", "ddp"))
def test_drifted_replicas_are_repaired(ranks, backend, world, node_size):
    results = ranks(world).run(drifting, backend, node_size)
    assert all(repairs == 1 and identical(state, results[rank % 2][1]) for rank, (repairs, state) in enumerate(results))


def copied_at_start(backend, node_size, seed):
    """Returns the bytes of weights that this rank sent to another node."""
    model = Probe(seed=seed * dist.get_rank())
    model.register_buffer("table", torch.full((3, 5), 1.0 + seed * dist.get_rank()).T)
    with mock.patch.object(Peers, "swap", autospec=True, side_effect=Peers.swap) as swaps:
        engine = probe(backend, node_size, model).optimizer.engine
    assert identical([*model.parameters(), model.table], [*Probe(seed=0).parameters(), torch.ones(5, 3)])
    across = [call.args[1] for call in swaps.call_args_list if call.args[0] is engine.layout.topology.counterparts]
    return sum(sent.nbytes for outgoing in across for sent in outgoing.values())


@cases("2", "2x2", backends=("zero2", "ddp"))
def test_start_up_copies_rank_0s_weights_once_and_only_if_they_differ(ranks, backend, world, node_size):
    whole = sum(param.nbytes for param in Probe().parameters())
    assert max(ranks(world).run(copied_at_start, backend, node_size, 0)) < 100
    assert 40_000 < sum(ranks(world).run(copied_at_start, backend, node_size, 1)) < 1.05 * whole


def at_another_step(node_size):
    trainee = probe("ddp", node_size)
    train(trainee, range(1))
    before = everything(trainee)
    trainee.optimizer.stats.skipped_steps += dist.get_rank() == 1
    with pytest.raises(LowRankError, match="Ranks are at different steps"):
        train(trainee, [1])
    return identical(before, everything(trainee))


@pytest.mark.parametrize(("world", "node_size"), [(2, 1), (4, 2), (6, 2)])
def test_a_message_of_another_step_is_an_error_on_every_rank_and_changes_nothing(ranks, world, node_size):
    assert all(ranks(world).run(at_another_step, node_size))
