"""What a script finds in `.grad`, what it may do there, and what that costs."""

import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.comm.replicas import fingerprint
from lowrank_tools.training.audit import as_for_a_large_model
from lowrank_tools.training.probe import SETTINGS, Probe, batch
from lowrank_tools.training.whole_state import replicas_agree, whole_weights
from tests.layouts import identical, probe
from tests.local_steps.common import is_same_everywhere, local, shared
from tests.scripts import Script, mine, on


@given(st.integers(1, 300), st.integers(0, 3), st.sampled_from([torch.float32, torch.bfloat16]), st.integers(0, 99))
def test_a_fingerprint_shows_every_kind_of_edit(numel, offset, dtype, seed):
    values = (1 + torch.rand(numel + offset, generator=torch.Generator().manual_seed(seed))).to(dtype)[offset:]
    values[::2].neg_()
    before = fingerprint(values)
    assert torch.equal(fingerprint(values), before)
    for edit in (torch.neg_, lambda each: each.mul_(2), lambda each: each[seed % numel].zero_()):
        original = values.clone()
        edit(values)
        assert not torch.equal(fingerprint(values), before)
        values.copy_(original)


def what_backward_leaves(kind):
    """It is the rank's own where every rank has the whole model, and else the node's mean."""
    script, twin, ranks = Script(kind).with_lowrank(node_size=2), Probe(), dist.get_world_size()
    script.backward(0)
    parts, rank = batch(0, 24).chunk(ranks), dist.get_rank()
    twin(parts[rank] if kind == "ddp" else torch.cat(parts[rank // 2 * 2 :][:2])).backward()
    for param, expected in zip(script.module.parameters(), twin.parameters()):
        if kind.startswith("zero") and param.requires_grad:
            from deepspeed.utils import safe_get_full_grad

            torch.testing.assert_close(safe_get_full_grad(param), expected.grad)
        elif param.requires_grad:
            torch.testing.assert_close(getattr(param.grad, "full_tensor", param.grad.detach)(), expected.grad)
    script.step()


@on("ddp", "hybrid", "flat", "zero1", "zero2", "zero3", quick=("hybrid", "zero2"))
def test_a_script_finds_its_ranks_or_its_nodes_gradient(ranks, kind):
    ranks(4).run(what_backward_leaves, kind)


def test_gradients_can_be_read_after_the_step_and_the_next_pass_does_not_add_to_them():
    def trained(zeroes):
        optimizer = fsdp_lowrank.wrap(model := Probe(), **SETTINGS)
        for step in range(3):
            model(batch(step, 4)).backward()
            before = model.head.weight.grad.clone()
            optimizer.step()
            assert torch.equal(model.head.weight.grad, before)
            if zeroes:
                optimizer.zero_grad(set_to_none=step % 2)
        return model.state_dict()

    assert identical(trained(True), trained(False))


def bytes_of_a_loop(kind, habit):
    """Returns the bytes of 20 steps after the first few, and whether gradients left during the last backward pass."""
    with as_for_a_large_model():
        script = Script(kind).with_lowrank(wire_bits=None, rank=16)
    params, scaler = list(script.module.parameters()), torch.amp.GradScaler("cpu", enabled="scaler" in habit)
    for step in range(24):
        if step == 4:
            before = script.optimizer.stats.bytes_by_kind.copy()
        if "drop" in habit:
            script.model(mine(99)).backward()
            script.optimizer.zero_grad()
        scaler.scale(script.model(mine(step))).backward()
        script.optimizer.engine.parts.background.wait()
        left_early = script.optimizer.engine.pending.sent["control"] > 0
        scaler.unscale_(script.optimizer)
        if "clip" in habit:
            nn.utils.clip_grad_norm_(params, 0.1)
        if "read" in habit:
            assert all(param.grad.abs().sum() < 1e4 for param in params if param.requires_grad)
        if "edit" in habit:
            torch._foreach_mul_([param.grad for param in params if param.requires_grad], 0.5)
        scaler.step(script.optimizer)
        scaler.update()
        script.optimizer.zero_grad()
    after = script.optimizer.stats.bytes_by_kind
    return sum(after[name] - before[name] for name in ("cores", "refresh")), left_early


@on("ddp", "hybrid", quick=("ddp",))
@pytest.mark.slow
def test_reading_and_torchs_clipping_keep_the_overlap_and_no_loop_sends_its_cores_twice(ranks, kind):
    plain, left_early = ranks(4).run(bytes_of_a_loop, kind, "")[0]
    assert left_early
    for habit in ("read", "scaler, clip", "edit", "scaler, clip, edit", "drop"):
        sent, left_early = ranks(4).run(bytes_of_a_loop, kind, habit)[0]
        assert sent == pytest.approx(plain, rel=0.02) and left_early == (habit in ("read", "scaler, clip")), habit


def one_node_skips(backend, is_local, how):
    """The second node's norm is not finite at step 2, and only too large at step 5, which is the last."""
    with as_for_a_large_model():
        trainee = local(backend, 2) if is_local else probe(backend, 2)
    model, optimizer = trainee.model, trainee.optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(6):
            spike = {2: torch.inf, 5: 1e6}.get(step, 1) if dist.get_rank() >= 2 else 1
            (model(mine(step)) * spike).backward()
            if nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]) < 1e3:
                optimizer.step()
                scheduler.step()
            (optimizer if how == "optimizer" else model).zero_grad()
            dist.barrier()  # As when a script averages its loss.
    weights = shared(trainee)
    assert is_same_everywhere(weights) and all(weight.abs().max() < 9 for weight in weights.values())
    optimizer.synchronize()
    assert replicas_agree(optimizer.engine)
    return optimizer.stats.steps, optimizer.stats.skipped_steps


@pytest.mark.parametrize(
    ("backend", "how"), [("ddp", "optimizer"), pytest.param("fsdp2", "model", marks=pytest.mark.slow)]
)
def test_a_step_that_one_node_alone_skips_does_not_hang(ranks, backend, how):
    assert ranks(4).run(one_node_skips, backend, False, how) == [(5, 1)] * 4
    assert ranks(4).run(one_node_skips, backend, True, how) == [(6, 0)] * 2 + [(4, 1)] * 2


def zeroes_and_steps(by_hand):
    script = Script("ddp").with_lowrank()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(4):
            script.backward(step)
            if step == 2 and dist.get_rank() == 1:
                for param in script.module.parameters() if by_hand else ():
                    param.grad = None
                by_hand or script.optimizer.zero_grad()
            script.step()
    return script.weights()


def test_a_rank_that_zeroes_its_gradients_and_steps_all_the_same_adds_nothing_to_that_step(ranks):
    torch.testing.assert_close(*(ranks(4).run(zeroes_and_steps, by_hand) for by_hand in (True, False)))


def under_fsdp1(node_size):
    """Scaling the loss must do what the edits do."""
    results = []
    for edits in (True, False):
        model = Probe()
        with as_for_a_large_model():
            trainee = probe("fsdp1", node_size, model, weight_decay=0.0)
        for step in range(5):
            (trainee.model(mine(step)) * (1 if edits else 1 / (step + 1))).backward()
            for param in trainee.model.parameters() if edits else ():
                if param.grad is not None:
                    param.grad.div_(step + 1)
            trainee.step()
        results.append(whole_weights(trainee.optimizer.engine))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    trainee.model(mine(9)).backward()
    nn.utils.clip_grad_value_([param for param in trainee.model.parameters() if param.grad is not None], 1e-4)
    try:
        trainee.step()
    except LowRankError as error:
        return "HYBRID_SHARD" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize(("node_size", "refuses"), [(1, True), (2, None)], ids=["flat", "hybrid"])
def test_fsdp1_takes_every_edit_or_across_nodes_refuses_those_that_it_cannot(ranks, node_size, refuses):
    assert ranks(4).run(under_fsdp1, node_size) == [refuses] * 4


CLIPPINGS = {
    "a part": lambda params, other: nn.utils.clip_grad_norm_(params[1:5], 0.05),
    "by the 1-norm": lambda params, other: nn.utils.clip_grad_norm_(params, 1.0, norm_type=1),
    "with another norm": lambda params, other: nn.utils.clip_grads_with_norm_(params, 1, torch.tensor(70.0)),
    "with its norm": lambda params, other: nn.utils.clip_grads_with_norm_(
        params, 0.1, nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
    ),
    "and another model": lambda params, other: nn.utils.clip_grad_norm_([*params, other], 0.1),
}


def clips(kind, how):
    """With one node, each way of clipping must give what it gives under AdamW."""
    results = []
    for optimizer in ("lowrank", "adamw"):
        script, other = Script(kind), nn.Parameter(torch.ones(3))
        script.with_adamw() if optimizer == "adamw" else script.with_lowrank(dense=["*"], node_size=2)
        for step in range(3):
            script.backward(step)
            params, other.grad = list(script.module.parameters()), torch.ones(3)
            CLIPPINGS[how](params, other)
            script.step()
        results.append([script.weights(), other.grad])
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("flat", "a part"),
        ("flat", "by the 1-norm"),
        ("flat", "with its norm"),
        ("ddp", "with another norm"),
        ("ddp", "and another model"),
    ],
)
def test_every_way_of_clipping_counts(ranks, kind, how):
    ranks(2).run(clips, kind, how)


@pytest.mark.slow
def test_adalora_reads_the_gradients_after_the_step():
    import peft

    from tests.huggingface import llama

    config = peft.AdaLoraConfig(
        init_r=6, target_r=2, tinit=1, tfinal=1, total_step=8, target_modules=["q_proj", "v_proj"]
    )
    model = peft.get_peft_model(llama(), config)
    optimizer = fsdp_lowrank.wrap(model, lr=0.01)
    for step in range(8):
        model(batch(step, 4), labels=batch(step, 4)).loss.backward()
        optimizer.step()
        model.base_model.update_and_allocate(step)
        optimizer.zero_grad()
    kept = [rank for pattern in model.peft_config["default"].rank_pattern.values() for rank in pattern]
    assert sum(kept) == len(kept) // 3
