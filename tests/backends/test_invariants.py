"""The invariants of docs/internals/method.md, on every back end. Resuming is in test_checkpoints.py."""

import copy
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from lowrank_core.method.projection import BASES, ENERGIES
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model, audit_error_feedback, distance_from_reference
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.cores_audit import Follower
from lowrank_tools.training.probe import Probe, batch, train_step
from tests.layouts import DISTINCT, cases, everything, identical, link_hops, probe, train

ALL = ("1", "2", "3", "2x2")


@cases(*ALL, "1x2", "3x2")
def test_follows_the_reference(ranks, backend, world, node_size):
    setup = Setup(backend, {"rule": "adam", "node_size": node_size})
    assert ranks(world).run(distance_from_reference, setup)[0] < TOLERANCE


def in_chunks(setup, recompute):
    model = Probe()
    model.recompute = recompute
    with as_for_a_large_model():
        return distance_from_reference(setup, model)


@cases("3", "2x2")
@pytest.mark.parametrize(("recompute", "rule"), [(False, "eigen"), (True, "adam")], ids=["checkpointed", "reentrant"])
def test_follows_with_accumulation_clipping_recomputation_and_overlap(
    ranks, backend, world, node_size, recompute, rule
):
    settings = {"rule": rule, "node_size": node_size, "max_grad_norm": 0.3, "offload": recompute}
    setup = Setup(backend, settings, accumulation=2)
    assert ranks(world).run(in_chunks, setup, recompute)[0] < TOLERANCE


def balance(setup):
    with as_for_a_large_model():
        return audit_error_feedback(setup, steps=18)


@cases("2", "2x2", "3x2", backends=DISTINCT)
@pytest.mark.parametrize(("rule", "tolerance"), [("adam", 1e-4), ("eigen", 2e-2)], ids=["adam", "eigen"])
def test_with_the_shipped_defaults_all_that_went_in_was_sent_or_is_in_the_residual(
    ranks, backend, world, node_size, rule, tolerance
):
    """The eigen rule keeps its residual in bf16."""
    audit = ranks(world).run(balance, Setup(backend, {"rule": rule, "node_size": node_size, "max_grad_norm": 0.3}))[0]
    assert audit.error < tolerance and audit.replicas_agree


@cases("2", "3x2", backends=["ddp"])
def test_the_same_at_two_bits(ranks, backend, world, node_size):
    audit = ranks(world).run(balance, Setup(backend, {"rule": "adam", "node_size": node_size, "wire_bits": 2}))[0]
    assert audit.error < 1e-4 and audit.replicas_agree


def distance_from_adamw(backend, node_size):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 7), torch.nn.Tanh(), torch.nn.Linear(7, 7))
    twin = copy.deepcopy(model)
    adamw = torch.optim.AdamW(twin.parameters(), lr=0.01, eps=1e-8, weight_decay=0.1)
    trainee = probe(backend, node_size, model, rank=7, scale=1, equalize=False, compress=["weight"], eps=1e-8)
    engine = trainee.optimizer.engine
    assert len(engine.plan.matrices) == 2
    engine.strategy.schedule.sides = lambda step: [None] * len(engine.strategy.matrices)
    for matrices in engine.strategy.matrices:
        identities = torch.eye(7).expand(matrices.state.owners.mine.length, 7, 7)
        matrices.state.keep(dict.fromkeys(BASES, identities) | dict.fromkeys(ENERGIES, identities.sum(1)))
    for inputs in torch.randn(5, 12, 7):
        mine = inputs.chunk(dist.get_world_size())[dist.get_rank()]
        trainee.backward(lambda model, mine=mine: model(mine).square().mean())
        trainee.step()
        twin(inputs).square().mean().backward()
        adamw.step()
        adamw.zero_grad()
    return max(float((value - twin.state_dict()[name]).abs().max()) for name, value in trainee.weights().items())


@cases(*ALL)
def test_full_rank_with_identity_bases_is_adamw(ranks, backend, world, node_size):
    assert ranks(world).run(distance_from_adamw, backend, node_size)[0] < 1e-5


def replica(backend, node_size, dtype):
    trainee = probe(
        backend,
        node_size,
        Probe(seed=dist.get_rank() * ("fsdp" not in backend)),
        dtype,
        wire_bits=None,
        refresh_every=None,
    )
    train(trainee, range(18))
    return trainee.optimizer.engine.strategy.replicated_state(), trainee.optimizer.stats


@pytest.mark.slow
@cases("2", "3", "2x2")
def test_replicas_are_bit_identical_in_bf16(ranks, backend, world, node_size):
    results = ranks(world).run(replica, backend, node_size, "bf16")
    assert all(identical(state, results[rank % node_size][0]) for rank, (state, _) in enumerate(results))
    assert all(stats == results[0][1] for _, stats in results)


def movement(backend, node_size, dtype):
    """How far the weights go in steps that are each too small for bf16 to hold."""
    model = Probe().bfloat16().float()
    trainee = probe(backend, node_size, model, dtype, lr=1e-5, weight_decay=0.0)
    shards, masters = trainee.optimizer.engine.shards, trainee.optimizer.engine.masters
    before = [masters.read(shard) for shard in shards]
    train(trainee, [0] * 8)
    return float(torch.cat([masters.read(shard) - old for shard, old in zip(shards, before)]).norm())


@cases(*ALL, backends=DISTINCT)
def test_bf16_loses_no_small_update(ranks, backend, world, node_size):
    low, full = (ranks(world).run(movement, backend, node_size, dtype)[0] for dtype in ("bf16", "fp32"))
    assert full > 0 and low == pytest.approx(full, rel=0.1)


def final_loss(dtype):
    return sum(train(probe("zero2", dtype=dtype, lr=2e-3, wire_bits=None), range(80))[-10:]) / 10


@pytest.mark.slow
def test_bf16_loss_follows_fp32(ranks):
    low, full = (ranks(2).run(final_loss, dtype)[0] for dtype in ("bf16", "fp32"))
    assert full < 3.5 and low == pytest.approx(full, rel=0.02)


class Branching(Probe):
    def __init__(self):
        super().__init__()
        self.sometimes, self.never = torch.nn.Linear(35, 35), torch.nn.Linear(35, 35)

    def forward(self, tokens, branch=False):
        return super().forward(tokens) + (self.sometimes(self.embedding(tokens)).square().mean() if branch else 0)


GATHER = "all_gather_single" if torch.__version__ >= "2.13" else "all_gather_into_tensor"


def collectives_when_one_rank_branches(backend, node_size, may_differ):
    calls, rank, world = [], dist.get_rank(), dist.get_world_size()

    def recorded(name, call):
        def record(output, *args, **kwargs):
            if topology.fast is not None and kwargs.get("group") is topology.fast:
                calls.append((name, output.numel() if name == GATHER else None))
            return call(output, *args, **kwargs)

        return record

    with ExitStack() as stack:
        stack.enter_context(as_for_a_large_model())
        trainee = probe(backend, node_size, Branching(), rule="adam")
        follower, topology = Follower(Branching(), trainee.optimizer), trainee.optimizer.engine.layout.topology
        for name in ("all_to_all_single", GATHER):
            stack.enter_context(mock.patch.object(dist, name, recorded(name, getattr(dist, name))))
        starts = stack.enter_context(link_hops(trainee))
        for step in range(6):
            parts = batch(step, 12).chunk(world)
            branches = [step in (2, 4) and (other == 0 or not may_differ) for other in range(world)]
            trainee.backward(lambda model, args=(parts[rank], branches[rank]): model(*args))
            trainee.step()
            # FSDP1 gives zeros to a parameter that is unused, if others of its unit were used.
            zeros = 0 * sum(param.sum() for param in follower.model.parameters()) if backend == "fsdp1" else 0
            follower.follow(sum(map(follower.model, parts, branches)) / world + zeros)
    return calls, sorted(call.args[2:] for call in starts.call_args_list), follower.distance(trainee.weights())


@cases("2", "3", "2x2")
def test_unused_parameters_change_no_ranks_collectives(ranks, backend, world, node_size):
    # Sharding frameworks themselves need all ranks to run the same modules.
    results = ranks(world).run(
        collectives_when_one_rank_branches, backend, node_size, backend[-1] in "012p" and "fsdp" not in backend
    )
    in_node, between_nodes, distances = zip(*results)
    assert all(calls == in_node[rank - rank % node_size] for rank, calls in enumerate(in_node))
    assert between_nodes[0] and all(calls == between_nodes[0] for calls in between_nodes)
    assert bool(in_node[0]) == (node_size > 1) and distances[0] < TOLERANCE


def weights_after_branching(backend, node_size, dense):
    settings = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "node_size": node_size, "wire_bits": 32, "dense": ["*"]}
    trainee = prepare(Branching(), Setup(backend, settings, dense=dense))
    for step in range(5):
        tokens = batch(step, 12).chunk(dist.get_world_size())[dist.get_rank()]
        trainee.backward(lambda model, args=(tokens, step == 2): model(*args))
        trainee.step()
    with FullyShardedDataParallel.summon_full_params(trainee.model):
        return [param.detach().clone() for param in trainee.model.parameters()]


@pytest.mark.parametrize(("world", "node_size"), [(2, 1), (4, 2)])
@pytest.mark.slow
def test_under_fsdp1_unused_parameters_move_as_under_adamw(ranks, world, node_size):
    ours, stock = (ranks(world).run(weights_after_branching, "fsdp1", node_size, dense)[0] for dense in (False, True))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)


def poisoned(backend, node_size):
    """Every other step is poisoned on the last rank, so refresh steps and plain ones both are."""
    trainee, clean = probe(backend, node_size, wire_bits=None), probe(backend, node_size, wire_bits=None)
    for step, poison in enumerate([float("nan"), float("inf"), 1e30, float("nan")]):
        before = everything(trainee)
        train_step(trainee, batch(99, 12), poison if dist.get_rank() == dist.get_world_size() - 1 else 1.0)
        assert trainee.optimizer.step_was_skipped and identical(before, everything(trainee))
        train(trainee, [step])
        train(clean, [step])
    assert identical(everything(trainee), everything(clean))
    return trainee.optimizer.stats.skipped_steps, trainee.optimizer.stats.steps


@cases(*ALL)
def test_a_non_finite_step_is_skipped_everywhere(ranks, backend, world, node_size):
    assert set(ranks(world).run(poisoned, backend, node_size)) == {(4, 4)}


def norms(backend, node_size):
    trainee, tokens = probe(backend, node_size, max_grad_norm=0.1), batch(0, 12)
    exact = Probe().double()
    exact(tokens).backward()
    train_step(trainee, tokens)
    if backend.startswith("zero"):
        assert trainee.model.get_global_grad_norm() == trainee.optimizer.stats.grad_norm
    return trainee.optimizer.stats.grad_norm, float(torch.nn.utils.clip_grad_norm_(exact.parameters(), 1))


@cases(*ALL)
def test_the_norm_is_that_of_the_averaged_gradient_before_clipping(ranks, backend, world, node_size):
    alone = ranks(1).run(norms, "ddp", 1)[0][0]
    for logged, exact in ranks(world).run(norms, backend, node_size):
        assert logged == pytest.approx(alone, rel=1e-4)
        assert logged == pytest.approx(exact, rel=0.1) and logged > 0.1
