"""Makes the scripts of Trainer, Accelerate and torchtitan good sites: they read their own data, and follow the run.

It imports none of them, and changes only those that the program has imported.
"""

import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from . import watch
from .errors import LowRankError
from .patches import LIBRARY_PATCHES
from .site_loaders import Dealer, reorder
from .stats import innermost
from .trainers import Stock, patch

TITANS_SAMPLE = 32
"""torchtitan packs documents, so only the start of its first sample is the same for any number of ranks."""


@dataclass
class _Script:
    """What is known of the script that trains a site."""

    dealer: Dealer
    is_trainer: bool = False
    open_loops: int = 0
    """The loops over its training data that are under way."""
    began: tuple[int, int] = (0, 0)
    logged: tuple[int, int] = (0, 0)
    """Trainer's step and the site's own steps, when it began and when it last logged a loss."""
    has_looped: bool = False
    batches_left_out: int = 0
    steps_left_out: int = 0
    """Those that its loader has made up for."""


_scripts: "weakref.WeakKeyDictionary[Any, _Script]" = weakref.WeakKeyDictionary()
_scheduled: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_titans: "weakref.WeakSet[Any]" = weakref.WeakSet()


def redirect() -> None:
    patch(__name__, "transformers.trainer_callback", "CallbackHandler", call_event=_at_trainers_event)
    patch(__name__, "accelerate.data_loader", "DataLoaderShard", __iter__=_accelerates_batches)
    patch(__name__, "accelerate.data_loader", "DataLoaderDispatcher", __iter__=_accelerates_batches)
    patch(__name__, "accelerate.scheduler", "AcceleratedScheduler", step=_accelerates_scheduler_step)
    ends = dict.fromkeys(("wait_for_everyone", "save_model", "end_training"), _after_accelerates_loop)
    patch(__name__, "accelerate.accelerator", "Accelerator", **ends)
    patch(__name__, "torchtitan.components.checkpoint", "CheckpointManager", __init__=_find_torchtitans_trainer)


def join_in_first_pass(optimizer: Any) -> None:
    """For `enable`, which may come to a model in a forward pass that is already past the model's own hooks."""
    site = optimizer.site
    for trainer in _titans:
        site.steps, site.last_step = max(site.steps, trainer.step - 1), trainer.job_config.training.steps
    optimizer.engine.strategy.before_forward()
    for trainer in _titans:
        _move_torchtitan(trainer, site.steps + 1)


def step_scheduler(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # A site that comes late has not stepped yet.
        for _ in range(steps if scheduler is not None and not hasattr(scheduler, "patience") else 0):
            scheduler.step()


def _optimizer() -> Any:
    """Return the program's newest optimizer of a site."""
    return next((each for each in reversed(list(watch.ATTACHED)) if each.settings.store), None)


def _joined_site() -> Any:
    optimizer = _optimizer()
    return optimizer.site if optimizer is not None and optimizer.site.has_joined else None


def _script(optimizer: Any) -> _Script:
    return _scripts.setdefault(optimizer, _Script(Dealer(_joined_site)))


def _at_trainers_event(stock: Stock, handler: Any, event: str, args: Any, state: Any, control: Any, **more: Any) -> Any:
    optimizer = innermost(handler.optimizer)
    if getattr(optimizer, "site", None) is None:
        return stock(handler, event, args, state, control, **more)
    if event == "on_train_begin":
        _begin_trainer(optimizer, args, state)
        _move_trainer(handler, state, min(optimizer.site.steps, state.max_steps - 1))
    elif event == "on_epoch_begin":
        handler.model.train()  # That tells its training data from its validation data.
    elif event == "on_step_end":
        before = state.global_step - 1
        _move_trainer(handler, state, min(optimizer.site.steps, state.max_steps))
        _make_up_for_events(args, state, control, before)
    elif event == "on_log":
        _correct_losses(_script(optimizer), (state.global_step, optimizer.site.batches.own_steps), more["logs"], state)
    return stock(handler, event, args, state, control, **more)


def _move_trainer(handler: Any, state: Any, step: int) -> None:
    step_scheduler(handler.lr_scheduler, step - state.global_step)
    state.global_step = max(state.global_step, step)


def _make_up_for_events(args: Any, state: Any, control: Any, before: int) -> None:
    """Trainer logs, evaluates and saves only at the very steps that are due, and a site may have left those out."""

    def is_due(strategy: str, every: int) -> bool:
        return strategy == "steps" and every > 0 and state.global_step // every > before // every

    control.should_log |= is_due(args.logging_strategy, state.logging_steps)
    control.should_evaluate |= is_due(args.eval_strategy, state.eval_steps) and args.eval_delay <= state.global_step
    control.should_save |= is_due(args.save_strategy, state.save_steps)


def _correct_losses(script: _Script, now: tuple[int, int], logs: dict[str, Any], state: Any) -> None:
    """Trainer divides a sum of losses by the steps that have passed, and this site has taken fewer."""
    for name, (step, own_steps) in (("loss", script.logged), ("train_loss", script.began)):
        for entries in (logs, *state.log_history[-1:]) if name in logs and now[1] > own_steps else ():
            entries[name] *= (now[0] - step) / (now[1] - own_steps)
    script.logged = now if "loss" in logs else script.logged


def _begin_trainer(optimizer: Any, args: Any, state: Any) -> None:
    site, script = optimizer.site, _script(optimizer)
    script.is_trainer, site.last_step = True, state.max_steps
    script.began = script.logged = state.global_step, site.batches.own_steps
    site.steps = max(site.steps, state.global_step)
    optimizer.engine.strategy.join()
    if args.max_steps <= 0 and site.run.last_step not in (None, state.max_steps):
        raise LowRankError(
            f"This site's epochs come to {state.max_steps} steps, and the founder's to {site.run.last_step}. Set "
            f"max_steps to {site.run.last_step} here, so that all follow one schedule."
        )


def _accelerates_batches(stock: Stock, loader: Any) -> Iterator[Any]:
    optimizer = _optimizer()
    is_stream, is_training = isinstance(loader.dataset, IterableDataset), optimizer and optimizer.model_is_training()
    if optimizer and not is_stream:
        reorder(loader.base_dataloader, optimizer.site_seed, loader.iteration, is_training)
    if not is_training:
        yield from stock(loader)
        return
    script, batches = _script(optimizer), stock(loader)
    if is_stream:
        batches = script.dealer.deal(batches, loader.skip_batches, loader.use_stateful_dataloader)
    script.open_loops, script.has_looped = script.open_loops + 1, True
    try:
        yield from batches if script.is_trainer else _in_step(batches, loader, script, optimizer.site, is_stream)
    finally:
        script.open_loops -= 1


def _in_step(batches: Iterator[Any], loader: Any, script: _Script, site: Any, is_stream: bool) -> Iterator[Any]:
    """An Accelerate script counts its own steps and epochs. Its epochs are cut by the steps that it has left out."""
    for batch in batches:
        script.batches_left_out += (site.left_out - script.steps_left_out) * loader.gradient_state.num_steps
        script.steps_left_out = site.left_out
        if site.left_out and site.has_joined and site.notice_others_ending():
            return
        if script.batches_left_out and not is_stream:
            script.batches_left_out -= 1
        else:
            yield batch


def _accelerates_scheduler_step(stock: Stock, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    stock(scheduler, *args, **kwargs)
    site = _joined_site()
    if site is None or _script(_optimizer()).is_trainer or not scheduler.step_with_optimizer:
        return
    if scheduler.gradient_state.sync_gradients and not any(each.step_was_skipped for each in scheduler.optimizers):
        for _ in range(site.left_out - _scheduled.get(scheduler, 0)):
            stock(scheduler, *args, **kwargs)
        _scheduled[scheduler] = site.left_out


def _after_accelerates_loop(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Scripts call these on every rank before they save. Outside the training loop, that may be the run's model."""
    optimizer = _optimizer()
    script = optimizer and _script(optimizer)
    has_left_loop = script and script.has_looped and not script.open_loops
    if script and not script.is_trainer and (has_left_loop or stock.__name__ == "end_training"):
        optimizer.end_training()
    return stock(accelerator, *args, **kwargs)


def _find_torchtitans_trainer(stock: Stock, manager: Any, *args: Any, **kwargs: Any) -> None:
    """Its class may be in the script that is being run, where it cannot be found by name."""
    stock(manager, *args, **kwargs)
    trainer, dealer = kwargs["states"]["train_state"], Dealer(_joined_site, TITANS_SAMPLE)

    @LIBRARY_PATCHES.around(trainer, "batch_generator")
    def batch_generator(stock: Stock, batches: Any) -> Any:
        return stock(dealer.deal(batches, is_restored=True))

    @LIBRARY_PATCHES.around(trainer, "train_step")
    def train_step(stock: Stock, batches: Any) -> None:
        before = trainer.step
        stock(batches)
        if site := _joined_site():
            _move_torchtitan(trainer, site.steps)
            passed = trainer.step - trainer.step % trainer.job_config.checkpoint.interval
            if before <= passed < trainer.step:
                trainer.checkpointer.save(passed)

    _titans.add(trainer)


def _move_torchtitan(trainer: Any, step: int) -> None:
    before, trainer.step = trainer.step, max(trainer.step, min(step, trainer.job_config.training.steps))
    step_scheduler(trainer.lr_schedulers, trainer.step - before)
