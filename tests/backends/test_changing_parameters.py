"""Parameters that are frozen, unfrozen, added, replaced or reloaded during a run, and gradients from elsewhere."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_tools.training.probe import SETTINGS, Probe, batch
from lowrank_tools.training.whole_state import replicas_agree
from tests.layouts import everything, identical, probe, train
from tests.scripts import WORLDS, Script, mine, on

ALL_DENSE = {"dense": ["*"], "wire_bits": 32}


def set_trainable(block, trainable):
    for name, param in block.named_parameters():
        param.requires_grad_(trainable and name != "frozen")


def with_changes(step, module, optimizer):
    """Block 0 joins at step 2, in a group of its own. Block 1 begins at step 1, and pauses for steps 3 and 4."""
    set_trainable(module.blocks[1], step in (1, 2) or step > 4)
    if step == 2:
        set_trainable(module.blocks[0], True)
        optimizer.add_param_group({"params": list(module.blocks[0].parameters()), "lr": 0.02})


def at_first(module):
    for block in module.blocks:
        set_trainable(block, False)
    return [param for name, param in module.named_parameters() if "blocks.0" not in name]


def like_adamw(kind):
    module, twin = Probe(), Probe()
    at_first(module)
    script = Script(kind, module)
    script.with_lowrank(at_first(module), **ALL_DENSE)
    adamw = torch.optim.AdamW(at_first(twin), **{key: SETTINGS[key] for key in ("lr", "eps", "weight_decay")})
    for step in range(7):
        with_changes(step, module, script.optimizer)
        with_changes(step, twin, adamw)
        script.train([step])
        twin(batch(step, 24)).backward()
        norm = nn.utils.get_total_norm([param.grad for param in twin.parameters() if param.grad is not None])
        assert script.optimizer.stats.grad_norm == pytest.approx(float(norm), rel=1e-3)
        adamw.step()
        adamw.zero_grad()
    torch.testing.assert_close(script.weights(), dict(twin.named_parameters()), atol=2e-5, rtol=0)


@on()
@pytest.mark.filterwarnings("ignore")
def test_with_nothing_compressed_every_change_has_the_effect_that_it_has_on_adamw(ranks, kind):
    ranks(WORLDS[kind]).run(like_adamw, kind)


def test_a_matrix_that_joins_late_starts_as_at_step_one_and_the_others_keep_their_state():
    def moves(joins_at):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Linear(40, 40, bias=False) for _ in range(2))
        model[1].requires_grad_(joins_at == 0)
        optimizer = fsdp_lowrank.wrap(model, **SETTINGS | {"max_grad_norm": 1e9, "refresh_every": 2})
        history = []
        for step in range(joins_at + 6):
            model[1].requires_grad_(step >= joins_at)
            inputs = [torch.randn(8, 40, generator=torch.Generator().manual_seed(s)) for s in (step, step - joins_at)]
            sum(layer(x).square().mean() for layer, x in zip(model, inputs)).backward()
            optimizer.step()
            history.append([layer.weight.detach().clone() for layer in model])
        return history[5][0], history[-1][1]

    torch.testing.assert_close(moves(3), moves(0), atol=1e-6, rtol=0)


def resumed_after_changes(kind, folder):
    def begin(seed):
        at_first(module := Probe(seed=seed))
        return Script(kind, module).with_lowrank(compression=4, rank=None, wire_bits=None, refresh_every=None)

    def go(script, steps):
        for step in steps:
            set_trainable(script.module.blocks[1], step >= 2)
            script.train([step])

    straight, resumed = begin(0), begin(1)
    go(straight, range(5))
    fsdp_lowrank.save_checkpoint(folder, straight.optimizer)
    fsdp_lowrank.load_checkpoint(folder, resumed.optimizer)
    for script in (straight, resumed):
        go(script, range(5, 8))
    return identical(everything(straight), everything(resumed)) and replicas_agree(resumed.optimizer.engine)


@on("ddp", "hybrid", "zero2")
def test_a_run_resumes_exactly_though_it_began_with_other_parameters_and_a_budget(ranks, tmp_path, kind):
    assert all(ranks(WORLDS[kind]).run(resumed_after_changes, kind, tmp_path))


def test_a_refused_load_that_needed_another_engine_leaves_the_state_as_it_was():
    def begin(trainable, **settings):
        set_trainable((model := Probe()).blocks[0], trainable)
        optimizer = fsdp_lowrank.wrap(model, **SETTINGS | settings)
        model(batch(0, 4)).backward()
        optimizer.step()
        return optimizer

    optimizer = begin(False)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(LowRankError, match="has Muon in the checkpoint"):
        optimizer.load_state_dict(begin(True, rule="muon").state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], before, atol=0, rtol=0)


def fsdp1_unfrozen(node_size):
    set_trainable((model := Probe()).blocks[0], False)
    trainee = probe("fsdp1", node_size, model)
    train(trainee, range(2))
    before = trainee.weights()
    set_trainable(model.blocks[0], True)
    set_trainable(model.blocks[1], False)
    train(trainee, range(2, 6))
    return [
        float((before[name] - trainee.weights()[name]).abs().max())
        for name in ("blocks.0.up.weight", "blocks.1.up.weight")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("node_size", [1, 2], ids=["flat", "hybrid"])
def test_fsdp1_follows_too(ranks, node_size):
    unfrozen, frozen = ranks(4).run(fsdp1_unfrozen, node_size)[0]
    assert unfrozen > 0.01 and frozen == 0


def with_assigned_gradients(kind):
    script, control = Script(kind).with_lowrank(), Script(kind).with_lowrank()
    params = [param for param in script.module.parameters() if param.requires_grad]
    for step in range(4):
        for param, gradient in zip(params, torch.autograd.grad(script.module(mine(step)), params)):
            param.grad = gradient
        script.step()
    control.train(range(4))
    torch.testing.assert_close(script.weights(), control.weights(), atol=1e-5, rtol=0)
    script.backward(4)
    params[0].grad = torch.ones_like(params[0])
    with pytest.warns(UserWarning, match="adds the two") if kind == "zero2" else nullcontext():
        script.step()


@on("plain", "ddp", "zero2")
def test_assigned_gradients_count_as_those_of_backward_do(ranks, kind):
    ranks(WORLDS[kind]).run(with_assigned_gradients, kind)


def without_gradients(kind):
    script = Script(kind).with_lowrank()
    script.train([0])
    before = everything(script)
    with pytest.warns(UserWarning, match="no gradient on any rank"):
        script.step()
    assert identical(before, everything(script))
    script.train([1])
    return script.optimizer.stats.steps


@on()
def test_a_step_with_no_gradient_changes_nothing_and_says_so(ranks, kind):
    assert set(ranks(WORLDS[kind]).run(without_gradients, kind)) == {2}


def with_a_replaced_layer(kind):
    script = Script(kind).with_lowrank()
    script.train([0])
    if kind in ("hybrid", "flat"):
        script.module.load_state_dict(copy.deepcopy(script.module.state_dict()), assign=True)
    else:
        script.module.blocks[0].gain = nn.Parameter(torch.ones(1))
    with pytest.raises(LowRankError, match="no longer the tensor that the optimizer holds"):
        script.train([1])
    return script.optimizer.stats.steps


@on("plain", "ddp", "hybrid", "zero2")
def test_a_replaced_parameter_stops_the_run_on_every_rank(ranks, kind):
    assert set(ranks(WORLDS[kind]).run(with_a_replaced_layer, kind)) == {1}


def with_a_larger_vocabulary_and_a_layer_less(kind):
    script = Script(kind).with_lowrank()
    script.train(range(2))
    weight = script.module.head.weight
    weight.data = torch.cat([weight.data, weight.data[:9]])
    del script.module.blocks[1]
    before = weight.detach().clone()
    with pytest.warns(UserWarning, match="embedding.weight has changed its shape"):
        script.train(range(2, 4))
    return bool((weight != before)[-9:].all()) and replicas_agree(script.optimizer.engine)


@on("plain", "zero2")
def test_a_resized_parameter_goes_on_and_a_deleted_one_is_dropped(ranks, kind):
    assert all(ranks(WORLDS[kind]).run(with_a_larger_vocabulary_and_a_layer_less, kind))


def beside_a_second_optimizer(kind, averages):
    script = Script(kind)
    other = script.module.blocks[0].up.weight
    sgd = torch.optim.SGD([other], lr=0.1)
    script.with_lowrank(param for param in script.module.parameters() if param is not other)
    try:
        for step in range(4):
            script.backward(step)
            if averages:
                dist.all_reduce(other.grad)
            sgd.step()
            sgd.zero_grad()
            script.step()
    except LowRankError as error:
        return str(error)


@on("plain", "ddp", "hybrid", "zero2")
def test_a_parameter_that_nobody_synchronises_stops_the_run(ranks, kind):
    for message in ranks(WORLDS[kind]).run(beside_a_second_optimizer, kind, False):
        assert "blocks.0.up.weight differs between ranks" in message


def test_one_that_the_script_synchronises_does_not(ranks):
    assert not any(ranks(4).run(beside_a_second_optimizer, "ddp", True))


def test_groups_may_be_replaced():
    optimizer = fsdp_lowrank.wrap(model := Probe(), **SETTINGS)
    (group,), rest = optimizer.param_groups, list(model.blocks.parameters())
    optimizer.param_groups = [group | {"params": rest}, group | {"params": [model.head.weight], "lr": 0.0}]
    before = copy.deepcopy(model)
    model(batch(0, 4)).backward()
    optimizer.step()
    assert torch.equal(model.head.weight, before.head.weight)
    assert not torch.equal(model.blocks[0].up.weight, before.blocks[0].up.weight)


def test_a_model_may_be_frozen_for_another_models_pass():
    def trained(freezes):
        optimizer = fsdp_lowrank.wrap(model := Probe(), **SETTINGS)
        engine = optimizer.engine
        for step in range(3):
            set_trainable(model.blocks[0], not freezes)
            model(batch(9, 4)).backward()
            set_trainable(model.blocks[0], True)
            optimizer.zero_grad()
            model(batch(step, 4)).backward()
            set_trainable(model.blocks[1], not freezes)  # As for AdamW, that is too late for this step.
            optimizer.step()
            set_trainable(model.blocks[1], True)
        assert optimizer.engine is engine
        return model.state_dict()

    assert identical(trained(True), trained(False))


@pytest.mark.parametrize("loaded", ["others", "the same"])
def test_rounding_remainders_go_when_other_weights_are_loaded(loaded):
    model = Probe().bfloat16()
    optimizer = fsdp_lowrank.wrap(model, **SETTINGS)
    model(batch(0, 4)).backward()
    optimizer.step()
    masters, own = optimizer.engine.masters, copy.deepcopy(model.state_dict())
    (shard,) = (shard for shard in optimizer.engine.shards if shard.name == "embedding.weight")
    before = masters.read(shard)
    model.load_state_dict({name: torch.zeros_like(value) for name, value in own.items()})
    if loaded == "the same":
        model.load_state_dict(own)
    optimizer.param_groups[0]["lr"] = 0.0
    model(batch(1, 4)).backward()
    optimizer.step()
    assert torch.equal(masters.read(shard), before * (loaded == "the same"))


def test_clipping_a_gradient_that_is_not_finite_raises_torchs_own_error():
    optimizer = fsdp_lowrank.wrap(model := Probe())
    (model(batch(0, 4)) * torch.inf).backward()
    with pytest.raises(RuntimeError, match="non-finite, so it cannot be clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    assert optimizer.step_was_skipped


def norm_with_a_divide_factor(kind):
    norms = []
    for factor in (None, 0.5):
        script = Script(kind).with_lowrank()
        for module in (*script.module.blocks, script.module) if factor else ():
            module.set_gradient_divide_factor(factor)
            module.set_force_sum_reduction_for_comms(True)
        script.train([0])
        norms.append(script.optimizer.stats.grad_norm)
    return norms[1] / norms[0]


@on("hybrid", "flat", quick=["hybrid"])
def test_fsdp2s_divide_factor_replaces_the_mean(ranks, kind):
    assert ranks(WORLDS[kind]).run(norm_with_a_divide_factor, kind)[0] == pytest.approx(WORLDS[kind] / 0.5, rel=1e-3)
