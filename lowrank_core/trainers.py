"""Has other trainers log lowrank's figures, and evaluate and export the shared weights of local steps.

It imports none of them, and changes only those that the program has imported.
"""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from torch import nn

from . import watch
from .patches import LIBRARY_PATCHES, Patches
from .stats import Stats, innermost

Stock = Callable[..., Any]


def redirect() -> None:
    patch(__name__, "transformers.trainer", "Trainer", evaluation_loop=_in_trainer, save_model=_in_trainer)
    patch(__name__, "transformers.trainer_callback", "CallbackHandler", call_event=_at_trainers_event)
    patch(__name__, "accelerate.accelerator", "Accelerator", save_model=_in_accelerate)
    patch(__name__, "torchtitan.components.checkpoint", "CheckpointManager", save=_in_torchtitans_save)
    patch(__name__, "torchtitan.components.validate", "Validator", validate=_in_torchtitans_validation)


def watch_exports(optimizer: Any, model: nn.Module, patches: Patches) -> None:
    """For local steps. Lightning is given the shared weights, and a script that saves by hand gets one message."""
    reference, has_warned = weakref.ref(optimizer), False

    def warn_once(*arguments: Any) -> None:
        nonlocal has_warned
        if not has_warned and (alive := reference()) and alive.engine.strategy.shows_own_weights:
            has_warned = True
            warnings.warn(
                "With local steps, the model's state dict has this node's own weights. That is right for a checkpoint "
                "that has the optimizer too. For an export, first call optimizer.synchronize() on every rank, or save "
                "inside `with optimizer.shared_weights():`.",
                stacklevel=1,
            )

    # DDP's and torch.compile's wrappers ask the module inside them, which a script may also ask by itself.
    inner = next(each for each in model.modules() if not hasattr(each, "module") and not hasattr(each, "_orig_mod"))
    patches.keep_out_of_copies(inner, inner.register_state_dict_post_hook(warn_once))
    for lightning in filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))):
        for module in model.modules():
            if isinstance(module, lightning.LightningModule):
                with suppress(RuntimeError):  # It is in no Trainer.
                    _join_lightning(lightning, module.trainer, optimizer, patches)


def patch(by: str, module: str, kind: str, **wrappers: Callable[..., Any]) -> None:
    """Wrap methods of a class once for each module of ours, if the program has imported that class."""
    if module in sys.modules and LIBRARY_PATCHES.is_first((by, module, kind)):
        for method, wrapper in wrappers.items():
            LIBRARY_PATCHES.around(getattr(sys.modules[module], kind), method)(wrapper)


def _shared_weights_of(models: Iterable[nn.Module], is_the_end: bool = False) -> ExitStack:
    stack = ExitStack()
    for optimizer in watch.training(param for model in models for param in model.parameters()):
        if is_the_end:
            optimizer.end_training()
        stack.enter_context(optimizer.shared_weights())
    return stack


def _in_trainer(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with _shared_weights_of(
        [trainer.model], trainer.is_in_train and trainer.state.global_step >= trainer.state.max_steps
    ):
        return stock(trainer, *args, **kwargs)


def _at_trainers_event(stock: Stock, handler: Any, event: str, args: Any, state: Any, *more: Any, **kwargs: Any) -> Any:
    optimizer = innermost(handler.optimizer)
    if event == "on_train_end":
        _shared_weights_of([handler.model], is_the_end=True).close()
    if event == "on_log" and isinstance(getattr(optimizer, "stats", None), Stats):
        logs = kwargs["logs"]
        if logs.keys() & {"loss", "train_loss"}:
            figures = optimizer.meter.logs(optimizer.stats, "Trainer" if "loss" in logs else "Trainer's summary")
            for entries in (logs, *state.log_history[-1:]):
                entries.update(figures)
        if "eval_loss" in logs:
            optimizer.meter.add_validation_loss(logs["eval_loss"])
    return stock(handler, event, args, state, *more, **kwargs)


def _in_accelerate(stock: Stock, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _shared_weights_of([model]):
        return stock(accelerator, model, *args, **kwargs)


def _in_torchtitans_save(stock: Stock, manager: Any, curr_step: int, last_step: bool = False) -> Any:
    """torchtitan calls this after every step, and most calls save nothing."""
    may_save = manager.enable and (last_step or curr_step == 1 or curr_step % manager.interval == 0)
    with _shared_weights_of(manager.states["model"].model if may_save else (), last_step):
        result = stock(manager, curr_step, last_step)
        if may_save and any(each.settings.local_steps for each in watch.ATTACHED):
            manager.maybe_wait_for_staging()  # An asynchronous save is still copying the weights.
        return result


def _in_torchtitans_validation(stock: Stock, validator: Any, model_parts: Any, *args: Any, **kwargs: Any) -> Any:
    with _shared_weights_of(model_parts):
        return stock(validator, model_parts, *args, **kwargs)


def _join_lightning(lightning: Any, trainer: Any, optimizer: Any, patches: Patches) -> None:
    validating = ExitStack()

    class SharedWeights(lightning.Callback):
        def on_validation_start(self, *arguments: Any) -> None:
            validating.enter_context(optimizer.shared_weights())

        def on_validation_end(self, *arguments: Any) -> None:
            validating.close()

        def on_train_end(self, *arguments: Any) -> None:
            optimizer.synchronize()

    @patches.around(trainer, "save_checkpoint")
    def save_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with optimizer.shared_weights():
            return stock(*args, **kwargs)

    patches.replace(trainer, "callbacks", [SharedWeights(), *trainer.callbacks])
