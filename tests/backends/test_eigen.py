"""The rule "eigen", on every back end."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fsdp_lowrank
from benchmarks.harness.panel.threaded_nodes import plan_for
from lowrank_core import LowRankError
from lowrank_core.comm.collectives import all_gather
from lowrank_core.comm.collectives import world as everyone
from lowrank_core.planning import eigen
from lowrank_core.settings import read_settings
from lowrank_tools.training import audit
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.probe import Probe, batch, train_step
from lowrank_tools.training.whole_state import replicas_agree, whole_field
from tests.backends import test_checkpoints as checkpoints
from tests.layouts import DISTINCT, cases, everything, identical, probe, train

SHIPPED = {"rule": "eigen", "rank": None, "wire_bits": None, "refresh_every": None, "eps": 1e-8, "max_grad_norm": 0.3}


def with_slabs():
    """The table and the larger matrices are cut, and their last slabs are short."""
    stack = ExitStack()
    stack.enter_context(as_for_a_large_model())
    stack.enter_context(mock.patch.multiple(eigen, LARGEST_SLAB=1400, LARGEST_TABLE_SLAB=1300))
    return stack


def untied():
    """Few of its embedding's rows have a gradient at first, and some never do."""
    model = Probe(vocabulary=109)
    model.embedding.weight = torch.nn.Parameter(model.embedding.weight.detach().clone())
    return model


def distance_from_reference(backend, node_size, offload):
    with with_slabs():
        settings = {"rank": 11, "max_grad_norm": 0.3, "offload": offload, "node_size": node_size}
        plans = plan_for(untied(), read_settings({"rank": 11})).matrices
        assert {plan.slabs for plan in plans.values()} == {1, 2, 3}
        return audit.distance_from_reference(Setup(backend, settings, accumulation=2), untied(), steps=7)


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
    """Each leg is held to a lone rank from the same save, and has to load all the state that was saved."""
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


def test_a_group_may_have_the_rule_adam_beside_it_within_one_budget():
    model = Probe()
    groups = [{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "rule": "adam"}]
    optimizer = fsdp_lowrank.wrap(model, groups, rule="eigen", bits=3, lr=0.02)
    losses = []
    for step in range(40):
        losses.append((loss := model(batch(step, 16))).item())
        loss.backward()
        optimizer.step()
    assert "exp_avg_sq" in optimizer.state[model.head.weight]
    assert optimizer.stats.captured.keys() == optimizer.engine.plan.matrices.keys()
    assert "exp_avg_sq" not in optimizer.state[model.blocks[0].up.weight] and losses[-1] < 0.75 * losses[0]
    assert 2.7 < 8 * optimizer.engine.plan.average_bytes / sum(s.info.numel for s in optimizer.engine.shards) <= 3


def captured_shares():
    """The gradients of the first layer lie in two directions, and those of the others in all."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3)))
    optimizer, plane = fsdp_lowrank.wrap(model, node_size=2), torch.randn(2, 64)
    for _ in range(48):
        gradients = [torch.randn(64, 2) @ plane, *torch.randn(2, 64, 64)]
        torch.autograd.backward(list(model.parameters()), gradients)
        optimizer.step()
    return list(optimizer.stats.captured.values())


def test_the_captured_share_is_that_of_the_strong_directions_whoever_owns_them(ranks):
    first, second = ranks(2).run(captured_shares)
    assert first == second and first[0] > 0.9 and first[1:] == pytest.approx([1 / 8, 1 / 8], rel=0.15)


def test_a_run_of_the_rule_adam_goes_on_exactly_with_no_rule_set(tmp_path):
    def trained(optimizer, model, steps):
        for step in steps:
            model(batch(step, 8)).backward()
            optimizer.step()
            model.blocks[0].up.requires_grad_(step > 4)
        return everything(SimpleNamespace(optimizer=optimizer))

    old = fsdp_lowrank.wrap(model := Probe(), rule="adam", bits=4)
    trained(old, model, range(4))
    fsdp_lowrank.save_checkpoint(tmp_path, old)
    expected = trained(old, model, range(4, 8))
    new = fsdp_lowrank.wrap(model := Probe(seed=1), bits=4)
    assert set(new.engine.plan.rules.values()) == {"eigen"}
    model.blocks[0].up.requires_grad_(False)
    fsdp_lowrank.load_checkpoint(tmp_path, new)
    assert identical(trained(new, model, range(4, 8)), expected)


def test_a_run_of_the_eigen_rule_is_refused_under_another(tmp_path):
    fsdp_lowrank.save_checkpoint(tmp_path, fsdp_lowrank.wrap(Probe()))
    with pytest.raises(LowRankError, match="Eigen in the checkpoint and Adam now"):
        fsdp_lowrank.load_checkpoint(tmp_path, fsdp_lowrank.wrap(Probe(), rule="adam"))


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
def test_what_it_does_not_go_with_changes_the_default_and_is_refused_by_name(setting, value):
    assert read_settings({setting: value}).rule == "adam" and read_settings({"rank": 8}).rule == "eigen"
    model = Probe()
    with pytest.raises(LowRankError, match=setting):
        fsdp_lowrank.wrap(model, [{"params": model.parameters(), "rule": "eigen"}], **{setting: value})
