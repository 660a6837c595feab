"""`save_checkpoint` and `load_checkpoint`: the core's files, laid out so that DeepSpeed's own tools read them too."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.storage.checkpoint import rank_record, restore
from lowrank_core.storage.choosing import load_newest, saves_in
from lowrank_core.storage.files import write_durably
from lowrank_core.storage.folders import SUFFIX
from lowrank_core.storage.pieces import SAME_CHECKPOINT
from lowrank_core.storage.writing import Save, finish_saving, write_save

from . import stock_checkpoint
from .stock_checkpoint import MODEL_FILE, NOT_STOCK

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_ARRAY = "numpy"
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def save(
    engine: Any,
    save_dir: str | os.PathLike[str],
    tag: Any = None,
    client_state: dict[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    *,
    wait: bool = True,
) -> bool | Save:
    """With `wait=False`, the files are written while training goes on, and it returns what has a `wait()`."""
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    require_agreement({"the checkpoint's tag": tag}, "Pass the same tag on every rank.")
    draft = Path(save_dir, f".latest.{world_rank()}.partial")

    def once_whole() -> None:
        if engine.local_rank == 0:
            engine.copy_recovery_scripts(str(save_dir))
            if save_latest:
                write_durably(draft, lambda file: file.write(tag.encode()))
                draft.replace(Path(save_dir, "latest"))

    engine.before_step()
    with engine.optimizer.shared_weights():
        files = _files(engine, client_state or {}, exclude_frozen_parameters)
        under_way = write_save(Path(save_dir, tag), files, wait, once_whole)
    return wait or under_way


def _files(engine: Any, client_state: dict[str, Any], exclude_frozen_parameters: bool) -> dict[str, dict[str, Any]]:
    """Collective. Return this rank's files, by name."""
    optimizer, layout = engine.optimizer, engine.optimizer.engine.layout
    record = rank_record(optimizer, client_state, frozen=not exclude_frozen_parameters)
    record["deepspeed"] = {
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "lr_scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
        "loss_scaler": {k: v for k, v in vars(optimizer.loss_scaler).items() if k in _SCALER}
        if optimizer.loss_scaler
        else {},
        "data": {key: _without_arrays(each.state_dict()) for key, each in engine.data_state().items()},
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
    finish_saving()
    require_agreement({"the checkpoint's tag": tag and str(tag)}, "Pass the same tag on every rank.")
    with on_every_rank():
        latest = Path(load_dir, "latest")
        own = latest.read_text().strip() if tag is None and latest.is_file() else None
    latest_tags = set(gather_json(own)) - {None}
    if tag is None and not latest_tags:
        return None, None
    optimizer_too = load_optimizer_states and not load_module_only
    load_one = partial(_load, engine, load_module_strict, optimizer_too, load_lr_scheduler_states, load_module_only)
    folders = _from_the_latest_back(Path(load_dir), latest_tags) if tag is None else [Path(load_dir, str(tag))]
    folder, client_state = load_newest(folders, load_one)
    return str(folder), client_state


def _from_the_latest_back(root: Path, tags: set[str]) -> Iterator[Path]:
    """Collective. `tags` are those that the nodes' `latest` files name."""
    named = [root / tag for tag in sorted(tags)]
    if len(named) == 1:
        yield named[0]
    saves = saves_in(root)
    first = next((index for index, save in enumerate(saves) if save in named), 0)
    yield from (save for save in saves[first:] or named if [save] != named)


def _load(
    engine: Any,
    load_module_strict: bool,
    optimizer_too: bool,
    load_lr_scheduler_states: bool,
    load_module_only: bool,
    folder: Path,
) -> dict[str, Any]:
    engine.before_step()
    with on_every_rank():
        stock = stock_checkpoint.read(folder)
    require_agreement({"whether the checkpoint is lowrank's": stock is None}, SAME_CHECKPOINT)
    if stock is not None:
        stock_checkpoint.load_weights(engine, folder, stock, optimizer_too, load_module_strict)
        if load_module_only:
            return {}
        _resume_counting(engine, {name: stock[name] for name in _COUNTERS}, stock, load_lr_scheduler_states)
        if load_lr_scheduler_states and engine.lr_scheduler:
            stock_checkpoint.apply_schedule(engine.lr_scheduler)
        return {key: value for key, value in stock.items() if key not in ("module", "optimizer")}

    record = restore(folder, engine.optimizer, optimizer_too, load_module_strict)
    saved, stats = record.get("deepspeed", {}), engine.optimizer.stats  # Another back end may have saved it.
    if not load_module_only:
        counters = saved.get("counters", {"global_steps": stats.steps + stats.skipped_steps})
        _resume_counting(engine, counters, saved, load_lr_scheduler_states)
    if optimizer_too and engine.optimizer.loss_scaler:
        vars(engine.optimizer.loss_scaler).update(saved.get("loss_scaler", {}))
    return record["extra"] or {}


def _resume_counting(engine: Any, counters: dict[str, int], saved: dict[str, Any], scheduler_too: bool) -> None:
    for name, value in counters.items():
        setattr(engine, name, value)
    for key, each in engine.data_state().items():
        if (state := saved.get("data", saved).get(key)) is not None:
            each.load_state_dict(_with_arrays(state))
    if scheduler_too and engine.lr_scheduler and saved.get("lr_scheduler"):
        engine.lr_scheduler.load_state_dict(saved["lr_scheduler"])


def _without_arrays(value: Any) -> Any:
    """A file that holds NumPy's arrays would not load with `weights_only`."""
    if isinstance(value, np.ndarray | np.generic):
        return {_ARRAY: value.tolist(), "dtype": str(value.dtype)}
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return type(value)(map(_without_arrays, value)) if isinstance(value, list | tuple) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return np.array(value[_ARRAY], value["dtype"])[()]
    if isinstance(value, dict):
        return {key: _with_arrays(each) for key, each in value.items()}
    return type(value)(map(_with_arrays, value)) if isinstance(value, list | tuple) else value
