"""The rule "eigen", on every back end."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.comm.collectives import all_gather
from lowrank_core.comm.collectives import world as everyone
from lowrank_core.method.eigen.reference import Reference
from lowrank_core.method.eigen.slab import WAITS
from lowrank_core.method.projection import BASES
from lowrank_core.planning import eigen
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model, replicas_agree, whole_weights
from lowrank_tools.training.probe import Probe, batch, train_step
from tests.backends import test_checkpoints as checkpoints
from tests.layouts import DISTINCT, cases, everything, identical, probe, train

SHIPPED = {"rule": "eigen", "rank": None, "wire_bits": None, "refresh_every": None, "eps": 1e-8, "max_grad_norm": 0.3}


def with_slabs():
    """The table and the larger matrices are cut, and their last slabs are short."""
    stack = ExitStack()
    stack.enter_context(as_for_a_large_model())
    stack.enter_context(mock.patch.multiple(eigen, LARGEST_SLAB=1400, LARGEST_TABLE_SLAB=1300))
    return stack


def whole_field(engine, shard, field):
    """Return (slabs, ...), put together from the ranks of this node."""
    plan, (span, values) = engine.plan.matrices[shard.name], engine.fields()[shard].get(field, (None, None))
    whole = torch.zeros(plan.slabs, *plan.slab.shapes[field], dtype=torch.float64)
    if span is None:
        return whole
    span.of(whole.view(-1)).copy_(values)
    return all_gather(whole, engine.layout.topology.fast).sum(0)


class Follower:
    """Steps a twin in fp64: a reference for each slab, and torch's AdamW for the rest."""

    def __init__(self, twin, optimizer):
        self.twin, self.engine, self.settings = twin.double(), optimizer.engine, optimizer.settings
        self.nodes, matrices, settings = self.engine.layout.topology.nodes, self.engine.plan.matrices, self.settings
        self.slabs = {}
        for shard in (shard for shard in self.engine.shards if shard.name in matrices):
            slab, bases = matrices[shard.name].slab, [whole_field(self.engine, shard, name) for name in BASES]
            shape = slab.rows, slab.columns
            self.slabs[shard] = [Reference(shape, p, self.nodes, settings.betas[0], settings.eps) for p in zip(*bases)]
        rest = [param for name, param in twin.named_parameters() if name not in matrices and param.requires_grad]
        self.adamw = torch.optim.AdamW(rest, settings.lr, settings.betas, settings.eps, settings.weight_decay)

    def step_beside(self, trainee, tokens):
        engine, strategy, forecast = self.engine, self.engine.strategy, self.engine.expected_clip
        by_batch = zip(strategy.matrices, strategy.schedule.sides(engine.stats.steps + 1))
        sides = {shard: side for matrices, side in by_batch for shard in matrices.shards}
        train_step(trainee, tokens)
        weights = {name: param for name, param in self.twin.named_parameters() if param.requires_grad}
        by_node = [torch.autograd.grad(self.twin(part), list(weights.values())) for part in tokens.chunk(self.nodes)]
        gradients = dict(zip(weights, map(torch.stack, zip(*by_node))))
        clip = min(1.0, self.settings.max_grad_norm / (engine.stats.grad_norm + 1e-6))
        for name, weight in weights.items():
            weight.grad = clip * gradients[name].mean(0)
        self.adamw.step()
        for shard, slabs in self.slabs.items():
            plan, weight = engine.plan.matrices[shard.name], weights[shard.name].detach()
            rows = gradients[shard.name].view(self.nodes, plan.rows, plan.columns)
            parts = F.pad(rows, (0, 0, 0, plan.slabs * plan.slab.rows - plan.rows)).chunk(plan.slabs, 1)
            steps = zip(slabs, parts, whole_field(engine, shard, WAITS) == 0)
            direction = torch.cat(
                [slab.direction(part, due, sides[shard], forecast, clip) for slab, part, due in steps]
            )
            size = self.settings.lr * (0.37 * 1.3 if shard.info.embedding else 0.83 * 0.9)
            weight.mul_(1 - self.settings.lr * self.settings.weight_decay)
            weight.sub_(direction[: plan.rows].view_as(weight), alpha=size)


def untied():
    """Few of its embedding's rows have a gradient at first, and some never do."""
    model = Probe(vocabulary=109)
    model.embedding.weight = torch.nn.Parameter(model.embedding.weight.detach().clone())
    return model


def distance_from_reference(backend, node_size, offload):
    with with_slabs():
        settings = {"rule": "eigen", "rank": 11, "max_grad_norm": 0.3, "offload": offload}
        trainee = probe(backend, node_size, untied(), accumulation=2, **settings)
        follower, start = Follower(untied(), trainee.optimizer), untied().state_dict()
        assert {plan.slabs for plan in follower.engine.plan.matrices.values()} == {1, 2, 3}
        for step in range(7):
            follower.step_beside(trainee, batch(step, 12 if dist.get_world_size() == 3 else 8))
    expected, weights = follower.twin.state_dict(), whole_weights(follower.engine)
    return max(float((w - expected[n]).norm() / (expected[n] - start[n]).norm()) for n, w in weights.items())


@cases("2", "3", "2x2")
@pytest.mark.slow
def test_follows_the_reference(ranks, backend, world, node_size):
    assert max(ranks(world).run(distance_from_reference, backend, node_size, world == 3)) < TOLERANCE


def resumed_exactly(backend, node_size, folder, save, load):
    """A block is frozen across the save, so its state changes owners, is saved while frozen, and comes back."""

    def with_a_block(trainee, model, is_trained):
        for name, param in model.blocks[0].named_parameters():
            param.requires_grad_(is_trained or "weight" not in name or backend not in ("ddp", "fsdp2"))
            param.requires_grad_(param.requires_grad and name != "frozen")
        return trainee

    with with_slabs():
        straight = probe(backend, node_size, model := Probe(), "bf16", **SHIPPED)
        train(straight, range(4))
        train(with_a_block(straight, model, False), range(4, 6))
        save(straight, folder)
        train(straight, [6])
        train(with_a_block(straight, model, True), range(7, 9))

        resumed = probe(backend, node_size, model := Probe(seed=1), "bf16", **SHIPPED)
        load(with_a_block(resumed, model, False), folder)
        train(resumed, [6])
        train(with_a_block(resumed, model, True), range(7, 9))
    return identical(everything(resumed), everything(straight)) and replicas_agree(resumed.optimizer.engine)


@cases("2x2", "3", backends=DISTINCT)
@pytest.mark.slow
def test_resume_and_replicas_are_bit_identical_in_bf16(ranks, tmp_path, backend, world, node_size):
    route = checkpoints.save_own, checkpoints.load_own
    assert all(ranks(world).run(resumed_exactly, backend, node_size, tmp_path / "save", *route))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["plain", "distributed"])
def test_resume_through_state_dicts(ranks, tmp_path, route):
    functions = (getattr(checkpoints, f"{verb}_{route}") for verb in ("save", "load"))
    assert all(ranks(4).run(resumed_exactly, "fsdp2", 2, tmp_path / "save", *functions))


def state_across_a_change_of_owners():
    with with_slabs():
        trainee = probe("ddp", 3, model := Probe(), **SHIPPED)
        train(trainee, range(3))

        def state_of_the_last_block():
            engine = trainee.optimizer.engine
            (shard,) = (shard for shard in engine.shards if shard.name == "blocks.1.up.weight")
            fields = {name: whole_field(engine, shard, name) for name in engine.plan.matrices[shard.name].slab.shapes}
            return fields, engine.fields()[shard]["residual"][0]

        before, old_span = state_of_the_last_block()
        model.blocks[0].experts.requires_grad_(False)
        trainee.backward(lambda model: model(batch(3, 4)) * torch.nan)  # The step follows the change, and is skipped.
        trainee.step()
        after, new_span = state_of_the_last_block()
    return identical(before, after), old_span != new_span


@pytest.mark.slow
def test_state_follows_its_slab_to_another_owner_and_a_bad_step_touches_none(ranks):
    are_identical, have_moved = zip(*ranks(3).run(state_across_a_change_of_owners))
    assert all(are_identical) and any(have_moved)


def restored_from_the_first_rank(path):
    with with_slabs():
        first = probe("ddp", 3, **SHIPPED)
        train(first, range(4))
        if dist.get_rank() == 0:
            torch.save([first.model.state_dict(), first.optimizer.state_dict()], path)
        dist.barrier()
        second, (weights, state) = probe("ddp", 3, Probe(seed=1), **SHIPPED), torch.load(path)
        second.model.load_state_dict(weights)
        second.optimizer.load_state_dict(state)
    return identical(*(each.optimizer.engine.strategy.replicated_state() for each in (first, second)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The residuals")
def test_under_ddp_the_first_rank_saves_every_owners_bases_and_momentum(ranks, tmp_path):
    assert all(ranks(3).run(restored_from_the_first_rank, tmp_path / "save.pt"))


def leg(backend, node_size, source, steps, target):
    """Every node sees the whole batch, so that the number of nodes changes no statistic.

    Return the losses, and all state as it was loaded and as it was saved.
    """
    with with_slabs():
        trainee = probe(backend, node_size, Probe(seed=int(source is not None)), rule="eigen", rank=11)
        if source:
            trainee.load(source)
        loaded = whole_state(trainee.optimizer.engine)
        losses = [train_step(trainee, batch(step, 6).repeat(dist.get_world_size(), 1)) for step in steps]
        trainee.save(target, {})
    return losses, loaded, whole_state(trainee.optimizer.engine)


def whole_state(engine):
    """Return the mean over the nodes of every matrix's fields."""
    state = {}
    for shard in (shard for shard in engine.shards if shard.name in engine.plan.matrices):
        for field in engine.plan.matrices[shard.name].slab.shapes:
            if (of_node := whole_field(engine, shard, field)).numel():
                state[shard.name, field] = all_gather(of_node, everyone()).mean(0)
    return state


@pytest.mark.slow
def test_resizing_and_changing_the_back_end_continue_the_same_run(ranks, tmp_path):
    """Each leg is held to a lone rank from the same save, and has to load all the state that was saved.

    A new node begins with no unsent statistics, so the first refresh after it joins is not quite the lone rank's.
    """
    saved = None
    legs = [(4, "zero3", 2), (3, "fsdp1", 3), (2, "zero2", 1), (4, "fsdp2", 4)]
    for index, (size, backend, node_size) in enumerate(legs):
        source, steps = tmp_path / str(index - 1) if index else None, range(3 * index, 3 * index + 3)
        alone, *_ = ranks(1).run(leg, "ddp", 1, source, steps, tmp_path / f"alone {index}")[0]
        losses, loaded, ended = ranks(size).run(leg, backend, node_size, source, steps, tmp_path / str(index))[0]
        assert losses == pytest.approx(alone, rel=1e-3)
        if saved is not None:
            torch.testing.assert_close(loaded, saved, rtol=1e-6, atol=1e-7)
        saved = ended


def test_a_group_may_keep_the_default_rule_beside_it_within_one_budget():
    model = Probe()
    groups = [{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "rule": "adam"}]
    optimizer = fsdp_lowrank.wrap(model, groups, rule="eigen", bits=3, lr=0.02)
    losses = []
    for step in range(40):
        losses.append((loss := model(batch(step, 16))).item())
        loss.backward()
        optimizer.step()
    assert "exp_avg_sq" in optimizer.state[model.head.weight] and list(optimizer.stats.captured) == ["embedding.weight"]
    assert "exp_avg_sq" not in optimizer.state[model.blocks[0].up.weight] and losses[-1] < 0.75 * losses[0]
    assert 2.7 < 8 * optimizer.engine.plan.average_bytes / sum(s.info.numel for s in optimizer.engine.shards) <= 3


def test_a_run_goes_on_with_another_budget_and_all_its_state(tmp_path):
    first, second = (fsdp_lowrank.wrap(model := Probe(), rule="eigen", bits=bits) for bits in (2.4, 1.4))
    for step in range(4):
        model(batch(step, 8)).backward()
        second.step()
    fsdp_lowrank.save_checkpoint(tmp_path, second)
    fsdp_lowrank.load_checkpoint(tmp_path, first)
    assert identical(*(everything(SimpleNamespace(optimizer=each)) for each in (first, second)))
    assert first.engine.plan.average_bytes > 1.6 * second.engine.plan.average_bytes


def test_clipping_by_hand_is_the_same_as_by_the_setting():
    models = [Probe().double(), Probe().double()]
    optimizers = [
        fsdp_lowrank.wrap(model, rule="eigen", wire_bits=32, rank=11, max_grad_norm=limit)
        for model, limit in zip(models, (0.1, None))
    ]
    start = copy.deepcopy(models[0].state_dict())
    for step in range(5):
        for model, optimizer in zip(models, optimizers):
            model(batch(step, 8)).backward()
            if model is models[1]:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    first, second = (model.blocks[0].up.weight - start["blocks.0.up.weight"] for model in models)
    assert (first - second).norm() < 1e-4 * first.norm()


@pytest.mark.parametrize(
    ("setting", "value"), [("local_steps", 4), ("residual", False), ("equalize", False), ("preset", "tsr-adam")]
)
def test_what_it_does_not_go_with_is_refused_by_name(setting, value):
    model = Probe()
    with pytest.raises(LowRankError, match=setting):
        fsdp_lowrank.wrap(model, [{"params": model.parameters(), "rule": "eigen"}], **{setting: value})
