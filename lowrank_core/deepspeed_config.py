"""What a DeepSpeed config means for lowrank, and the keys that cannot work with it."""

import copy
from dataclasses import replace
from typing import Any

from .deepspeed_params import check_optimizer_section
from .errors import LowRankError
from .settings import Settings

NAME, MUON_NAME = "LowRankAdam", "LowRankMuon"
PLANNED = "lowrank_auto"
"""The section in which `lowrank plan` gives, by their paths, values for each "auto" that no trainer fills in."""

_REFUSED: list[tuple[str, tuple[Any, ...], str]] = [
    ("zero_optimization.zero_quantized_gradients", (), "Cores replace the gradients. Set it to false."),
    ("zero_optimization.zero_quantized_weights", (), "Weights are gathered inside a node only. Set it to false."),
    ("zero_optimization.zero_quantized_nontrainable_weights", (), "Set it to false."),
    ("zero_optimization.offload_optimizer.device", ("none", "cpu"), 'Set it to "cpu".'),
    ("zero_optimization.offload_param.device", ("none", "cpu"), 'Set it to "cpu".'),
    ("zero_optimization.offload_optimizer.super_offload", (), "It is an optimizer of its own. Remove it."),
    ("zero_optimization.zenflow", (), "It is an optimizer of its own. Remove it."),
    ("zero_optimization.reflow", (), "It is an optimizer of its own. Remove it."),
    ("zero_optimization.mics_shard_size", (-1,), 'Use "node_size" among the optimizer\'s params instead.'),
    ("tensor_parallel.autotp_size", (1,), "Remove it, and use ZeRO stage 3 for a model that is too large."),
    ("expert_parallel.enabled", (), "Remove it, and use ZeRO stage 3, or deepspeed.moe's layers."),
    ("hybrid_engine.enabled", (), "Set it to false."),
    ("compile.deepcompile", (), "It reduces gradients densely. Set it to false, and use torch.compile on the blocks."),
    ("compression_training.weight_quantization.shared_parameters.enabled", (), "Set it to false."),
    ("amp.enabled", (), 'Use "bf16" or "fp16" instead.'),
    ("gradient_allreduce_op", ("mean",), 'Gradients are averaged. Set it to "mean".'),
    ("checkpoint.load_universal", (), "lowrank's checkpoints load at any size as they are. Set it to false."),
    ("checkpoint.writer", (), "lowrank writes its own checkpoint files. Remove it."),
]


def lookup(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def with_planned_values(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with its planned values in their places, or the config itself if it has none."""
    if not isinstance(planned := config.get(PLANNED), dict):
        return config
    filled = copy.deepcopy({key: value for key, value in config.items() if key != PLANNED})
    for path, value in planned.items():
        if lookup(filled, path) == "auto":
            parent, _, key = path.rpartition(".")
            (lookup(filled, parent) if parent else filled)[key] = value
    return filled


def names_lowrank(config: dict[str, Any]) -> bool:
    return str(lookup(config, "optimizer.type")).lower() in (NAME.lower(), MUON_NAME.lower())


def refused_keys(config: dict[str, Any]) -> list[tuple[str, Any, str]]:
    """Each one's path, its value and the fix."""
    given = ((path, lookup(config, path), allowed, fix) for path, allowed, fix in _REFUSED)
    return [(path, value, fix) for path, value, allowed, fix in given if value and value not in allowed]


def refuse_unsupported(config: dict[str, Any]) -> None:
    check_optimizer_section(config.get("optimizer") or {})
    for path, value, fix in refused_keys(config):
        raise LowRankError(f"{path} is {value!r} in the DeepSpeed config, which cannot work with {NAME}. {fix}")


def merge_settings(settings: Settings, config: dict[str, Any], clipping: float) -> Settings:
    """Take over what the config says outside its optimizer section."""
    if (
        settings.max_grad_norm is not None
        and config.get("gradient_clipping", settings.max_grad_norm) != settings.max_grad_norm
    ):
        raise LowRankError("'max_grad_norm' and 'gradient_clipping' differ. Keep only gradient_clipping.")
    hpz = lookup(config, "zero_optimization.zero_hpz_partition_size") or 1
    if hpz > 1 and settings.node_size not in (None, hpz):
        raise LowRankError("'node_size' and 'zero_hpz_partition_size' differ. Keep only node_size.")
    offload = lookup(config, "zero_optimization.offload_optimizer.device") == "cpu"
    return replace(
        settings,
        max_grad_norm=(clipping if settings.max_grad_norm is None else settings.max_grad_norm) or None,
        node_size=hpz if hpz > 1 else settings.node_size,
        offload=settings.offload or offload or bool(lookup(config, "zero_optimization.cpu_offload")),
    )
