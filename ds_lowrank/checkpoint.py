"""`save_checkpoint` and `load_checkpoint`: the core's files, laid out so that DeepSpeed's own tools read them too."""

import os
from pathlib import Path
from typing import Any

import torch

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.storage.checkpoint import rank_record, restore
from lowrank_core.storage.folders import SUFFIX, write_durably, write_save
from lowrank_core.storage.pieces import SAME_CHECKPOINT

from . import stock_checkpoint
from .stock_checkpoint import MODEL_FILE, NOT_STOCK

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def save(
    engine: Any,
    save_dir: str | os.PathLike[str],
    tag: Any = None,
    client_state: dict[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    require_agreement({"the checkpoint's tag": tag}, "Pass the same tag on every rank.")
    engine.before_step()
    with engine.optimizer.shared_weights():
        write_save(Path(save_dir, tag), _files(engine, client_state or {}, exclude_frozen_parameters))
    with on_every_rank():
        if engine.local_rank == 0:
            engine.copy_recovery_scripts(str(save_dir))
            if save_latest:
                partial = Path(save_dir, f".latest.{world_rank()}.partial")
                write_durably(partial, lambda file: file.write(tag.encode()))
                partial.replace(Path(save_dir, "latest"))
    return True


def _files(engine: Any, client_state: dict[str, Any], exclude_frozen_parameters: bool) -> dict[str, dict[str, Any]]:
    """Collective. This rank's, by name."""
    optimizer, layout = engine.optimizer, engine.optimizer.engine.layout
    record = rank_record(optimizer, client_state, frozen=not exclude_frozen_parameters)
    record["deepspeed"] = {
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "lr_scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
        "loss_scaler": {k: v for k, v in vars(optimizer.loss_scaler).items() if k in _SCALER}
        if optimizer.loss_scaler
        else {},
    }

    # zero_to_fp32.py joins the ranks' slices of each group. Every parameter is a group, and only one copy may count.
    counted = layout.topology.node == 0 or not layout.replicated
    slices = [part["values"] if counted else torch.empty(0) for part in record["weights"].values()]
    as_stage_2 = {"zero_stage": 2, "partition_count": world_size(), "single_partition_of_fp32_groups": slices}
    files = {f"zero_pp_rank_{world_rank()}_mp_rank_00{SUFFIX}": {"lowrank": record, "optimizer_state_dict": as_stage_2}}
    if world_rank() == 0:
        shapes = [{name: torch.Size(shape)} for name, shape in record["shapes"].items()]
        model = engine.model_file_content(exclude_frozen_parameters) | {"param_shapes": shapes, NOT_STOCK: True}
        files[MODEL_FILE] = client_state | model  # Lightning's converter looks for its state here.
    return files


def load(
    engine: Any,
    load_dir: str | os.PathLike[str],
    tag: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Any = None,
) -> tuple[str | None, dict[str, Any] | None]:
    with on_every_rank():
        if custom_load_fn is not None:
            raise LowRankError(
                "custom_load_fn cannot work with LowRankAdam. Load those weights before deepspeed.initialize."
            )
        if tag is None and Path(load_dir, "latest").is_file():
            tag = Path(load_dir, "latest").read_text().strip()
    require_agreement({"the latest checkpoint": tag and str(tag)}, SAME_CHECKPOINT)
    if tag is None:
        return None, None
    folder, optimizer_too = Path(load_dir, str(tag)), load_optimizer_states and not load_module_only
    engine.before_step()
    with on_every_rank():
        stock = stock_checkpoint.read(folder)
    require_agreement({"whether the checkpoint is lowrank's": stock is None}, SAME_CHECKPOINT)
    if stock is not None:
        stock_checkpoint.load_weights(engine, folder, stock, optimizer_too, load_module_strict)
        if load_module_only:
            return str(folder), {}
        _resume_counting(engine, {name: stock[name] for name in _COUNTERS}, stock, load_lr_scheduler_states)
        if load_lr_scheduler_states and engine.lr_scheduler:
            stock_checkpoint.apply_schedule(engine.lr_scheduler)
        return str(folder), {key: value for key, value in stock.items() if key not in ("module", "optimizer")}

    record = restore(folder, engine.optimizer, optimizer_too, load_module_strict)
    engine.weights_were_written()
    saved, stats = record.get("deepspeed", {}), engine.optimizer.stats  # Another back end may have saved it.
    if not load_module_only:
        counters = saved.get("counters", {"global_steps": stats.steps + stats.skipped_steps})
        _resume_counting(engine, counters, saved, load_lr_scheduler_states)
    if optimizer_too and engine.optimizer.loss_scaler:
        vars(engine.optimizer.loss_scaler).update(saved.get("loss_scaler", {}))
    return str(folder), record["extra"] or {}


def _resume_counting(engine: Any, counters: dict[str, int], saved: dict[str, Any], scheduler_too: bool) -> None:
    for name, value in counters.items():
        setattr(engine, name, value)
    if scheduler_too and engine.lr_scheduler and saved.get("lr_scheduler"):
        engine.lr_scheduler.load_state_dict(saved["lr_scheduler"])
