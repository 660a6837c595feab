"""What `lowrank train` will do: its flags, over a DeepSpeed config, over the model's preset."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lowrank_core import LowRankError
from lowrank_core.comm.collectives import world_size
from lowrank_core.deepspeed_config import with_planned_values
from lowrank_core.deepspeed_params import MUON_TYPES, MuonParams, check_optimizer_section, gets_muon, without_adam_keys
from lowrank_core.metrics import file_of
from lowrank_core.planning.selection import clean_name
from lowrank_core.settings import read_settings
from lowrank_core.spans import ceil_div

from .backends import Groups, Setup
from .config_file import read_config, section, without_auto
from .models import PRESETS, Preset, parameter_groups


@dataclass(frozen=True)
class Recipe:
    setup: Setup
    steps: int
    batch_size: int
    sequence_length: int
    embedding_lr_factor: float
    seed: int
    muon: MuonParams | None = None
    """If the config is for DeepSpeed's Muon, which has its own rates and groups."""

    def groups_for(self, model: nn.Module) -> Groups:
        """Call it before `model` is sharded, which hides the shapes."""
        if (muon := self.muon) is None:
            return lambda sharded: parameter_groups(sharded, self.setup.settings["lr"], self.embedding_lr_factor)
        names = {name for name, param in model.named_parameters() if gets_muon(name, param.ndim)}

        def groups(sharded: nn.Module) -> list[dict[str, Any]]:
            hidden = {param for name, param in sharded.named_parameters() if clean_name(name) in names}
            return muon.groups(sharded.parameters(), hidden)

        return groups


def preset_of(args: argparse.Namespace) -> Preset:
    """A model from a folder trains with the recipe of the 130m preset."""
    return PRESETS.get(args.model.lower(), PRESETS["130m"])


def make_recipe(args: argparse.Namespace) -> Recipe:
    preset = preset_of(args)
    config = without_auto(with_planned_values(read_config(args.config))) if args.config else {}
    optimizer = section(config, "optimizer")
    kind = str(args.optimizer or optimizer.get("type", "" if args.config else "lowrank")).lower()
    if kind not in ("lowrank", "lowrankadam", "lowrankmuon", "adamw", "adam"):
        raise LowRankError(
            f'optimizer.type in {args.config} is {optimizer.get("type", "missing")!r}. Set it to "LowRankAdam" or '
            '"LowRankMuon", or to "AdamW" for the baseline.'
        )
    check_optimizer_section(optimizer)
    if not isinstance(clipping := config.get("gradient_clipping", 1.0), int | float):
        raise LowRankError(f"gradient_clipping in {args.config} is {clipping!r}. It must be a number; 0 turns it off.")
    given = without_adam_keys(section(optimizer, "params")) | dict(args.set)
    given |= {name: value for name in ("lr", "node_size") if (value := getattr(args, name)) is not None}
    muon = MuonParams(given) if str(optimizer.get("type")).lower() in MUON_TYPES else None
    settings = {"lr": preset.lr, "betas": preset.betas, "max_grad_norm": clipping, "seed": args.seed}
    settings |= given if muon is None else muon.settings
    read_settings(settings)
    if settings.get("metrics") and file_of(Path(settings["metrics"])).resolve() == file_of(args.output).resolve():
        del settings["metrics"]  # The run writes that file itself.

    stage = section(config, "zero_optimization").get("stage", 0 if args.config else 2)
    if stage not in (0, 1, 2, 3):
        raise LowRankError(f"zero_optimization.stage in {args.config} is {stage!r}. Set it to 0, 1, 2 or 3.")
    backend = args.backend or f"zero{int(stage)}"
    if "scheduler" in config and not backend.startswith("zero"):
        raise LowRankError(f"{args.config} names a DeepSpeed scheduler, which {backend} cannot run. Remove it.")
    if scheduler := section(config, "scheduler"):
        filled = {"warmup_num_steps": max(2, args.steps // 10), "warmup_max_lr": settings["lr"]}
        filled = {"WarmupLR": filled, "WarmupDecayLR": filled | {"total_num_steps": args.steps}}
        scheduler["params"] = filled.get(scheduler.get("type", ""), {}) | section(scheduler, "params")
    enabled = [name for name in ("bf16", "fp16") if _flag(config, name)]
    batch_size, accumulation = _batch(args, config, preset)
    is_baseline = kind in ("adamw", "adam")
    setup = Setup(backend, settings, is_baseline, args.dtype or (*enabled, "fp32")[0], accumulation, config)
    length, factor = args.sequence_length or preset.sequence_length, args.embedding_lr_factor
    factor = factor or preset.embedding_lr_factor
    return Recipe(setup, args.steps, batch_size, length, factor, args.seed, None if is_baseline else muon)


def _flag(config: dict[str, Any], key: str) -> bool:
    if (value := section(config, key).get("enabled", False)) not in (True, False):
        raise LowRankError(f"{key}.enabled in the config is {value!r}. It must be true or false, without quotes.")
    return value


def _batch(args: argparse.Namespace, config: dict[str, Any], preset: Preset) -> tuple[int, int]:
    """Sequences a step over all workers, and micro-batches a worker."""
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    for key in keys:
        if not isinstance(value := config.get(key, 1), int | float) or value < 1 or value % 1:
            raise LowRankError(f"{key} in the config is {value!r}. It must be a whole number, 1 or more.")
    total, micro, accumulation = (int(config.get(key, 0)) for key in keys)
    workers, micro = world_size(), args.micro_batch_size or micro
    if not total and keys[1] in config:
        total = micro * (accumulation or 1) * workers
    total = args.batch_size or total or preset.batch_size
    if micro or not accumulation:
        accumulation = ceil_div(total, workers * (micro or preset.micro_batch_size))
    if total < workers:
        raise LowRankError(f"A batch of {total} sequences is too small for {workers} workers. Raise --batch-size.")
    return total, min(accumulation, total // workers)
