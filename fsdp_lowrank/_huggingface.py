"""Every private name of Accelerate and Trainer that this package uses. They change nothing for other optimizers.

Left alone, both would save only rank 0's optimizer state, and a resumed run would not be the one that was stopped.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowrank_core.comm.agreement import gather_json
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.stats import innermost
from lowrank_core.storage.checkpoint import rank_record, restore, write_rank_record
from lowrank_core.storage.files import read_file
from lowrank_core.storage.state_dicts import NOT_LOWRANKS, take_rates_from, warn_of_fresh_state


def _ours(optimizer: Any) -> bool:
    return isinstance(innermost(optimizer), LowRankOptimizer)


def _distinct(optimizers: Any) -> list[Any]:
    """The members of a joint optimizer count as one."""
    return list(dict.fromkeys(map(innermost, optimizers)))


def _save(optimizer: Any, checkpoint: str, index: int = 0) -> None:
    write_rank_record(
        Path(checkpoint, f"optimizer_{index}_lowrank"), rank_record(innermost(optimizer), None, frozen=False)
    )


def _load(optimizer: Any, checkpoint: str, index: int = 0) -> None:
    """A stock optimizer's checkpoint has no such folder, nor has one that was saved with save_only_model."""
    if _has_our_folder(checkpoint, index):
        restore(Path(checkpoint, f"optimizer_{index}_lowrank"), innermost(optimizer), optimizer_too=True, strict=False)
    else:
        warn_of_fresh_state(NOT_LOWRANKS)


def _has_our_folder(checkpoint: str, index: int) -> bool:
    return any(gather_json(Path(checkpoint, f"optimizer_{index}_lowrank").exists()))


def _catch_up(schedulers: list[Any]) -> None:
    for scheduler in (getattr(each, "scheduler", each) for each in schedulers):  # Inside Accelerate's wrapper.
        optimizer = getattr(scheduler, "optimizer", None)
        if _ours(optimizer) and not innermost(optimizer).stats.steps and hasattr(scheduler, "_last_lr"):
            take_rates_from(scheduler)


_around = LIBRARY_PATCHES.around


def prepared_optimizers(accelerator: Any) -> list[Any]:
    if "DEEPSPEED" in str(accelerator.distributed_type):
        return []
    return _distinct(accelerator._optimizers)


def rebind_steps(accelerator: Any) -> None:
    """With a GradScaler, Accelerate has kept the `step` of the optimizer's former class."""
    for each in accelerator._optimizers:
        if each.scaler is not None and _ours(each):
            each.__setstate__(each.__getstate__())


def redirect() -> None:
    accelerate, trainer = sys.modules.get("accelerate.accelerator"), sys.modules.get("transformers.trainer")
    if accelerate and LIBRARY_PATCHES.is_first("Accelerate's files"):
        _around(accelerate.Accelerator, "save_state")(_save_state)
        _around(accelerate.Accelerator, "load_state")(_load_state)
    if trainer and LIBRARY_PATCHES.is_first("Trainer's files"):
        _redirect_trainer(trainer)


@contextmanager
def _hiding_optimizers(accelerator: Any) -> Iterator[dict[int, Any]]:
    """Hide lowrank's optimizers from Accelerate for this block, which is given them by the numbers of their files.

    Under FSDP, Accelerate pairs an optimizer with the model at its place in the list, so it is shown none.
    """
    every, ours = accelerator._optimizers, list(filter(_ours, prepared_optimizers(accelerator)))
    if ours and "FSDP" in str(accelerator.distributed_type):
        inner = list(map(innermost, every))
        hidden = {index: each for index, each in enumerate(every) if inner[index] not in inner[:index]}
        accelerator._optimizers = []
    else:
        hidden = dict(enumerate(ours))
        accelerator._optimizers = [each for each in every if innermost(each) not in ours]
    try:
        yield hidden
    finally:
        accelerator._optimizers = every


def _in_fsdps_way(function: str, accelerator: Any, optimizer: Any, folder: str, index: int) -> None:
    plugin, model = accelerator.state.fsdp_plugin, accelerator._models[index]
    getattr(sys.modules["accelerate.utils"], function)(plugin, accelerator, optimizer, model, folder, index)


def _save_state(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with _hiding_optimizers(accelerator) as hidden:
        folder = stock(accelerator, *args, **kwargs)
    for index, optimizer in hidden.items():
        save = _save if _ours(optimizer) else partial(_in_fsdps_way, "save_fsdp_optimizer", accelerator)
        save(optimizer, folder, index)
    return folder


def _load_state(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    folders: list[str] = []
    with (
        _hiding_optimizers(accelerator) as hidden,
        accelerator.register_load_state_pre_hook(lambda models, folder: folders.append(folder)),
    ):
        stock(accelerator, *args, **kwargs)
    for index, optimizer in hidden.items():
        load = _load if _ours(optimizer) else partial(_in_fsdps_way, "load_fsdp_optimizer", accelerator)
        load(optimizer, folders[0], index)
    _catch_up(accelerator._schedulers)


def _redirect_trainer(module: Any) -> None:
    def is_ours(trainer: Any) -> bool:
        return _ours(trainer.optimizer) and not trainer.is_deepspeed_enabled

    @_around(module.Trainer, "_save_optimizer_and_scheduler")
    def save(stock: Any, trainer: Any, output_dir: str) -> None:
        if not is_ours(trainer):
            return stock(trainer, output_dir)
        if trainer.is_fsdp_enabled:
            arguments = trainer.accelerator.state.fsdp_plugin, trainer.accelerator, trainer.model, output_dir
            with innermost(trainer.optimizer).shared_weights():
                module.save_fsdp_model(*arguments, **module.get_fsdp_ckpt_kwargs())
        _save(trainer.optimizer, output_dir)
        if trainer.args.should_save:
            torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, module.SCHEDULER_NAME))

    @_around(module.Trainer, "_load_optimizer_and_scheduler")
    def load(stock: Any, trainer: Any, checkpoint: str | None) -> None:
        if checkpoint is None or not is_ours(trainer):
            stock(trainer, checkpoint)
        elif innermost(trainer.optimizer).script_optimizers and not _has_our_folder(checkpoint, 0):
            stock(trainer, checkpoint)  # The script's optimizer goes on from its own moments.
        else:
            _load(trainer.optimizer, checkpoint)
            if (path := Path(checkpoint, module.SCHEDULER_NAME)).exists():
                trainer.lr_scheduler.load_state_dict(read_file(path))
        if checkpoint is not None:
            _catch_up([trainer.lr_scheduler])
