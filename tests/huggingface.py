"""Trainer and Accelerate on CPU ranks that run one test after another."""

import copy
import json
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fsdp_lowrank
from ds_lowrank._deepspeed import avoid_compiling
from lowrank_core.stats import innermost
from lowrank_tools.training import models
from lowrank_tools.training.probe import batch

CONFIG = json.loads((Path(__file__).parents[1] / "configs/zero2-trainer.json").read_text())
DATA = [{"input_ids": tokens, "labels": tokens} for tokens in batch(0, 256)]


def llama():
    return models.build_llama(models.llama_config(models.PRESETS["micro"], 128), 0)


@contextmanager
def fresh():
    """Both libraries keep their state in singletons and in the environment."""
    avoid_compiling()
    try:
        with mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}):
            yield
    finally:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()


def fsdp_on_cpu(stock):
    """On CPU, Accelerate would silently use DDP."""

    def init(state, *args, **kwargs):
        stock(state, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin"):
            state.fsdp_plugin = plugin
        state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")

    return init


def set_state_dict_type(module, kind, config=None, *args, stock=FullyShardedDataParallel.set_state_dict_type):
    """FSDP1 crashes when it offloads from the CPU to the CPU."""
    if config is not None:
        config.offload_to_cpu = False
    return stock(module, kind, config, *args)


@contextmanager
def fsdp_works_on_cpu():
    with (
        mock.patch.object(AcceleratorState, "__init__", fsdp_on_cpu(AcceleratorState.__init__)),
        mock.patch.object(FullyShardedDataParallel, "set_state_dict_type", set_state_dict_type),
    ):
        yield


@contextmanager
def route(name, hybrid=False, **settings):
    """Switches lowrank on as a user would, and gives Trainer's arguments."""
    with fresh(), ExitStack() as stack:
        if name.startswith("zero"):
            zero = {"stage": int(name[-1]), "stage3_gather_16bit_weights_on_model_save": True}
            config = copy.deepcopy(CONFIG) | {"zero_optimization": zero}
            config["optimizer"]["params"] |= settings
            yield {"deepspeed": config}
            return
        stack.enter_context(fsdp_lowrank.enable(**settings))
        if name == "ddp":
            yield {}
            return
        stack.enter_context(fsdp_works_on_cpu())
        options = {"fsdp": True, "fsdp_config": {"version": int(name[-1]), "sync_module_states": False}}
        if name == "fsdp1":
            options["fsdp_config"] |= {"use_orig_params": True}
        if hybrid:
            from accelerate import ParallelismConfig

            options["parallelism_config"] = ParallelismConfig(
                dp_replicate_size=2, dp_shard_size=dist.get_world_size() // 2
            )
        yield options


def make_trainer(model, folder, data=DATA, **options):
    defaults = {"max_steps": 6, "learning_rate": 5e-3, "per_device_train_batch_size": 4, "logging_steps": 1}
    defaults |= {"save_strategy": "steps" if "save_steps" in options else "no", "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), use_cpu=True, **defaults | options)
    return Trainer(model or llama(), arguments, train_dataset=data, eval_dataset=data[:8])


def bare(trainer):
    return innermost(trainer.optimizer)
