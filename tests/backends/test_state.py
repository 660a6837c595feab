"""`optimizer.state`, saves by one rank, and all that a save must hold."""

import copy
import warnings
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_tools.training.probe import SETTINGS, Probe, batch
from tests.layouts import everything, identical
from tests.scripts import WORLDS, Script, on

LOCAL = {"rank": None, "refresh_every": None, "local_steps": 3}
RESETS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "replace": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "zero": lambda optimizer: [value.zero_() for state in optimizer.state.values() for value in state.values()],
    "zeros like the parameter": lambda optimizer: [
        state.update(dict.fromkeys(state, torch.zeros_like(param))) for param, state in optimizer.state.items()
    ],
}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("adam", {"exp_avg": (25,), "exp_avg_sq": (25,), "residual": (41, 35)}),
        ("eigen", {"exp_avg": (48 * 40,), "residual": (48 * 40,)}),
    ],
)
def test_the_state_has_the_moments_by_adamws_names(rule, expected):
    optimizer = fsdp_lowrank.wrap(model := Probe(), rule=rule, **SETTINGS)
    model(batch(0, 4)).backward()
    optimizer.step()
    vector, matrix = model.blocks[0].up.bias, model.blocks[0].up.weight
    torch.testing.assert_close(optimizer.state[vector]["exp_avg"], 0.1 * vector.grad)
    shapes = {name: tuple(value.shape) for name, value in optimizer.state[matrix].items()}
    assert shapes == {"step": (), **expected}
    assert optimizer.state[matrix]["step"] == 1 and optimizer.state[matrix]["residual"].any()
    optimizer.state[matrix]["exp_avg"] = torch.ones_like(matrix)
    with pytest.raises(LowRankError, match="Edit the tensor in place"):
        optimizer.step()


def after_a_reset(kind, reset, settings):
    """With no momentum and no residual left, a gradient of zero moves nothing. Then training goes on."""
    script = Script(kind).with_lowrank(weight_decay=0.0, **settings)
    script.train(range(2))
    RESETS[reset](script.optimizer)
    before, loss = script.weights(), 0 * script.model(batch(0, 4))
    getattr(script.model, "backward", torch.Tensor.backward)(loss)
    script.step()
    assert "local_steps" in settings or identical(before, script.weights())
    assert not any(state["exp_avg_sq"].any() for state in script.optimizer.state.values() if "exp_avg_sq" in state)
    losses = script.train(range(3, 12))
    assert losses[-1] < losses[0]


@pytest.mark.slow
@on("ddp", "hybrid", "zero2", "zero3", quick=("zero2",))
def test_each_way_of_resetting_the_state_works(ranks, kind):
    for reset in list(RESETS)[: 3 if kind in ("hybrid", "zero3") else None]:
        ranks(WORLDS[kind]).run(after_a_reset, kind, reset, {})
    ranks(4).run(after_a_reset, kind, "clear", LOCAL)


def saved_by_rank_0(way, settings, path):
    def begin(seed):
        script = Script("ddp", Probe(seed=seed))
        return script.with_adamw() if way == "enable" else script.with_lowrank(**settings)

    own = {key: value for key, value in (SETTINGS | settings).items() if key not in ("lr", "eps", "weight_decay")}
    with fsdp_lowrank.enable(node_size=2, **own), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (straight := begin(0)).train(range(7))
        if dist.get_rank() == 0:
            torch.save([straight.module.state_dict(), straight.optimizer.state_dict()], path)
        dist.barrier()
        resumed, saved = begin(1), torch.load(path, weights_only=True)
        resumed.module.load_state_dict(saved[0])
        resumed.optimizer.load_state_dict(saved[1])
        resumed.model(batch(0, 4))
        assert identical(resumed.module.state_dict(), saved[0])
        states = [
            [list(each.optimizer.state[p].items()) for p in each.module.parameters()] for each in (straight, resumed)
        ]
        for before, after in zip(*states) if dist.get_rank() < 2 or "local_steps" not in settings else ():
            kept = [name for name, _ in before if name != "lowrank" and (name != "residual" or dist.get_rank() == 0)]
            assert all(torch.equal(dict(before)[name], dict(after)[name]) for name in kept)
        assert resumed.train(range(7, 12)) == pytest.approx(straight.train(range(7, 12)), rel=0.1)
    return resumed.optimizer.stats.steps


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("wrap", {}),
        ("enable", LOCAL),
        pytest.param("wrap", {"rule": "muon", "offload": True}, marks=pytest.mark.slow),
        pytest.param("wrap", LOCAL, marks=pytest.mark.slow),
    ],
)
def test_under_ddp_rank_0s_state_dict_has_all_moments(ranks, tmp_path, way, settings):
    assert ranks(4).run(saved_by_rank_0, way, settings, tmp_path / "saved.pt") == [12] * 4


def resumed_while_frozen(kind, settings, folder):
    def go(script, steps):
        for step in steps:
            script.module.blocks[1].up.requires_grad_(step not in (3, 4, 5))
            script.train([step])

    straight, resumed = (Script(kind, Probe(seed=seed)).with_lowrank(**settings) for seed in range(2))
    go(straight, range(5))
    if folder:
        fsdp_lowrank.save_checkpoint(folder, straight.optimizer)
        fsdp_lowrank.load_checkpoint(folder, resumed.optimizer)
    else:
        resumed.module.load_state_dict(copy.deepcopy(straight.module.state_dict()))
        resumed.optimizer.load_state_dict(copy.deepcopy(straight.optimizer.state_dict()))
    for script in (straight, resumed):
        go(script, range(5, 9))
    return identical(everything(straight), everything(resumed)) and identical(straight.weights(), resumed.weights())


@on("ddp", "hybrid", "zero2", quick=("ddp",))
@pytest.mark.slow
def test_the_state_of_a_frozen_parameter_is_in_the_save(ranks, tmp_path, kind):
    for settings, folder in (({}, tmp_path), ({}, None), (LOCAL, tmp_path / "local")):
        assert all(ranks(4).run(resumed_while_frozen, kind, settings, folder)), (settings, folder)


def test_of_several_saves_the_last_made_loads_even_if_another_has_more_steps(tmp_path):
    def save(name, steps):
        optimizer = fsdp_lowrank.wrap(model := Probe(), **SETTINGS)
        for step in range(steps):
            model(batch(step, 4)).backward()
            optimizer.step()
        fsdp_lowrank.save_checkpoint(tmp_path / name, optimizer, name)
        return optimizer

    save("first", 1), save("abandoned", 3)
    assert fsdp_lowrank.load_checkpoint(tmp_path, save("after the rollback", 2)) == "after the rollback"


@pytest.mark.parametrize("way", ["wrap", "enable", "joint"])
def test_hooks_of_state_dicts_run_and_a_later_group_gets_the_scripts_defaults(way):
    model, calls = Probe(), []
    first, *others = [model.blocks[0].parameters(), *([model.head.parameters()] if way == "joint" else [])]
    with fsdp_lowrank.enable():
        options = {"lr": 0.3, "weight_decay": 0.7}
        optimizer = fsdp_lowrank.wrap(model, first, **options) if way == "wrap" else torch.optim.AdamW(first, **options)
        others = list(map(torch.optim.AdamW, others))
        optimizer.register_state_dict_post_hook(lambda _, state_dict: state_dict.update(mine=5))
        optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: calls.append(state_dict["mine"]))
        model(batch(0, 4))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": model.blocks[1].parameters()})
    assert calls == [5] and options.items() <= optimizer.param_groups[-1].items()
    with pytest.raises(LowRankError, match="amsgrad=True"):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "amsgrad": True})
