"""A model under lowrank stays an ordinary model, and gets another optimizer as it would after AdamW."""

import copy
import io
import pickle
import re
import subprocess
import sys
from contextlib import redirect_stderr

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.announce import SUPPORTED, check_release
from lowrank_tools.training.probe import SETTINGS, Probe, batch
from lowrank_tools.training.whole_state import replicas_agree
from tests.layouts import identical
from tests.scripts import WORLDS, Script, gathered, mine, on


def second_phase(kind, optimizer, detaches):
    """It must go as it does for a model that has only been given the same weights."""
    script = Script(kind).with_lowrank()
    first = script.optimizer
    script.train(range(3))
    fresh = Probe()
    fresh.load_state_dict(script.weights(), strict=False)
    if detaches:
        first.detach()
    scripts = [getattr(each, f"with_{optimizer}")() for each in (script, Script(kind, fresh))]
    for each in scripts:
        each.train(range(3, 6))
    torch.testing.assert_close(*(each.weights() for each in scripts), atol=1e-6, rtol=0)
    if detaches or optimizer == "lowrank":
        with pytest.raises(LowRankError, match="has let go of its model"):
            first.step()
    return first.stats.steps


@on()
@pytest.mark.parametrize(("optimizer", "detaches"), [("lowrank", False), ("adamw", False), ("adamw", True)])
def test_a_second_optimizer_trains_as_on_a_fresh_model(ranks, kind, optimizer, detaches):
    assert set(ranks(WORLDS[kind]).run(second_phase, kind, optimizer, detaches)) == {3}


def beside_an_unused_optimizer(kind):
    """The first step is dense. The eigen rule would see less variance in it, and so not get the same weights."""
    scripts = [Script(kind).with_lowrank(rule="adam") for _ in range(2)]
    unused = torch.optim.SGD(scripts[1].module.parameters())
    for script in scripts:
        script.train(range(4))
    torch.testing.assert_close(*(script.weights() for script in scripts), atol=1e-4, rtol=0)
    with pytest.raises(LowRankError, match=r"SGD is about to step.*detach"):
        unused.step()
    script = Script(kind).with_lowrank()
    torch.optim.SGD(script.module.parameters())
    script.train(range(4))
    assert script.optimizer.stats.steps == 4 and replicas_agree(script.optimizer.engine)


@on("plain", "ddp", "hybrid", "flat", "zero2")
def test_an_optimizer_that_is_only_made_changes_nothing_and_may_not_step(ranks, kind):
    ranks(WORLDS[kind]).run(beside_an_unused_optimizer, kind)


def copied(kind):
    script, control = Script(kind).with_lowrank(), Script(kind).with_lowrank()
    script.backward(0)
    twins = [copy.deepcopy(script.module)]
    if kind != "zero2":  # DeepSpeed's own hooks cannot be pickled.
        pickled = pickle.dumps(script.model)
        assert b"fsdp_lowrank" not in pickled and b"lowrank_core" not in pickled
        twins += [copy.deepcopy(script.model), pickle.loads(pickled)]
    for twin in twins:
        twin.zero_grad()
        twin(mine(1)).backward()
        assert all(param.grad is not None for param in twin.parameters() if param.requires_grad)
    script.step()
    control.train([0])
    clone = pickle.loads(pickle.dumps(script.optimizer))
    with pytest.raises(LowRankError, match="not attached"):
        clone.step()
    control.optimizer.load_state_dict(clone.state_dict())
    for each in (script, control):
        each.train([1])
    return identical(script.weights(), control.weights())


@on("plain", "ddp", "zero2")
def test_copies_and_pickles_are_ordinary_models_and_leave_the_original_alone(ranks, kind):
    assert all(ranks(WORLDS[kind]).run(copied, kind))


def wrapped_in(way):
    module, control = Probe(), Script("plain").with_lowrank(node_size=1)
    options = {"backend": "aot_eager", "fullgraph": True}
    torch.compiler.reset()
    before = {
        "compiled": lambda: torch.compile(module, **options),
        "compiled inside DDP": lambda: DistributedDataParallel(torch.compile(module, **options)),
        "static graph": lambda: DistributedDataParallel(module, static_graph=True),
        "replicate": lambda: replicate(module),
    }
    after = {
        "compiled after": lambda: torch.compile(module, **options),
        "DDP after": lambda: DistributedDataParallel(module),
    }
    model = before.get(way, lambda: module)()
    optimizer = fsdp_lowrank.wrap(model, **SETTINGS)
    model = after.get(way, lambda: model)()
    for step in range(3):
        model(mine(9)).backward()
        model.zero_grad()
        model(mine(step)).backward()
        assert not torch.equal(*gathered(module.head.weight.grad))
        optimizer.step()
    control.train(range(3))
    torch.testing.assert_close(dict(module.named_parameters()), control.weights(), atol=1e-4, rtol=0)
    optimizer.detach()
    for step in range(3):
        model.zero_grad()
        model(mine(step)).backward()
    return module.head.weight.grad


@pytest.mark.parametrize(
    "way",
    [
        *("static graph", "replicate", "DDP after"),
        *(pytest.param(way, marks=pytest.mark.slow) for way in ("compiled", "compiled after", "compiled inside DDP")),
    ],
)
def test_compile_and_ddp_may_come_before_or_after_and_ddp_averages_again_once_detached(ranks, way):
    assert torch.equal(*ranks(2).run(wrapped_in, way)) == (way not in ("compiled", "compiled after"))


def inside_a_larger_ddp():
    model = DistributedDataParallel(Probe())
    fsdp_lowrank.wrap(model.module.blocks)
    with pytest.raises(LowRankError, match="Pass wrap the DDP module"):
        model(mine(0))


def test_a_part_of_a_ddp_is_refused(ranks):
    ranks(2).run(inside_a_larger_ddp)


def test_a_subclass_that_loses_its_step_is_refused():
    class Noisy(torch.optim.AdamW):
        def step(self):
            super().step()

    with fsdp_lowrank.enable(), pytest.raises(LowRankError, match="replace Noisy, whose own step"):
        optimizer = Noisy((model := Probe()).parameters())
        model(batch(0, 4))
    assert type(optimizer) is Noisy


def test_a_second_optimizer_that_is_refused_leaves_the_first_usable():
    optimizer = fsdp_lowrank.wrap(model := Probe())
    with pytest.raises(LowRankError, match="matches no trainable parameter"):
        fsdp_lowrank.wrap(model, dense=["nothing"])
    model(batch(0, 4)).backward()
    optimizer.step()
    assert optimizer.stats.steps == 1 and optimizer.stats.grad_norm > 0


def test_the_latest_enable_counts():
    with fsdp_lowrank.enable(rank=3), fsdp_lowrank.enable(rank=4):
        optimizer = torch.optim.AdamW((model := Probe()).parameters())
        model(batch(0, 4)).backward()
        optimizer.step()
    assert set(optimizer.engine.plan.ranks.values()) == {4}


def test_channels_last_is_kept_and_changes_no_result():
    def trained(memory_format):
        torch.manual_seed(0)
        model = nn.Conv2d(8, 40, 3).to(memory_format=memory_format)
        optimizer = fsdp_lowrank.wrap(model, **SETTINGS)
        for _ in range(3):
            model(torch.randn(4, 8, 5, 5)).square().mean().backward()
            optimizer.step()
            model.weight.data.mul_(0.9)
        assert model.weight.is_contiguous(memory_format=memory_format)
        return model.weight

    torch.testing.assert_close(trained(torch.channels_last), trained(torch.contiguous_format), atol=1e-4, rtol=0)


PATCHES_END = """
import gc, torch, fsdp_lowrank
from torch.distributed.checkpoint import state_dict_loader
from torch.optim import optimizer as hooks

torch.optim.AdamW([torch.zeros(1)])
owners = torch.nn.Module, torch.optim.Optimizer, torch.optim.AdamW, torch.amp.GradScaler, state_dict_loader
def everything():
    cells = [cell.cell_contents for cell in torch.nn.utils.clip_grad_norm_.__closure__]
    ddp = dict(vars(torch.nn.parallel.DistributedDataParallel))
    return [dict(vars(owner)) for owner in owners], ddp, cells, dict(hooks._global_optimizer_pre_hooks)

stock, first, second = everything(), torch.nn.Linear(40, 40), torch.nn.Linear(40, 40)
attributes = set(vars(first))
with fsdp_lowrank.enable():
    taken = torch.optim.AdamW(first.parameters())
    first(torch.ones(40))
wrapped = fsdp_lowrank.wrap(second)
taken.detach()
assert everything() != stock and set(vars(first)) == attributes and not first._forward_pre_hooks
del wrapped, second
gc.collect()
assert everything() == stock
"""


@pytest.mark.slow
def test_patches_end_when_the_last_optimizer_is_detached_or_collected():
    subprocess.run([sys.executable, "-c", PATCHES_END], check=True)


def first_words(kind):
    with redirect_stderr(io.StringIO()) as printed:
        script = Script(kind).with_lowrank(wire_bits=None)
        script.train(range(2))
    plan = script.optimizer.engine.plan
    return re.findall("lowrank is on.*", printed.getvalue()), plan.all_reduce_bytes / plan.average_bytes


@pytest.mark.parametrize(("kind", "layout"), [("hybrid", "hybrid FSDP2, 2 × 2"), ("zero2", "ZeRO-2, 2 × 1")])
def test_one_line_gives_the_layout_and_the_planned_saving(ranks, kind, layout):
    ((line,), saving), *others = ranks(WORLDS[kind]).run(first_words, kind)
    assert layout in line and f"{saving:.3g}× fewer" in line and not any(lines for lines, _ in others)


def test_releases_outside_the_bounds_of_setup_cfg_get_a_message(pytestconfig):
    setup = (pytestconfig.rootpath / "setup.cfg").read_text()
    assert all(f"{library}>={oldest},<{beyond}\n" in setup for library, (oldest, beyond) in SUPPORTED.items())
    with pytest.raises(LowRankError, match=r'pip install "deepspeed>=0\.18\.4'):
        check_release("deepspeed", "0.18.3")
    with pytest.warns(UserWarning, match=r"not been checked against 2\.15\.0\.dev"):
        check_release("torch", "2.15.0.dev20260101+cu130")


def test_under_enable_a_closure_a_container_and_hooks_work():
    class Container(torch.optim.Optimizer):
        def __init__(self, inner):
            self.optimizers = [inner]
            super().__init__(inner.param_groups[0]["params"], {})

        def step(self, closure):
            return self.optimizers[0].step(closure)

    def closure():
        (loss := model(batch(0, 4))).backward()
        return loss

    with fsdp_lowrank.enable():
        model, calls = Probe(), []
        adamw = torch.optim.AdamW(model.parameters(), lr=0.01)
        adamw.register_step_post_hook(lambda *arguments: calls.append(1))
        container = Container(adamw)
        losses = [container.step(closure).item() for _ in range(4)]
    assert adamw.stats.steps == 4 == len(calls) and losses[-1] < losses[0]
