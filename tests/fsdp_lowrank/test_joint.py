"""A script with torch's Muon beside AdamW, under `enable`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ExponentialLR

import fsdp_lowrank
from fsdp_lowrank import LowRankError
from lowrank_tools.training.probe import batch
from tests.huggingface import fresh, llama


def halves(model):
    hidden = [param for name, param in model.named_parameters() if "proj" in name]
    return hidden, [param for name, param in model.named_parameters() if "proj" not in name]


def stock_optimizers(model):
    hidden, rest = halves(model)
    return [torch.optim.Muon(hidden, lr=0.02, momentum=0.9), torch.optim.AdamW(rest, lr=0.01, betas=(0.8, 0.9))]


def loss_of(model, step):
    tokens = batch(2 * step + (dist.get_rank() if dist.is_initialized() else 0), 4)
    return model(tokens, labels=tokens).loss


def loop(model, optimizers, steps, rate=0.8):
    """Each optimizer steps, moves its rate on and drops its gradients before the next one steps."""
    schedulers, losses = [ExponentialLR(each, rate) for each in optimizers], []
    for step in steps:
        losses.append(loss_of(model, step))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return [loss.item() for loss in losses]


def sharded(backend):
    if backend == "ddp":
        return DistributedDataParallel(llama())
    return fully_shard(llama(), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))


def taken_over_and_wrapped(backend):
    with fsdp_lowrank.enable():
        model = sharded(backend)
        optimizers = stock_optimizers(model)
        taken_over = loop(model, optimizers, range(5))
    model = sharded(backend)
    hidden, rest = halves(model)
    muon = {"params": hidden, "lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "eps": 1e-7, "adjust_lr_fn": None}
    optimizer = fsdp_lowrank.wrap(model, [muon, {"params": rest}], rule="muon", lr=0.01, betas=(0.8, 0.9))
    return taken_over, loop(model, [optimizer], range(5)), optimizers[0].stats, optimizer.stats


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
@pytest.mark.slow
def test_it_is_the_same_run_as_with_the_rule_and_groups(ranks, backend):
    taken_over, wrapped, stats, expected = ranks(2).run(taken_over_and_wrapped, backend)[0]
    assert taken_over == wrapped and stats.steps == 5 and stats.bytes_sent == expected.bytes_sent and stats.saving > 10


def resumed_and_straight(route, folder):
    def state_of(model, optimizers):
        return dict(zip(("model", "optimizers"), get_state_dict(model, optimizers)))

    with fsdp_lowrank.enable():
        first = sharded("fsdp2")
        optimizers = stock_optimizers(first)
        loop(first, optimizers, range(3))
        saved = copy.deepcopy([each.state_dict() for each in (first, *optimizers)])
        dcp.save(state_of(first, optimizers), checkpoint_id=folder / "distributed")
        fsdp_lowrank.save_checkpoint(folder / "own", optimizers[1])
        straight = loop(first, optimizers, range(3, 6), rate=1)

        model = sharded("fsdp2")
        optimizers = stock_optimizers(model)
        if route != "state dicts, before the first step":
            loop(model, optimizers, [9])
        if route == "own":
            fsdp_lowrank.load_checkpoint(folder / "own", optimizers[0])
        elif route == "distributed":
            dcp.load(state := state_of(model, optimizers), checkpoint_id=folder / "distributed")
            set_state_dict(model, optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizers"])
        else:
            for holder, state in zip((model, *optimizers), saved):
                holder.load_state_dict(state)
        return loop(model, optimizers, range(3, 6), rate=1), straight


@pytest.mark.parametrize("route", ["state dicts", "state dicts, before the first step", "own", "distributed"])
@pytest.mark.slow
def test_it_resumes_exactly(ranks, tmp_path, route):
    assert all(resumed == straight for resumed, straight in ranks(2).run(resumed_and_straight, route, tmp_path))


def under_accelerate(folder, steps):
    with fresh(), fsdp_lowrank.enable():
        accelerator, model = Accelerator(cpu=True), llama()
        model, *optimizers = accelerator.prepare(model, *stock_optimizers(model))
        if steps.start:
            accelerator.load_state(folder)
        for step in steps:
            accelerator.backward(loss := loss_of(model, step))
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if step == 1:
                accelerator.save_state(folder)
        return loss.item(), optimizers[0].optimizer.stats.steps


@pytest.mark.slow
def test_accelerate_saves_the_state_once_and_resumes(ranks, tmp_path):
    straight, resumed = (ranks(2).run(under_accelerate, tmp_path, steps) for steps in (range(4), range(2, 4)))
    assert resumed == straight and straight[0][1] == 4 and len(list(tmp_path.glob("optimizer*"))) == 1


def test_a_grad_scaler_skips_or_takes_the_step_for_both():
    with fsdp_lowrank.enable():
        model, scaler = llama(), torch.amp.GradScaler("cpu", init_scale=8.0)
        optimizers = stock_optimizers(model)
        for step, poison in enumerate([1.0, float("inf"), 1.0, 1.0]):
            scaler.scale(poison * loss_of(model, step)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    stats = optimizers[0].stats
    assert (stats.steps, stats.skipped_steps, scaler.get_scale()) == (3, 1, 4.0) and stats.grad_norm < 4


def test_two_adamws_share_a_model_too():
    with fsdp_lowrank.enable():
        model = llama()
        taken_over = loop(model, [torch.optim.AdamW(half) for half in halves(model)], range(3))
    model = llama()
    optimizer = fsdp_lowrank.wrap(model, [{"params": half} for half in halves(model)])
    assert taken_over == loop(model, [optimizer], range(3))


def test_an_optimizer_that_leaves_out_a_step_is_refused():
    with fsdp_lowrank.enable(), pytest.raises(LowRankError, match="call step on each of them"):
        model = llama()
        optimizers = stock_optimizers(model)
        loop(model, optimizers[:1], range(2))


def test_a_backward_pass_between_their_steps_is_refused():
    with fsdp_lowrank.enable(), pytest.raises(LowRankError, match="between the steps of two optimizers"):
        model = llama()
        for optimizer in stock_optimizers(model):
            loop(model, [optimizer], range(1))


def test_a_parameter_in_both_is_refused():
    with fsdp_lowrank.enable(), pytest.raises(LowRankError, match="Two optimizers hold the same parameter"):
        model = llama()
        loop(model, [torch.optim.Muon(halves(model)[0]), torch.optim.AdamW(model.parameters())], range(1))
