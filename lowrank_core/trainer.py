"""What Trainer and Accelerate do for lowrank's optimizer on any back end, if the program has imported them."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from . import watch
from .patches import LIBRARY_PATCHES
from .stats import Stats, innermost


def redirect() -> None:
    trainer, accelerate = sys.modules.get("transformers.trainer"), sys.modules.get("accelerate.accelerator")
    if trainer and LIBRARY_PATCHES.is_first("Trainer's logs and exports"):
        LIBRARY_PATCHES.around(trainer.Trainer, "log")(_log_stats)
        for method in ("evaluation_loop", "save_model"):
            LIBRARY_PATCHES.around(trainer.Trainer, method)(_trainer_uses_shared_weights)
        LIBRARY_PATCHES.around(sys.modules["transformers.trainer_callback"].CallbackHandler, "on_train_end")(_finish)
    if accelerate and LIBRARY_PATCHES.is_first("Accelerate's exports"):
        LIBRARY_PATCHES.around(accelerate.Accelerator, "save_model")(_accelerate_saves_shared_weights)


def _log_stats(stock: Callable[..., None], trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    optimizer = innermost(trainer.optimizer)
    if isinstance(stats := getattr(optimizer, "stats", None), Stats):
        if logs.keys() & {"loss", "train_loss"}:
            logs.update(stats.logs())
        if "eval_loss" in logs:
            optimizer.meter.add_validation_loss(logs["eval_loss"])
    stock(trainer, logs, *args, **kwargs)


def _trainer_uses_shared_weights(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    optimizers = watch.training(trainer.model.parameters())
    if trainer.is_in_train and trainer.state.global_step >= trainer.state.max_steps:
        for optimizer in optimizers:
            optimizer.synchronize()
    with _shared_weights_of(optimizers):
        return stock(trainer, *args, **kwargs)


def _finish(stock: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    for optimizer in watch.training(handler.model.parameters()):
        optimizer.synchronize()
    return stock(handler, *args, **kwargs)


def _accelerate_saves_shared_weights(stock: Callable[..., Any], own: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with _shared_weights_of(watch.training(model.parameters())):
        return stock(own, model, *args, **kwargs)


def _shared_weights_of(optimizers: Iterable[Any]) -> ExitStack:
    stack = ExitStack()
    for optimizer in optimizers:
        stack.enter_context(optimizer.shared_weights())
    return stack
