"""Local steps: resuming, and what exports and trainers see."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.stats import innermost
from lowrank_tools.training.probe import Probe
from tests import huggingface
from tests.layouts import DISTINCT, cases, identical, probe, train
from tests.scripts import Script, gathered, mesh, mine, on

from .common import LOCAL, distance, is_same_everywhere, local, own, shared

pytestmark = pytest.mark.slow


def resume(backend, node_size, folder):
    def start(seed):
        rule = "muon" if backend in ("zero3", "fsdp2") else "adam"
        return local(backend, node_size, Probe(seed=seed), "bf16", compression=20, rule=rule)

    first = start(0)
    train(first, range(5))
    assert len(first.optimizer.engine.strategy.syncs.in_flight) == 2
    first.save(folder / "save", {})
    expected = train(first, range(5, 11)), own(first), shared(first)
    first.close()
    second = start(1)
    train(second, range(2))
    second.load(folder / "save")
    assert train(second, range(5, 11)) == expected[0]
    assert identical(own(second), expected[1]) and identical(shared(second), expected[2])
    second.close()


@cases("2x2", backends=DISTINCT)
def test_a_resume_with_syncs_in_flight_is_exact(ranks, backend, world, node_size, tmp_path):
    ranks(world).run(resume, backend, node_size, tmp_path)


def save(backend, node_size, folder):
    trainee = local(backend, node_size, wire_bits=32)
    train(trainee, range(7))
    trainee.save(folder / "save", {})
    result = shared(trainee), own(trainee)
    train(trainee, range(7, 10))
    result += (own(trainee),)
    trainee.close()
    return result


def load(backend, node_size, folder, settings):
    trainee = local(backend, node_size, Probe(seed=1), **{"wire_bits": 32} | settings)
    trainee.load(folder / "save")
    result = shared(trainee), own(trainee)
    train(trainee, range(7, 10))
    assert is_same_everywhere(shared(trainee)) and trainee.optimizer.stats.repairs == 0
    result += (own(trainee),)
    trainee.close()
    return result


def test_it_resumes_on_other_nodes_back_ends_and_settings(ranks, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    first, _, second, _ = ranks(4).run(save, "zero3", 2, tmp_path)
    exported = get_fp32_state_dict_from_zero_checkpoint(tmp_path, "save")
    assert all(torch.equal(exported[name], weight.float()) for name, weight in first[0].items())

    for was, now in zip((first, second), ranks(2).run(load, "ddp", 1, tmp_path, {})):
        assert identical(was[0], now[0]) and identical(was[1], now[1]) and distance(now[2], was[2]) < 1e-3
    for was, now in zip((first, second, first), ranks(3).run(load, "fsdp2", 1, tmp_path, {"local_steps": 2})):
        assert identical(was[0], now[0]) and identical(was[1], now[1])
    alone, _ = ranks(2).run(load, "fsdp2", 2, tmp_path, {})
    assert distance(alone[1], {name: (first[1][name] + second[1][name]) / 2 for name in first[1]}) < 1e-4


def switch_modes(folder):
    trainee = local("ddp")
    train(trainee, range(7))
    trainee.save(folder, {})
    expected, every_step = shared(trainee), probe("ddp")
    with pytest.raises(LowRankError, match="Set 'local_steps', or load the weights only"):
        every_step.load(folder)
    for each in (every_step, trainee):
        fsdp_lowrank.load_checkpoint(folder, each.optimizer, weights_only=True)
        assert identical(own(each), expected) and identical(shared(each), expected)


def test_the_weights_alone_are_the_shared_ones(ranks, tmp_path):
    ranks(2).run(switch_modes, tmp_path)


class SignSGD(torch.optim.Optimizer):
    """With options and state that AdamW has not."""

    def __init__(self, params):
        super().__init__(params, {"lr": 3e-3, "scale": 2.0})
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["past"] = [torch.zeros_like(param)]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                (past,) = self.state[param]["past"]
                param.sub_(past.lerp_(param.grad, 0.3).mul(1e3).tanh(), alpha=group["lr"] * group["scale"])


OPTIMIZERS = {
    "SGD": lambda params: [torch.optim.SGD(params, lr=0.3, momentum=0.9)],
    "SignSGD and AdamW": lambda params: [SignSGD(params[:5]), torch.optim.AdamW(params[5:], lr=0.01, eps=1e-4)],
    "AdamW": lambda params: [torch.optim.AdamW(params, lr=0.01, eps=1e-4)],
}


class OwnScript(Script):
    def __init__(self, kind, name, seed=0):
        super().__init__(kind, Probe(seed=seed))
        self.optimizers = OPTIMIZERS[name]([param for param in self.module.parameters() if param.requires_grad])
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in self.optimizers]

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        for optimizer, scheduler in zip(self.optimizers, self.schedulers):
            optimizer.step()
            scheduler.step()
        self.model.zero_grad()


def scripts_own_optimizer(kind, name, folder):
    stock, half = OwnScript("plain", name), dist.get_rank() // 2
    for step in range(2):  # No sync has landed yet, so a node is a dense run on its half of the data.
        stock.model(torch.cat(gathered(mine(step))[2 * half : 2 * half + 2])).backward()
        stock.step()
    with fsdp_lowrank.enable(local_steps=3, node_size=2):
        script = OwnScript(kind, name)
        script.train(range(2))
        moved = {key: weight for key, weight in script.weights().items() if "frozen" not in key}
        assert distance(moved, stock.weights()) < 1e-3
        script.train(range(2, 5))
        model_state, optimizer_state = get_state_dict(script.model, script.optimizers)
        dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
        expected = script.train(range(5, 10))
        with script.optimizers[0].shared_weights():
            assert is_same_everywhere(script.weights())

        again = OwnScript(kind, name, seed=1)
        model_state, optimizer_state = get_state_dict(again.model, again.optimizers)
        dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
        set_state_dict(again.model, again.optimizers, model_state_dict=model_state, optim_state_dict=optimizer_state)
        assert again.train(range(5, 10)) == expected


@pytest.mark.parametrize("name", OPTIMIZERS)
@on("ddp", "hybrid", quick=())
def test_under_enable_any_optimizer_is_the_nodes_own_and_resumes_exactly(ranks, kind, name, tmp_path):
    ranks(4).run(scripts_own_optimizer, kind, name, tmp_path)


def load_the_model_last():
    def start(seed):
        return Script("ddp", Probe(seed=seed)).with_lowrank(rank=None, refresh_every=None, **LOCAL)

    first = start(0)
    first.train(range(5))
    with first.optimizer.shared_weights():
        saved = copy.deepcopy([first.optimizer.state_dict(), first.model.state_dict()])
    second = start(1)
    second.optimizer.load_state_dict(saved[0])
    second.model.load_state_dict(saved[1])
    assert second.train(range(5, 9)) == first.train(range(5, 9))


def test_a_node_gets_its_own_weights_back_even_if_the_model_is_loaded_last(ranks):
    ranks(2).run(load_the_model_last)


def with_trainer(name, folder):
    def run(output, **how):
        with huggingface.route(name, hybrid=name == "fsdp2", local_steps=3) as options:
            every = {"save_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "max_steps": 8}
            trainer = huggingface.make_trainer(None, folder / output, **options | every)
            trainer.train(**how)
            weights = own(SimpleNamespace(optimizer=huggingface.bare(trainer)))
            trainer.save_model(folder / output / "model")
            dist.barrier()
            return trainer, weights

    trainer, weights = run("first")
    assert is_same_everywhere(weights)
    _, resumed = run("second", resume_from_checkpoint=str(folder / "first/checkpoint-4"))
    assert identical(weights, resumed)
    if name != "fsdp2":  # There Trainer saves a distributed checkpoint.
        for place in ("model", "checkpoint-8"):
            exported = load_file(folder / "first" / place / "model.safetensors")
            assert all(torch.equal(exported[key], weight.float()) for key, weight in weights.items())
        model = huggingface.llama()
        model.load_state_dict(load_file(folder / "first/checkpoint-4/model.safetensors"), strict=False)
        tokens = torch.stack([row["input_ids"] for row in huggingface.DATA[:8]])
        logged = next(row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row)
        assert float(model(tokens, labels=tokens).loss) == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize(("name", "world"), [("ddp", 2), ("zero3", 2), ("fsdp2", 4)])
def test_trainer_evaluates_and_saves_the_shared_weights_and_ends_on_their_mean(ranks, name, world, tmp_path):
    ranks(world).run(with_trainer, name, tmp_path)


def export_from_deepspeed(folder):
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": 8, "warmup_num_steps": 2}}
    trainee = local("zero2", config={"scheduler": scheduler})
    train(trainee, range(4))
    assert not is_same_everywhere(own(trainee))
    trainee.model.save_16bit_model(folder, f"{dist.get_rank()}.bin")
    assert is_same_everywhere(own(trainee))
    train(trainee, range(4, 7))
    assert not is_same_everywhere(own(trainee))
    train(trainee, [7])
    assert is_same_everywhere(own(trainee))


def test_deepspeed_averages_the_nodes_for_an_export_and_when_its_schedule_ends(ranks, tmp_path):
    ranks(2).run(export_from_deepspeed, tmp_path)


def with_accelerate(folder):
    with huggingface.route("ddp", local_steps=3):
        accelerator, model = Accelerator(cpu=True), Probe()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.3))
        for step in range(7):
            accelerator.backward(model(mine(step)))
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_model(model, folder)
        dist.barrier()
        exported, trainee = load_file(folder / "model.safetensors"), SimpleNamespace(optimizer=innermost(optimizer))
        name = "blocks.0.up.weight"
        exported = {key.removeprefix("module."): value.double() for key, value in exported.items()}
        assert torch.equal(exported[name], shared(trainee)[name]) and not torch.equal(
            exported[name], own(trainee)[name]
        )


def test_accelerate_exports_the_shared_weights(ranks, tmp_path):
    ranks(2).run(with_accelerate, tmp_path)


def sgd_under_fsdp1():
    stock = OwnScript("plain", "SGD")
    with fsdp_lowrank.enable(local_steps=3):
        options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh(2, 2), "device_id": "cpu"}
        model = FullyShardedDataParallel(Probe(), use_orig_params=True, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
        model(mine(0)).backward()
        model.clip_grad_norm_(0.5)
        optimizer.step()
    half = dist.get_rank() // 2
    stock.model(torch.cat(gathered(mine(0))[2 * half : 2 * half + 2])).backward()
    stock.step()
    assert distance(own(SimpleNamespace(optimizer=innermost(optimizer))), stock.weights()) < 1e-3


def test_a_scripts_optimizer_gets_the_clipped_gradient_under_fsdp1(ranks):
    ranks(4).run(sgd_under_fsdp1)
