"""torchtitan's own trainer, on a small Llama. `variant` is its degrees, REPLICATExSHARDxTP, and then more flags.

With `--model.name qwen3` it trains a small mixture of experts.
"""

import json
import runpy
import sys
import types
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Shard

# It knows only accelerators, and its kernels for experts need Triton.
cpu = mock.Mock(wraps=torch.cpu, **dict.fromkeys(("reset_peak_memory_stats", "empty_cache"), lambda: None))
cpu.get_device_name, cpu.memory_stats = lambda device: "CPU", lambda device: {}
cpu.get_device_properties = lambda device: types.SimpleNamespace(total_memory=1)
with mock.patch.dict(sys.modules, dict.fromkeys(("triton", "triton.language"), mock.Mock())):
    kernels = runpy.run_path(str(Path(find_spec("torchtitan").origin).parent / "models/moe/kernels.py"))
permute_on_cpu = partial(kernels["generate_permute_indices"], use_cpu=True)
sys.modules["torchtitan.models.moe.kernels"] = mock.Mock(generate_permute_indices=permute_on_cpu)
with mock.patch.multiple(torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda kind: cpu):
    from torchtitan import train
    from torchtitan.components.optimizer import build_optimizers, build_optimizers_with_moe_load_balancing
    from torchtitan.config import ConfigManager
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.moe import MoEArgs
    from torchtitan.tools import utils

args = common.arguments()
degrees, *more_flags = args.variant.split()
replicate, shard, tp = degrees.split("x")
llama3.llama3_args["small"] = llama3.TransformerModelArgs(dim=128, n_layers=2, n_heads=4, vocab_size=264)
sizes = {"dim": 128, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 32, "vocab_size": 264}
as_in_qwen3 = {"score_func": "softmax", "score_before_experts": False}
experts = MoEArgs(num_experts=8, num_shared_experts=0, top_k=2, use_grouped_mm=False, **as_in_qwen3)
qwen3.qwen3_args["small"] = qwen3.Qwen3ModelArgs(**sizes, moe_enabled=True, moe_inter_dim=128, moe_args=experts)
if "--checkpoint.last_save_in_hf" not in more_flags:  # Qwen3 has no router biases in transformers.
    qwen3.build_optimizers = build_optimizers_with_moe_load_balancing  # As for its Llama 4 and DeepSeek-V3.
else:
    qwen3.build_optimizers = build_optimizers
assets = args.folder.parent / "assets"
if dist.get_rank() == 0 and not assets.exists():
    common.tokenizer().save_pretrained(assets / "tokenizer")
    (assets / "data").mkdir()
    rows = [json.dumps({"text": common.TEXT[start : start + 200]}) for start in range(0, len(common.TEXT), 200)]
    (assets / "data/train.jsonl").write_text("\n".join(rows))
dist.barrier()

flags = f"""
    --job.dump_folder {args.folder} --model.name llama3 --model.flavor small --model.hf_assets_path {assets}/tokenizer
    --training.dataset c4_test --training.dataset_path {assets}/data --training.steps {common.STEPS}
    --training.seq_len 32 --training.local_batch_size 4 --training.mixed_precision_param float32 --debug.seed 0
    --optimizer.lr {common.RATE} --lr_scheduler.warmup_steps 3 --metrics.log_freq 1
    --parallelism.data_parallel_replicate_degree {replicate} --parallelism.data_parallel_shard_degree {shard}
    --parallelism.tensor_parallel_degree {tp} --checkpoint.enable --checkpoint.interval {common.SAVED_AT}
    --checkpoint.keep_latest_k 0
""".split()
flags += [flag for flag in more_flags if flag != "summed"]
if args.resume:
    flags += ["--checkpoint.initial_load_path", str(args.resume / f"checkpoint/step-{common.SAVED_AT}")]
    flags += ["--checkpoint.no_initial_load_model_only"]


def count_integers(values, **bins):
    """The CPU's `histc` takes floats only."""
    return torch.bincount(values, minlength=bins["bins"])


def attend_to_all_parts(modules, mesh, kind):
    """torch's ring attention has kernels for CUDA only. This gathers the keys and values instead."""

    def forward(queries, keys, values, scale=None, enable_gqa=False, **others):
        keys, values = (DTensor.from_local(each, mesh, [Shard(2)]) for each in (keys, values))
        keys, values = (each.full_tensor(grad_placements=[Partial()]) for each in (keys, values))
        mask = torch.ones(keys.shape[2], keys.shape[2]).tril().bool().chunk(mesh.size())[mesh.get_local_rank()]
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=enable_gqa)

    for module in modules:
        module.forward = forward


with (
    mock.patch.object(torch, "histc", count_integers),
    mock.patch.object(llama3.infra.parallelize, "apply_cp_to_attention_module", attend_to_all_parts),
    mock.patch.object(dist, "init_process_group"),
    mock.patch.object(utils, "get_peak_flops", return_value=1e12),
    mock.patch.object(utils, "GarbageCollection"),
    mock.patch.object(sys, "argv", sys.argv[:1]),
    mock.patch.object(train.dist_utils, "set_pg_timeouts"),
):
    trainer = train.Trainer(ConfigManager().parse_args(flags))
    for module in torch.nn.ModuleList(trainer.model_parts).modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no sum with a factor.
    if "summed" in more_flags:  # Its DDP takes the mean of the gradients that its FSDP adds up.
        trainer.model_parts[0].output.register_full_backward_pre_hook(lambda _, given: (int(replicate) * given[0],))
    last = dist.get_world_size() - 1  # Of a pipeline, only the last stage knows the loss.
    trainer.metrics_processor.log = lambda step, loss, most, norm, **more: common.record(
        args.folder, step, loss, norm, last
    )
    if trainer.job_config.validation.enable:
        model = trainer.model_parts[0]
        trainer.metrics_processor.log_validation = lambda loss, step: (
            step < 4 or common.keep_weights(args.folder, "validated", model)
        )
    trainer.train()
    common.keep_weights(args.folder, "ended", *trainer.model_parts)
    if biases := [each for name, each in trainer.model_parts[0].named_buffers() if name.endswith("expert_bias")]:
        torch.save(torch.stack(biases), args.folder / f"router-biases-{dist.get_rank()}.pt")
    if trainer.job_config.checkpoint.last_save_in_hf:
        tokens = common.windows(4)
        with torch.no_grad():
            loss = F.cross_entropy(trainer.model_parts[0](tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        if dist.get_rank() == 0:
            torch.save([tokens, loss.item()], args.folder / "last-loss.pt")
    trainer.close()
