"""The weights of a checkpoint that DeepSpeed saved with another optimizer."""

import pickle
from pathlib import Path
from typing import Any

from torch import Tensor

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.selection import clean_name
from lowrank_core.storage.checkpoint import write_weights
from lowrank_core.storage.files import read_file
from lowrank_core.storage.folders import SUFFIX
from lowrank_core.storage.pieces import abandon_any_step
from lowrank_core.storage.state_dicts import NOT_LOWRANKS, take_rates_from, warn_of_fresh_state

from . import _deepspeed

MODEL_FILE = "mp_rank_00_model_states.pt"
STAGE_3_MODEL_FILE = f"zero_pp_rank_0_{MODEL_FILE}"
EXPERT_FILES = f"layer_*_expert_*_{MODEL_FILE}"
NOT_STOCK = "saved_by_lowrank"
"""In the model's file, where a script's own state may have any of stock's keys."""


def read(folder: Path) -> dict[str, Any] | None:
    """What the model's file holds, or None if the checkpoint is lowrank's."""
    path = next((folder / name for name in (MODEL_FILE, STAGE_3_MODEL_FILE) if (folder / name).exists()), None)
    if path is None or any(folder.glob(f"rank_*{SUFFIX}")):
        return None
    with _deepspeed.allowing_own_classes():
        saved = read_file(path)
    return saved if "ds_config" in saved and NOT_STOCK not in saved else None


def load_weights(engine: Any, folder: Path, saved: dict[str, Any], optimizer_too: bool, strict: bool) -> None:
    """Collective."""
    is_from_stage_3 = not (folder / MODEL_FILE).exists()
    with on_every_rank():
        if optimizer_too and not engine.optimizer.stands_in:
            raise LowRankError(
                f"{folder} was saved with another optimizer. Pass load_module_only=True to start from its weights."
            )
        stored = _read_stage_3(folder) if is_from_stage_3 else saved["module"]
        for path in folder.glob(EXPERT_FILES):
            stored = stored | read_file(path)
    if is_from_stage_3 or engine.coordinator or engine.has_moe_layers:
        _write_shards(engine, stored, strict)
    else:
        engine.module.load_state_dict(stored, strict=strict)
    if optimizer_too:
        warn_of_fresh_state(NOT_LOWRANKS)


def _write_shards(engine: Any, stored: dict[str, Any], strict: bool) -> None:
    """One weight at a time, since the whole model may not fit."""
    with on_every_rank():
        weights = {clean_name(name): weight for name, weight in stored.items()}
        for shard in engine.optimizer.engine.layout.shards:
            shape = tuple(weights[shard.name].shape) if shard.name in weights else "missing"
            if shape != shard.info.shape and (strict or shard.name in weights):
                raise LowRankError(
                    f"The checkpoint is of a different model: {shard.name} is {shape} there, and {shard.info.shape} "
                    "here. Build the model as it was when it was saved."
                )

    def master_of(shard: Shard) -> Tensor | None:
        return shard.weight_span.of(weights[shard.name].contiguous().view(-1)) if shard.name in weights else None

    abandon_any_step(engine.optimizer.binding)
    write_weights(engine.optimizer.engine, master_of, weights)


def apply_schedule(scheduler: Any) -> None:
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's own do not save their rates.
        scheduler.step(scheduler.last_batch_iteration)
    else:
        take_rates_from(scheduler)


def _read_stage_3(folder: Path) -> dict[str, Any]:
    try:
        return _deepspeed.stock_stage_3_weights(folder)
    except (pickle.UnpicklingError, ValueError) as error:
        raise LowRankError(
            f"{folder} is a checkpoint of stock ZeRO-3 that lacks some ranks' files, or holds Python objects. "
            "Convert it with its zero_to_fp32.py, and load those weights before deepspeed.initialize."
        ) from error
