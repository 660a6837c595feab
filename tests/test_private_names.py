"""Fails when a library changes a name that one of our `_*.py` modules uses and that it does not promise to keep.

Each such name is looked up on a live object, and must give what we rely on. The modules may use no other such name.
"""

import ast
import importlib
import inspect
import re
import sys
import types
from datetime import timedelta
from operator import attrgetter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core.patches import Patches
from lowrank_core.stats import Stats
from lowrank_tools.training.probe import Probe
from tests.layouts import probe, train

ROOT = Path(__file__).parents[1]
NONE = type(None)


def takes(*names):
    """A function whose parameters begin with these."""
    return lambda function: tuple(inspect.signature(function).parameters)[: len(names)] == names


def mentions(*names):
    return lambda function: all(name in inspect.getsource(function) for name in names)


def instance(*kinds):
    return lambda value: isinstance(value, kinds)


SEQUENCE, GROUP, INT = instance(list, tuple), instance(dist.ProcessGroup), instance(int)
BOOL, TENSOR, DTYPE = instance(bool), instance(Tensor), instance(torch.dtype)
NAMES = {
    "lowrank_core/_torch.py": {
        "torch": {
            **dict.fromkeys(["_foreach_copy_", "_foreach_mul_", "_C._current_graph_task_id"], callable),
            "autograd.Variable._execution_engine.queue_callback": callable,
            "distributed.distributed_c10d._new_process_group_helper": callable,  # DeepSpeed hides its signature.
            "distributed.distributed_c10d": lambda module: re.search(
                r"def _new_process_group_helper\(\W+group_size\W+group_rank\W+global_ranks_in_group\W+backend,"
                r"[^)]+backend_options=[^)]+device_id=",
                inspect.getsource(module),
            ),
            "distributed.BackendConfig.get_device_backend_map": takes("self"),
        },
        "fsdp2 parameter": {"sharded_param._local_tensor": TENSOR, "sharded_param._version": INT},
        "fused optimizer": {
            f"_optimizer_{kind}_{when}_hooks": instance(dict)
            for kind in ("step", "state_dict", "load_state_dict")
            for when in ("pre", "post")
        },
        "world": {"_get_backend": callable, "_device_types": lambda devices: torch.device("cpu") in devices},
        "gloo": {"options._timeout": instance(timedelta), "options._devices": SEQUENCE, "options._threads": INT},
        "ProcessGroupGloo": {"_Options": callable},
        "module": {
            "_non_persistent_buffers_set": instance(set),
            **dict.fromkeys(
                ["_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_state_dict_hooks"], instance(dict)
            ),
        },
        "hook": {"id": INT},
        "fsdp1 parameter": {"_fsdp_flattened": BOOL},
    },
    "fsdp_lowrank/_torch.py": {
        "DDP": {
            "_get_ddp_logging_data": takes("self"),
            "_remove_autograd_hooks": takes("self"),
            "_build_params_for_reducer": takes("self"),
            "_build_debug_param_to_name_mapping": takes("self", "parameters"),
            "_ddp_init_helper": takes(
                "self", "parameters", "expect_sparse_gradient", "param_to_name_mapping", "static_graph"
            ),
            "_set_static_graph": takes("self"),
            "_pre_forward": takes("self", "inputs"),
            "_post_forward": mentions("self.reducer.prepare_for_backward", "_static_graph_delay_allreduce_enqueued"),
        },
        "a DDP": {
            "reducer.prepare_for_backward": callable,
            "_join_config.enable": BOOL,
            "_join_config.construct_disabled_join_config": takes(),
            "_static_graph_delay_allreduce_enqueued": BOOL,
        },
        "pipelining": {
            "PipelineScheduleSingle.__init__": mentions("self._stage = stage"),
            "PipelineScheduleMulti.__init__": mentions("self._stages = stages"),
            "_PipelineStageBase.__init__": mentions("self.submod = ", "self.group = "),
        },
        "fused optimizer": {"_step_supports_amp_scaling": BOOL, "_optimizer_step_post_hooks": instance(dict)},
        "state_dict_loader": {"_load_state_dict": takes("state_dict", "storage_reader")},
        "fsdp2 chunk": {"offsets": SEQUENCE, "sizes": SEQUENCE},
        "scheduled optimizer": {"step._wrapped_by_lr_sched": BOOL, "_opt_called": BOOL},
        "clip_grad": {
            "clip_grad_norm_.__wrapped__": takes("parameters", "max_norm", "norm_type"),
            "_clip_grads_with_norm_.__wrapped__": takes("parameters", "max_norm", "total_norm"),
        },
        "GradScaler": {"_unscale_grads_": takes("self", "optimizer", "inv_scale", "found_inf")},
        "fsdp2 module": {"_get_fsdp_state": takes()},
        "fsdp2 state": {"_fsdp_param_groups": SEQUENCE, "_fsdp_param_group": bool},
        "fsdp2 group": {
            "device": instance(torch.device),
            "mp_policy.param_dtype": DTYPE,
            "mp_policy.reduce_dtype": instance(torch.dtype, NONE),
            "mesh_info.replicate_process_group": lambda group: group.size() == 1,
            "mesh_info.mesh": lambda mesh: mesh.shape == (2, 2),
            "gradient_divide_factor": instance(NONE),
            "fsdp_params": SEQUENCE,
            "_all_reduce_hook": instance(NONE),
            "unshard": callable,
            "post_backward": callable,
            "_all_gather_result.all_gather_output": TENSOR,
        },
        "fsdp2 parameter": {"sharded_param._local_tensor": TENSOR, "sharded_param.__create_chunk_list__": takes()},
        "fsdp1": {
            "process_group": GROUP,
            "_inter_node_pg": GROUP,
            "compute_device": instance(torch.device),
            "fsdp_modules": takes("module"),
            "_comm_hook": callable,
            "_comm_hook_state": instance(torch.optim.Optimizer),
            "_handle.uses_sharded_strategy": BOOL,
            "_handle._reduce_dtype": DTYPE,
            "_handle.reshard": takes("free_unsharded_flat_param"),
            "_handle.post_reshard": callable,
            "_handle._prefetched": BOOL,
            "_handle._all_gather_flat_param": takes("padded_unsharded_flat_param"),
            "_handle.flat_param._local_shard": TENSOR,
        },
        "fsdp1 flat": {
            **dict.fromkeys(["_numels_with_padding", "_is_padding_mask", "_shapes", "_params"], SEQUENCE),
            **dict.fromkeys(["_param_infos", "_shard_param_infos", "_shared_param_infos"], SEQUENCE),
        },
        "fsdp1 info": {"module": instance(nn.Module), "param_name": instance(str)},
        "fsdp1 shared info": {"prim_module": instance(nn.Module), "prim_param_name": instance(str)},
        "fsdp1 shard info": {
            "in_shard": BOOL,
            **dict.fromkeys(["offset_in_shard", "numel_in_shard", "intra_param_start_idx", "intra_param_end_idx"], INT),
        },
    },
    "fsdp_lowrank/_huggingface.py": {
        "accelerate.accelerator": {
            "Accelerator.save_state": mentions("self._optimizers", "return save_location"),
            "Accelerator.load_state": mentions("self._optimizers", "hook(models, input_dir)"),
        },
        "accelerator": {
            **dict.fromkeys(["_models", "_optimizers", "_schedulers"], SEQUENCE),
            "distributed_type": instance(str),
            "register_load_state_pre_hook": takes("hook"),
        },
        "accelerated scheduler": {"scheduler._last_lr": SEQUENCE},
        "accelerated optimizer": {"scaler": instance(NONE), "optimizer": instance(torch.optim.Optimizer)},
        "transformers.trainer": {
            "SCHEDULER_NAME": instance(str),
            "save_fsdp_model": takes("fsdp_plugin", "accelerator", "model", "output_dir"),
            "get_fsdp_ckpt_kwargs": takes(),
            "Trainer._save_optimizer_and_scheduler": takes("self", "output_dir"),
            "Trainer._load_optimizer_and_scheduler": takes("self", "checkpoint"),
        },
        "trainer": {
            **dict.fromkeys(["is_fsdp_enabled", "is_deepspeed_enabled", "args.should_save"], BOOL),
            "lr_scheduler": instance(NONE),
            "model": instance(nn.Module),
            "accelerator.state.__class__.__init__": mentions("self.fsdp_plugin"),
        },
    },
    "fsdp_lowrank/_torchtitan.py": {
        "torchtitan": {
            "MoEStateDictAdapter._caculate_indices_from_placements": mentions("dtensor_placements", "placement.dim"),
        },
    },
    "ds_lowrank/_huggingface.py": {
        "accelerate.accelerator": {"map_pytorch_optim_to_deepspeed": takes("optimizer")},
        "accelerate.utils": {"DeepSpeedPlugin.fill_match": mentions("(self, ds_key_long,", "self.hf_ds_config")},
    },
    "ds_lowrank/_deepspeed.py": {
        "deepspeed": {
            "ops.__compatible_ops__": lambda ops: "deepspeed_shm_comm" in ops,
            "zero.GatheredParameters.__init__": takes("self", "params", "modifier_rank"),
            "zero.GatheredParameters.__exit__": callable,
            "utils.safe_set_full_fp32_param": mentions("_z3_optimizer", "_hp_mapping", "set_full_hp_param"),
            "utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint": mentions("tag", "lazy_mode"),
            "utils.safe_get_full_grad": mentions("get_fp32_grad_for_param", "_hp_mapping", "get_full_hp_grad"),
            "utils.safe_set_full_grad": mentions("set_fp32_grad_for_param", "set_full_hp_grad"),
            "utils.groups._get_data_parallel_group": mentions("initialize_sequence_parallel"),
            "zero.Init": takes("module", "data_parallel_group"),
            "runtime.zero.partition_parameters.ZeroParamStatus.NOT_AVAILABLE": bool,
        },
        "DeepSpeedEngine": {
            "_is_supported_optimizer": takes("self", "optimizer_name"),
            "_set_distributed_vars": mentions("device_rank", "local_rank", "set_device"),
            "__init__": lambda init: {"args", "mesh_device"} <= inspect.signature(init).parameters.keys(),
            "__del__": takes("self"),
            "_broadcast_model": takes("self"),
            "_backward_prologue": mentions("_support_torch_style_backward", "_running_engine_backward"),
            "_backward_epilogue": takes("self"),
            "_common_checkpoint_state": mentions("training_dataloader.data_sampler", "random_ltd_scheduler"),
            **dict.fromkeys(["curriculum_learning_enabled", "random_ltd_enabled"], takes("self")),
            "_configure_optimizer": takes("self", "client_optimizer", "model_parameters"),
            "_take_model_step": takes("self", "lr_kwargs"),
            "_zero3_consolidated_16bit_state_dict": takes("self", "exclude_frozen_parameters"),
            "_copy_recovery_script": takes("self", "save_path"),
            "module_state_dict": callable,
            **dict.fromkeys(
                [
                    *("_get_buffer_names", "_get_shared_params", "fp16_enabled", "loss_scale", "dynamic_loss_scale"),
                    *("dynamic_loss_scale_args", "torch_autocast_enabled", "torch_autocast_dtype", "zero_overlap_comm"),
                    *("zero_prefetch_bucket_size", "zero_max_reuse_distance", "zero_max_live_parameters"),
                    *("zero_param_persistence_threshold", "zero_model_persistence_threshold", "zero_offload_param"),
                    "zero_module_granularity_threshold",
                ],
                takes("self"),
            ),
        },
        "stock engine": {
            "_config._param_dict": instance(dict),
            "config": instance(dict),
            "module": instance(nn.Module),
            "optimizer": bool,
            "basic_optimizer": bool,
            "seq_dp_world_size": INT,
            **dict.fromkeys(["_support_torch_style_backward", "_running_engine_backward"], BOOL),
            "_manual_backward_expected": BOOL,
            "training_dataloader": instance(NONE),
            "torch_autocast_z0_gradscaler": instance(NONE),
            "_global_grad_norm": lambda norm: norm > 0,
            "_is_gradient_accumulation_boundary": lambda boundary: boundary is False,
        },
        "MoE": {"deepspeed_moe.ep_group": instance(NONE), "deepspeed_moe.experts.deepspeed_experts": len},
        "zero3 coordinator": {
            "_DeepSpeedZeRoOffload__allgather_stream": instance(NONE),
            "release_backward_leftovers": takes(),
        },
        "zero3 parameter": {
            **dict.fromkeys(["ds_id", "ds_numel"], INT),
            **dict.fromkeys(["all_gather", "all_gather_coalesced", "convert_to_zero_parameters"], callable),
            "ds_shape": instance(torch.Size),
            "ds_tensor": TENSOR,
            "ds_process_group": GROUP,
            "ds_zero_param_process_group": instance(NONE),
            "ds_status": lambda status: status.name == "NOT_AVAILABLE",
        },
    },
}


def torch_objects():
    from torch.distributed.checkpoint import state_dict_loader
    from torch.distributed.pipelining import schedules

    fsdp2, fsdp1 = probe("fsdp2", 2, dtype="bf16"), probe("fsdp1", 2)
    train(fsdp2, [0])
    train(fsdp1, [0])
    state, flat = fsdp2.model._get_fsdp_state(), fsdp1.model._handle.flat_param
    fsdp2.model.unshard(async_op=True)
    scheduled = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.ConstantLR(scheduled)
    scheduler.optimizer.step()
    return {
        "torch": torch,
        "world": dist.group.WORLD,
        "gloo": dist.group.WORLD._get_backend(torch.device("cpu")),
        "ProcessGroupGloo": dist.ProcessGroupGloo,
        "module": nn.Linear(1, 1),
        "hook": nn.Linear(1, 1).register_forward_pre_hook(print),
        "fsdp1 parameter": flat._params[0],
        "fused optimizer": torch.optim.AdamW(nn.Linear(1, 1).parameters(), fused=True),
        "state_dict_loader": state_dict_loader,
        "pipelining": schedules,
        "fsdp2 chunk": state._fsdp_param_group.fsdp_params[0].sharded_param.__create_chunk_list__()[0],
        "DDP": nn.parallel.DistributedDataParallel,
        "a DDP": nn.parallel.DistributedDataParallel(nn.Linear(1, 1), static_graph=True),
        "scheduled optimizer": scheduled,
        "clip_grad": nn.utils.clip_grad,
        "GradScaler": torch.amp.GradScaler,
        "fsdp2 module": fsdp2.model,
        "fsdp2 state": state,
        "fsdp2 group": state._fsdp_param_group,
        "fsdp2 parameter": state._fsdp_param_group.fsdp_params[0],
        "fsdp1": fsdp1.model,
        "fsdp1 flat": flat,
        "fsdp1 info": flat._param_infos[0],
        "fsdp1 shared info": flat._shared_param_infos[0],
        "fsdp1 shard info": flat._shard_param_infos[0],
    }


def huggingface_objects(folder):
    import accelerate
    import transformers.trainer

    from tests.huggingface import fresh, make_trainer

    with fresh():
        trainer = make_trainer(None, folder)
        optimizer = trainer.accelerator.prepare(torch.optim.SGD(trainer.model.parameters()))
        scheduler = trainer.accelerator.prepare(torch.optim.lr_scheduler.ConstantLR(optimizer))
        accelerator = types.SimpleNamespace(
            **{
                name: getattr(trainer.accelerator, name)
                for name in NAMES["fsdp_lowrank/_huggingface.py"]["accelerator"]
            }
        )
        trainer.args = types.SimpleNamespace(
            should_save=trainer.args.should_save
        )  # These read state that `fresh` ends.
    return {
        "accelerate.accelerator": accelerate.accelerator,
        "accelerate.utils": accelerate.utils,
        "accelerator": accelerator,
        "accelerated optimizer": optimizer,
        "accelerated scheduler": scheduler,
        "transformers.trainer": transformers.trainer,
        "trainer": trainer,
    }


def deepspeed_objects():
    import deepspeed

    from lowrank_tools.training.backends import Setup, prepare

    stock, ours = prepare(Probe(), Setup("zero2", {"max_grad_norm": 1.0}, dense=True)), probe("zero3")
    train(stock, [0])
    stock.model.set_gradient_accumulation_boundary(False)
    return {
        "deepspeed": deepspeed,
        "DeepSpeedEngine": deepspeed.DeepSpeedEngine,
        "stock engine": stock.model,
        "MoE": deepspeed.moe.layer.MoE(4, nn.Linear(4, 4)),
        "zero3 coordinator": ours.model.coordinator,
        "zero3 parameter": ours.model.module.head.weight,
    }


def changed_names(folder):
    objects, changed = torch_objects() | huggingface_objects(folder) | deepspeed_objects(), []
    sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()  # Those need Triton.
    objects["torchtitan"] = importlib.import_module("torchtitan.models.utils")
    for owners in NAMES.values():
        for owner, paths in owners.items():
            for path, is_as_expected in paths.items():
                try:
                    assert is_as_expected(attrgetter(path)(objects[owner]))
                except (AttributeError, AssertionError):
                    changed.append(f"{owner}: {path}")
    return changed


def test_each_name_still_gives_what_we_rely_on(ranks, tmp_path):
    not_there_yet = {"fsdp2 state: _fsdp_param_groups"} if torch.__version__ < "2.13" else set()  # We do without it.
    assert set(ranks(4).run(changed_names, tmp_path)[0]) <= not_there_yet


def borrowed_names(path):
    """Attributes that it reads or writes, private methods that it overrides, and names that it gives as strings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.bases:
            names |= {item.name for item in node.body if isinstance(item, ast.FunctionDef) and item.name[0] == "_"}
        if isinstance(node, ast.Call) and re.search(r"attr|around|replace", ast.unparse(node.func)):
            names |= {arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)}
    return names


PUBLIC = (Tensor, nn, nn.Module, dist, dist.group, torch.amp, torch.optim, torch.optim.Optimizer, torch.cuda.Stream)
PYTHON = (
    np,
    list,
    dict,
    str,
    types,
    types.FunctionType,
    types.CellType,
    inspect,
    inspect.Signature,
    inspect.BoundArguments,
)
OURS = {
    *("_module", "between_nodes", "flat", "sharded", "stats", "trained", "wanted", "check", "set_up_optimizer"),
    *("before_step", "after_step", *dir(Patches), *dir(Stats())),
    *("make_way_for", "lowrank_edit", "_method", "length", "is_collected", "shared_weights"),
    *("of", "param", "script_optimizers", "check_scaling", "methods", "default"),
}
OF_OLDER_DEEPSPEED = {"compression_scheduler", "_configure_compression_scheduler"}
"""tests/stacks/test_oldest_deepspeed.py runs these."""


@pytest.mark.parametrize("module", NAMES)
def test_no_name_goes_unwatched(module):
    watched = {name for paths in NAMES[module].values() for path in paths for name in path.split(".")}
    harmless = {name for holder in (*PUBLIC, *PYTHON) for name in dir(holder) if not re.match(r"_[^_]", name)}
    harmless |= {"__version__", "WORLD", "partial", "save", "half", "optim", "amp", "current_stream"}
    harmless |= {"get_total_norm", "static_graph", "exists", "parent", "environ", "patch", "dict", "enabled"}
    harmless |= {"fsdp_plugin", "data_sampler", "random_ltd_scheduler"}  # Functions above are held to mention them.
    harmless |= {"initialize_sequence_parallel", "_stage", "_stages", "submod", "group", "modules"}
    harmless |= {"hf_ds_config", "util", "find_spec"}
    harmless |= {"serialization", "safe_globals", "rank", "empty_like", "set_device", "mesh_dim_names", "device_rank"}
    assert borrowed_names(ROOT / module) - watched - harmless - OURS - OF_OLDER_DEEPSPEED == set()


def test_every_private_module_is_watched():
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("*lowrank*/**/_[a-z]*.py")} == NAMES.keys()
