"""A budget that changes during a run: by `set_bits`, by a schedule, on a resume, and to follow the link."""

import json
import logging
import threading
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lowrank_core import LowRankError
from lowrank_core.comm.peers import Peers
from lowrank_core.log import logger
from lowrank_tools.training import models
from lowrank_tools.training.audit import as_for_a_large_model, audit_error_feedback
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch, train_step
from lowrank_tools.training.whole_state import replicas_agree
from tests import huggingface
from tests.backends import test_checkpoints as checkpoints
from tests.layouts import cases, everything, identical, train

WAYS = {"eigen": {}, "adam": {"rule": "adam"}, "muon": {"rule": "muon"}, "local": {"local_steps": 3, "sync_delay": 2}}
BUDGETS = {"eigen": (1.6, 0.7), "adam": (3.0, 1.2), "muon": (3.0, 1.2), "local": (0.8, 0.3)}
"""A large and a small one. Vectors take much of so small a model's."""


def start(backend, node_size, way, bits, seed=0, dtype="fp32", **more):
    settings = {"lr": 0.01, "max_grad_norm": 1.0, "node_size": node_size, "bits": bits} | WAYS[way] | more
    return prepare(Probe(width=64, seed=seed), Setup(backend, settings, dtype=dtype))


def payload(stats):
    return stats.bytes_sent - stats.bytes_by_kind["control"]


def down_and_up(way, large, small):
    """Return the bits of each third of the run, and the validation loss after each step."""
    model = models.build_llama(models.llama_config(models.PRESETS["micro"], 128), 0)
    trainee = prepare(model, Setup("ddp", {"lr": 3e-3, "max_grad_norm": 1.0, "bits": large} | WAYS[way]))
    optimizer, sent, losses = trainee.optimizer, [], []
    for third, bits in enumerate((large, small, large)):
        optimizer.set_bits(bits)
        before = payload(optimizer.stats)
        for step in range(24 * third, 24 * (third + 1)):
            trainee.backward(partial(models.next_token_loss, windows=batch(step, 48).chunk(2)[dist.get_rank()]))
            trainee.step()
            with torch.no_grad(), optimizer.shared_weights():
                losses.append(float(models.next_token_loss(trainee, batch(999, 64))))
        sent.append(8 * (payload(optimizer.stats) - before) / 24 / optimizer.engine.plan.parameters)
    return sent, losses, optimizer.stats.budgets, replicas_agree(optimizer.engine)


@pytest.mark.parametrize("way", ["eigen", *(pytest.param(way, marks=pytest.mark.slow) for way in list(WAYS)[1:])])
def test_the_bytes_follow_set_bits_in_both_directions_and_the_loss_does_not_jump(ranks, way):
    large, small = (0.8, 0.2) if way == "local" else (1.07, 0.32)
    sent, losses, budgets, agree = ranks(2).run(down_and_up, way, large, small)[0]
    assert 0.8 * small < sent[1] < 1.05 * small and 0.8 * large < sent[2] < 1.05 * large
    assert budgets == {0: large, 24: small, 48: large} and agree
    for change in (24, 48):
        assert max(losses[change : change + 8]) < 1.03 * max(losses[change - 4 : change])


def balance(backend, node_size, rule):
    schedule = {"0": 3, "5": 1.6, "11": 3} if rule == "adam" else {"0": 1.6, "5": 0.9, "11": 1.6}
    with as_for_a_large_model():
        settings = {"rule": rule, "node_size": node_size, "max_grad_norm": 0.3, "bits": schedule, "rank": None}
        return audit_error_feedback(Setup(backend, settings), steps=18)


@cases("2x2", backends=["fsdp2"])
@pytest.mark.parametrize(("rule", "tolerance"), [("adam", 1e-4), ("eigen", 2e-2)], ids=["adam", "eigen"])
@pytest.mark.slow
def test_the_error_feedback_balances_across_changes(ranks, backend, world, node_size, rule, tolerance):
    audit = ranks(world).run(balance, backend, node_size, rule)[0]
    assert audit.error < tolerance and audit.replicas_agree


def all_state(trainee):
    trainee.optimizer.synchronize()
    return everything(trainee)


def resumed_after_changes(backend, node_size, way, folder, save, load):
    """One run changes its budget before a save. A resume and a replay must end with its bits."""
    large, small = BUDGETS[way]
    straight = start(backend, node_size, way, large, dtype="bf16")
    train(straight, range(4))
    straight.optimizer.set_bits(small)
    train(straight, range(4, 7))
    save(straight, folder)
    train(straight, range(7, 9))

    unchanged = start(backend, node_size, way, large, seed=1, dtype="bf16")
    load(unchanged, folder)
    train(unchanged, range(7, 9))

    scheduled = start(backend, node_size, way, straight.optimizer.stats.budgets, dtype="bf16")
    train(scheduled, range(9))

    other = start(backend, node_size, way, 0.8 * large, seed=1, dtype="bf16")
    load(other, folder)
    train(other, range(7, 9))
    assert other.optimizer.stats.budgets == {0: large, 4: small, 7: 0.8 * large} and other.optimizer.stats.steps == 9
    assert other.optimizer.engine.plan.planned_bits > small and replicas_agree(other.optimizer.engine)
    expected = all_state(straight)
    return identical(all_state(unchanged), expected), identical(all_state(scheduled), expected)


@pytest.mark.parametrize(
    ("backend", "world", "way", "route"),
    [
        ("zero2", 2, "eigen", "own"),
        ("zero3", 4, "adam", "own"),
        ("fsdp2", 4, "eigen", "distributed"),
        ("fsdp1", 4, "muon", "own"),
        ("ddp", 4, "adam", "plain"),
        ("fsdp2", 4, "local", "own"),
        ("zero2", 2, "local", "own"),
    ],
)
@pytest.mark.slow
def test_a_resume_keeps_the_budget_that_was_set_unless_the_settings_are_new(
    ranks, tmp_path, backend, world, way, route
):
    save, load = (getattr(checkpoints, f"{verb}_{route}") for verb in ("save", "load"))
    results = ranks(world).run(resumed_after_changes, backend, world // 2, way, tmp_path / "save", save, load)
    assert results == [(True, True)] * world


def state_across_a_change(way):
    trainee = start("ddp", 1, way, BUDGETS[way][0])
    train(trainee, range(6))
    optimizer, weight = trainee.optimizer, trainee.optimizer.param_groups[0]["params"][0]
    before = {name: values.clone() for name, values in optimizer.state[weight].items()}
    optimizer.set_bits(BUDGETS[way][1])
    return before, dict(optimizer.state[weight])


@pytest.mark.parametrize("way", ["eigen", "adam"])
def test_the_moments_and_the_residual_are_kept(ranks, way):
    before, after = ranks(2).run(state_across_a_change, way)[0]
    for name in ("exp_avg", "exp_avg_sq") if way == "adam" else ():
        old, new = (round(len(each[name]) ** 0.5) for each in (before, after))
        assert new < old
        before[name] = before[name].view(old, old)[:new, :new].flatten()
    assert before["residual"].any() and before["exp_avg"].any() and identical(before, after)


def set_in_the_middle_of_a_step():
    trainee = start("ddp", 1, "eigen", 1.6)
    train(trainee, range(3))
    trainee.backward(lambda model: model(batch(3, 4)))
    trainee.optimizer.set_bits(0.7)
    trainee.step()
    refusals = []
    for bits in (0.7 + dist.get_rank(), 0.001, "auto", -1):
        with pytest.raises(LowRankError) as caught:
            trainee.optimizer.set_bits(bits)
        refusals.append(str(caught.value))
    train(trainee, [4])
    return trainee.optimizer.stats.budgets, refusals


def test_a_step_that_has_begun_keeps_its_budget_and_a_bad_one_changes_nothing(ranks):
    for budgets, refusals in ranks(2).run(set_in_the_middle_of_a_step):
        assert budgets == {0: 1.6, 4: 0.7}
        assert all(map(str.__contains__, refusals, ("disagree", "needs at least", "a number", "a number")))


def on_a_link_that_changes(way):
    """For 30 steps, the first budget takes 0.5 s to cross the link."""
    trainee = start("ddp", 1, way, "auto", max_bits=BUDGETS[way][0])
    optimizer, said, one_at_a_time = trainee.optimizer, [], threading.Lock()
    seconds_a_byte, swap = 0.5 / optimizer.engine.plan.average_bytes, Peers.swap

    def slowly(peers, outgoing, *more):
        with one_at_a_time if outgoing else nullcontext():
            time.sleep(slowness * seconds_a_byte * sum(each.nbytes for each in outgoing.values()))
        swap(peers, outgoing, *more)

    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    with mock.patch.object(Peers, "swap", slowly), mock.patch.object(logger, "handlers", [handler]):
        for step in range(45):
            slowness = 5 <= step < 35
            train_step(trainee, batch(step, 24))
    replay = start("ddp", 1, way, json.loads(json.dumps(optimizer.stats.budgets)))
    train(replay, range(45))
    return optimizer.stats.budgets, said, identical(all_state(replay), all_state(trainee))


@pytest.mark.parametrize("way", ["eigen", "local"])
@pytest.mark.slow
def test_auto_follows_a_link_on_all_nodes_at_once_and_can_be_replayed(ranks, way):
    (budgets, said, is_replayed), (other, _, _) = ranks(2).run(on_a_link_that_changes, way)
    lowest = min(budgets, key=budgets.get)
    assert budgets == other and is_replayed and 5 < lowest <= 35 and budgets[lowest] < budgets[0] / 2
    assert sum("the budget is" in line for line in said) == len(budgets) - 1
    assert any("goes no lower" in line and "'local_steps'" in line for line in said)


def trainer_with(name, folder, bits, checkpoint=None):
    with huggingface.route(name, bits=bits) as arguments:
        trainer = huggingface.make_trainer(None, folder, save_steps=3, **arguments)
        trainer.train(checkpoint)
        return huggingface.bare(trainer).stats.budgets, trainer.state.log_history


@pytest.mark.parametrize("name", ["zero3", "ddp"])
@pytest.mark.slow
def test_trainer_takes_auto_and_resumes_with_another_budget(ranks, tmp_path, name):
    (_, logs), _ = ranks(2).run(trainer_with, name, tmp_path, "auto")
    (budgets, later), _ = ranks(2).run(trainer_with, name, tmp_path, 0.5, str(tmp_path / "checkpoint-3"))
    assert budgets == {0: 1.07, 3: 0.5} and later[3]["loss"] == logs[3]["loss"]
    assert later[3]["learning_rate"] == logs[3]["learning_rate"]
    assert later[2]["lowrank_bits"] > 1 and 0.4 < later[5]["lowrank_bits"] <= 0.5
    assert later[5]["lowrank_link_mbits"] > 0 < later[5]["lowrank_link_headroom"]
