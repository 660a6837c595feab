"""Configs and scripts that were written for DeepSpeed's Muon."""

import copy
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.muon.original_muon import MuonWithAuxAdam

from ds_lowrank._deepspeed import avoid_compiling
from ds_lowrank.engine import LowRankEngine
from lowrank_core.deepspeed_params import MuonParams, gets_muon
from lowrank_tools.training.probe import batch
from tests.ds_lowrank.test_deepspeed import refusal
from tests.huggingface import llama

PARAMS = {"lr": 0.003, "muon_lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "ns_method": "gram", "torch_adam": True}
CONFIG = {"train_micro_batch_size_per_gpu": 4}


def grouped(model):
    return [
        {"params": [param for name, param in model.named_parameters() if "norm" not in name]},
        {"params": [param for name, param in model.named_parameters() if "norm" in name], "weight_decay": 0.0},
    ]


def stock_muon(model, params):
    deepspeed.set_optimizer_flags(mock.Mock(optimizer_name="muon", optimizer_params=params), model)
    return MuonWithAuxAdam(DeepSpeedEngine._muon_param_groups(grouped(model), params))


@pytest.mark.parametrize("params", [PARAMS, {}, {"lr": 0.01, "betas": [0.8, 0.9]}, {"adam_lr": 0.001, "eps": 1e-6}])
def test_the_groups_and_their_options_are_deepspeeds_own(params):
    model, muon = llama(), MuonParams(params)
    hidden = {param for name, param in model.named_parameters() if gets_muon(name, param.ndim)}
    groups, expected = muon.groups(grouped(model), hidden), stock_muon(model, params).param_groups
    assert len(groups) == len(expected) == 3
    for group, stock in zip(groups, expected):
        options = {"momentum": 0.95} | muon.settings | group
        assert set(group["params"]) == set(stock["params"])
        assert all(options[key] == stock[key] for key in stock.keys() - {"params", "name", "ns_method"})


def losses(way, stage):
    avoid_compiling()
    model, config = llama(), copy.deepcopy(CONFIG) | {"zero_optimization": {"stage": stage}}
    given = {"optimizer": stock_muon(model, PARAMS)} if way == "an object" else {"model_parameters": grouped(model)}
    if way != "an object":
        config["optimizer"] = {"type": way, "params": dict(PARAMS)}
    with mock.patch.object(LowRankEngine, "imposed", None if way == "LowRankMuon" else {}):
        engine, optimizer, _, _ = deepspeed.initialize(model=model, config=config, **given)
    values = []
    for tokens in batch(0, 16).split(4):
        values.append(engine(tokens, labels=tokens).loss)
        engine.backward(values[-1])
        engine.step()
    return torch.stack(values).tolist(), len(optimizer.engine.plan.muon)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_renaming_it_and_lowrank_run_give_the_same_run(ranks, stage):
    renamed, *imposed = (ranks(2).run(losses, way, stage)[0] for way in ("LowRankMuon", "Muon", "an object"))
    assert imposed == [renamed, renamed] and renamed[1] == 14 and renamed[0][-1] < renamed[0][0]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"per_head_muon": True}, "Remove 'per_head_muon'"),
        ({"rule": "adam"}, "names Muon"),
        ({"muon_lr": -1}, "0 or more"),
    ],
)
@pytest.mark.slow
def test_what_it_cannot_honour_is_refused(ranks, params, message):
    config = CONFIG | {"optimizer": {"type": "LowRankMuon", "params": params}}
    assert all(message in text for text in ranks(2).run(refusal, config))
