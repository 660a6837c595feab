"""Every private name of Accelerate and Trainer that this package uses. They change nothing for other optimizers.

Left alone, both would clip only what is in `.grad`, and would save only rank 0's optimizer state.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.agreement import gather_json
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.stats import innermost
from lowrank_core.storage.checkpoint import rank_record, restore, write_rank_record
from lowrank_core.storage.files import read_file
from lowrank_core.storage.state_dicts import NOT_LOWRANKS, take_rates_from, warn_of_fresh_state

Clip = Callable[[list[Tensor], float, float], Tensor | None]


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
    folder = Path(checkpoint, f"optimizer_{index}_lowrank")
    if any(gather_json(folder.exists())):
        restore(folder, innermost(optimizer), optimizer_too=True, strict=False)
    else:
        warn_of_fresh_state(NOT_LOWRANKS)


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


def redirect(clip: Clip) -> None:
    accelerate, trainer = sys.modules.get("accelerate.accelerator"), sys.modules.get("transformers.trainer")
    if accelerate and LIBRARY_PATCHES.is_first("Accelerate's clipping and files"):
        _redirect_accelerate(accelerate, clip)
    if trainer and LIBRARY_PATCHES.is_first("Trainer's files"):
        _redirect_trainer(trainer)


def _redirect_fsdp_files(module: Any) -> None:
    def files(ours: Callable[..., None], stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        _, _, optimizer, _, *place = args
        ours(optimizer, *place) if _ours(optimizer) else stock(*args, **kwargs)

    _around(module, "save_fsdp_optimizer")(functools.partial(files, _save))
    _around(module, "load_fsdp_optimizer")(functools.partial(files, _load))


def _redirect_accelerate(module: Any, clip: Clip) -> None:
    _redirect_fsdp_files(module)

    def files(
        ours: Callable[..., None], stock: Any, folder: str, models: Any, optimizers: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = stock(folder, models, [each for each in optimizers if not _ours(each)], *args, **kwargs)
        for index, optimizer in enumerate(filter(_ours, _distinct(optimizers))):
            ours(optimizer, folder, index)
        return result

    _around(module, "save_accelerator_state")(functools.partial(files, _save))

    @_around(module, "load_accelerator_state")
    def load(stock: Any, folder: str, models: Any, optimizers: Any, schedulers: Any, *args: Any, **kwargs: Any) -> Any:
        result = files(_load, stock, folder, models, optimizers, schedulers, *args, **kwargs)
        _catch_up(schedulers)
        return result

    @_around(module.Accelerator, "clip_grad_norm_")
    def clip_grad_norm_(stock: Any, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = list(parameters)
        for optimizer in prepared_optimizers(accelerator):
            if _ours(optimizer) and optimizer.trained.keys() & set(parameters):
                accelerator.unscale_gradients()
                break
        norm = clip(parameters, max_norm, norm_type)
        return stock(accelerator, parameters, max_norm, norm_type) if norm is None else norm


def _redirect_trainer(module: Any) -> None:
    _redirect_fsdp_files(module)

    def unsharded(trainer: Any) -> bool:
        return _ours(trainer.optimizer) and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)

    @_around(module.Trainer, "_save_optimizer_and_scheduler")
    def save(stock: Any, trainer: Any, output_dir: str) -> None:
        if not unsharded(trainer):
            return stock(trainer, output_dir)
        _save(trainer.optimizer, output_dir)
        if trainer.args.should_save:
            torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, module.SCHEDULER_NAME))

    @_around(module.Trainer, "_load_optimizer_and_scheduler")
    def load(stock: Any, trainer: Any, checkpoint: str | None) -> None:
        if checkpoint is None or not unsharded(trainer):
            stock(trainer, checkpoint)
        else:
            _load(trainer.optimizer, checkpoint)
            if (path := Path(checkpoint, module.SCHEDULER_NAME)).exists():
                trainer.lr_scheduler.load_state_dict(read_file(path))
        if checkpoint is not None:
            _catch_up([trainer.lr_scheduler])
