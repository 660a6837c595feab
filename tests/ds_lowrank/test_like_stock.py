"""What DeepSpeed's own engine and optimizers do for a script, with lowrank in their place."""

from unittest import mock

import deepspeed
import pytest
import torch
from torch import nn

import ds_lowrank
from ds_lowrank._deepspeed import avoid_compiling
from ds_lowrank.engine import LowRankEngine
from lowrank_tools.training.probe import Probe, batch
from tests.layouts import identical
from tests.scripts import mine


def engine_for(model, stage=2, kind="LowRankAdam", params=(), config=(), **arguments):
    avoid_compiling()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}} | dict(config)
    config |= {} if "optimizer" in arguments else {"optimizer": {"type": kind, "params": {"lr": 0.01} | dict(params)}}
    return deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config, **arguments)[0]


def two_engines(stage):
    def trained(backward):
        torch.manual_seed(0)
        config = {"gradient_accumulation_steps": 2, "wall_clock_breakdown": True}
        engines = [engine_for(each, stage, config=config) for each in (nn.Embedding(101, 40), nn.Linear(40, 101))]
        for step in range(6):
            tokens = mine(step).flatten()
            backward(engines[1], nn.functional.cross_entropy(engines[1](engines[0](tokens)), tokens))
            [engine.step() for engine in engines]
        return [float(engine.optimizer.stats.grad_norm) for engine in engines], engines[0].optimizer.stats.steps

    by_engine, by_loss = trained(lambda engine, loss: engine.backward(loss)), trained(lambda _, loss: loss.backward())
    assert by_engine[1] == by_loss[1] == 3 and min(by_engine[0]) > 0
    assert by_loss[0][1] == pytest.approx(by_engine[0][1], rel=0.05)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_one_loss_may_reach_two_engines_and_backward_may_be_called_on_it(ranks, stage):
    ranks(2).run(two_engines, stage)


def made_by_a_function():
    weights = []
    for arguments in ({}, {"optimizer": lambda params: ds_lowrank.LowRankAdam(params, lr=0.01)}):
        engine = engine_for(Probe(), **arguments)
        engine.backward(engine(mine(0)))
        engine.step()
        weights.append(engine.module.state_dict())
    inner = engine.optimizer.optimizer
    assert inner.param_groups is engine.optimizer.param_groups and inner.state[engine.module.head.weight]["step"] == 1
    assert not hasattr(inner, "optimizer")
    stock = engine_for(Probe(), 0, optimizer=lambda params: torch.optim.SGD(params, lr=0.1))
    return identical(*weights) and type(stock) is deepspeed.DeepSpeedEngine


def test_a_function_may_make_the_optimizer_and_scripts_find_the_inner_one(ranks):
    assert all(ranks(2).run(made_by_a_function))


def replaced():
    with mock.patch.object(LowRankEngine, "imposed", {}):
        options = [("Adam", {}), ("AdamW", {}), ("AdamW", {"torch_adam": True}), ("LowRankAdam", {})]
        decays = [engine_for(Probe(), 2, *each).optimizer.param_groups[0]["weight_decay"] for each in options]
        adamw, calls = torch.optim.AdamW((model := Probe()).parameters(), lr=0.03), []
        adamw.register_step_pre_hook(lambda *_: calls.append("before"))
        engine = engine_for(model, optimizer=adamw)
    adamw.register_step_post_hook(lambda *_: calls.append("after"))
    engine.backward(engine(mine(0)))
    engine.step()
    return decays, calls, float(adamw.state[model.head.weight]["step"]), engine.optimizer.defaults["lr"]


def test_what_is_replaced_keeps_its_defaults_its_hooks_and_a_view_of_the_state(ranks):
    assert ranks(2).run(replaced)[0] == ([0.0, 0.0, 0.01, 0.01], ["before", "after"], 1, 0.03)


def with_a_curriculum(folder):
    def start():
        schedule = {"total_curriculum_step": 24, "difficulty_step": 8}
        length = {"difficulty_type": "value", "clustering_type": "single_cluster", "schedule_type": "fixed_linear"}
        length |= {"min_difficulty": 8, "max_difficulty": 128, "schedule_config": schedule}
        length |= dict.fromkeys(["index_to_sample_path", "index_to_metric_path"], "unused")
        curriculum = {"enabled": True, "data_cluster_path": str(folder), "curriculum_metrics": {"length": length}}
        sampling = {"enabled": True, "num_epochs": 10, "num_workers": 0, "curriculum_learning": curriculum}
        config = {"data_efficiency": {"enabled": True, "data_sampling": sampling}}
        return engine_for(Probe(), config=config, training_data=torch.utils.data.TensorDataset(batch(0, 64)))

    def train(engine, steps):
        seen = []
        for _, (tokens,) in zip(range(steps), engine.training_dataloader):
            engine.backward(engine(tokens))
            engine.step()
            seen.append(tokens)
        return seen

    train(first := start(), 5)
    first.save_checkpoint(folder / "saves")
    (second := start()).load_checkpoint(folder / "saves")
    samplers = [engine.training_dataloader.data_sampler for engine in (first, second)]
    assert samplers[0].current_difficulties == samplers[1].current_difficulties
    assert samplers[0].consumed_samples == samplers[1].consumed_samples > 0
    assert identical(train(first, 3), train(second, 3))


def test_the_curriculum_goes_on_from_a_checkpoint(ranks, tmp_path):
    ranks(1).run(with_a_curriculum, tmp_path)


def many_small_micro_batches():
    engine = engine_for(nn.Linear(1, 1), 1, config={"bf16": {"enabled": True}, "gradient_accumulation_steps": 600})
    for _ in range(600):
        engine.backward(engine(torch.ones(1, dtype=torch.bfloat16)).sum())
        engine.step()
    return engine.optimizer.stats.grad_norm


def test_stage_1_adds_up_bf16_micro_batches_in_fp32(ranks):
    assert ranks(1).run(many_small_micro_batches) == [pytest.approx(2**0.5, rel=0.01)]
