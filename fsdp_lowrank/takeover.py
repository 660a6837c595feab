"""`enable`: lowrank for the optimizer that Trainer, Accelerate or someone else's script makes."""

import importlib.util
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowrank_core import LowRankError, site_trainers, watch
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import Group, size
from lowrank_core.groups import GROUP_SETTINGS
from lowrank_core.patches import LIBRARY_PATCHES, Patches
from lowrank_core.settings import read_settings

from . import _huggingface, _torch, _torchtitan, distributed_checkpoint, pipeline
from .fsdp2 import reshard
from .joint import Joint
from .optimizer import WrappedOptimizer, is_deepspeed_engine, use_device_of
from .script_optimizers import Companion, Hooks
from .waiting import KINDS, Waiting, has_stock_step, refuse_dense_step


def enable(**settings: Any) -> ExitStack:
    """From here on, each `torch.optim.AdamW` or `Muon` turns into lowrank's optimizer once its model is sharded.

    That is at the end of `Accelerator.prepare`, or else at the first forward pass. It keeps its parameter groups, its
    hooks and its scheduler. Any other optimizer raises an error when it steps. With `local_steps` and no other `rule`,
    every optimizer stays as it is, and is the node's own. A `with` block on the result limits which optimizers are
    meant; they stay with lowrank after it.
    """
    if twice := [key for key in GROUP_SETTINGS if key in settings]:
        raise LowRankError(f"{twice[0]!r} is taken from the script's optimizer. Set it there, and not here.")
    patches = Patches()
    takeover = _Takeover(settings, patches)
    patches.callback(LIBRARY_PATCHES.hold(takeover))
    distributed_checkpoint.redirect()
    watch.redirect()
    watch.ON_NEW_GROUP.append(takeover.wait_for_model)
    patches.callback(watch.ON_NEW_GROUP.remove, takeover.wait_for_model)
    patches.callback(takeover.stop_waiting)
    patches.keep(register_optimizer_step_pre_hook(takeover.refuse_dense))

    if importlib.util.find_spec("accelerate"):
        from accelerate import Accelerator

        # In the order of their coming, which is the same on every rank.
        models = weakref.WeakKeyDictionary[nn.Module, None]()

        @patches.around(Accelerator, "prepare")
        def prepare(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            result = stock(accelerator, *args, **kwargs)
            prepared = result if len(args) > 1 else [result]
            models.update({each: None for each in prepared if isinstance(each, nn.Module)})
            for model in models:
                takeover.offer(model, _huggingface.prepared_optimizers(accelerator))
            _huggingface.rebind_steps(accelerator)
            return result

    return patches


class _Takeover:
    def __init__(self, settings: dict[str, Any], patches: Patches) -> None:
        checked, self._patches = read_settings(settings), patches
        self._settings, self._leaves_alone = settings, checked.local_steps is not None and checked.rule == "adam"
        self._waiting = weakref.WeakKeyDictionary[Optimizer, "weakref.ref[Waiting | Hooks]"]()
        """In the order in which they were made, which is the same on every rank. Each holds what waits with it."""
        self._hook: Any = None

    def refuse_dense(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (
            watch.is_stock(optimizer)
            and optimizer not in self._waiting
            and watch.ON_NEW_GROUP[-1] == self.wait_for_model
        ):
            refuse_dense_step(optimizer)

    def wait_for_model(self, optimizer: Optimizer) -> None:
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            raise LowRankError(
                "lowrank cannot work with ZeroRedundancyOptimizer, which gives each rank an optimizer for other "
                "parameters. Use the optimizer itself: lowrank shards its own state inside each node."
            )
        if not self._leaves_alone and not isinstance(optimizer, KINDS):
            return
        if self._settings.get("store"):
            site_trainers.redirect()
        pipeline.before_schedules(lambda stage, group: self.offer(stage, list(self._waiting), group), self._patches)
        _torchtitan.mend_export_of_experts()
        if optimizer not in self._waiting:
            self._waiting[optimizer] = weakref.ref(Hooks(optimizer) if self._leaves_alone else Waiting(optimizer))
        self._waiter(optimizer).note_parameters(optimizer)
        self._hook = self._hook or nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def stop_waiting(self) -> None:
        for optimizer in list(self._waiting):
            self._waiter(optimizer).end(optimizer)
        self._waiting.clear()
        self._hook = self._hook and self._hook.remove()

    def offer(self, model: nn.Module, ready: list[Any], stages: Group = None) -> None:
        """If one of the `ready` optimizers is for `model`, lowrank takes up all that are for it.

        If the model is a stage of a pipeline, `stages` has a rank of each.
        """
        if not any(each in self._waiting for each in ready):
            return
        reshard(model)
        parameters = set(model.parameters())
        optimizers = [each for each in self._waiting if parameters.issuperset(watch.parameters_of(each))]
        if not any(each in ready for each in optimizers):
            return
        waiters = {each: self._waiter(each) for each in optimizers}
        for each in optimizers:
            del self._waiting[each]
        use_device_of(model)
        with on_every_rank():
            _refuse_shared_parameters(optimizers)
            ours = Companion(optimizers, **self._settings) if self._leaves_alone else self._replace(waiters)
        ours.stands_in, ours.stages = True, stages if size(stages) > 1 else None
        ours.attach(model)
        for optimizer, waiter in waiters.items():
            if isinstance(waiter, Hooks) and isinstance(ours, Companion):
                waiter.join(optimizer, ours)
        first = waiters[optimizers[0]]
        loaded, first.loaded = first.loaded, None
        if any(gather_json(loaded is not None)):
            ours.load_pieces(loaded or {})
        if not self._waiting:
            self.stop_waiting()

    def _waiter(self, optimizer: Optimizer) -> Waiting | Hooks:
        waiter = self._waiting[optimizer]()
        assert waiter is not None
        return waiter

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():  # So a compiled evaluation that comes first keeps its graph whole.
            self._look_at(model)

    @torch.compiler.disable
    def _look_at(self, model: nn.Module) -> None:
        if not self._waiting or is_deepspeed_engine(model):
            self.stop_waiting()
            return
        attached = list(watch.ATTACHED)
        self.offer(model, list(self._waiting))
        for each in list(watch.ATTACHED):
            if each not in attached and each.site:
                site_trainers.join_in_first_pass(each)

    def _replace(self, waiters: dict[Any, Waiting | Hooks]) -> WrappedOptimizer:
        """The objects themselves change, because the script and its schedulers hold them."""
        optimizers, settings = list(waiters), self._settings
        for each in optimizers:
            if not has_stock_step(each):
                raise LowRankError(
                    f"lowrank would replace {type(each).__name__}, whose own step() would then not run. Move what it "
                    "adds into register_step_pre_hook or register_step_post_hook, or set 'local_steps', which keeps it."
                )
        if any(isinstance(each, torch.optim.Muon) for each in optimizers):
            settings = _with_muon(optimizers, settings)
        with ExitStack() as stack:
            for each, waiter in waiters.items():
                waiter.end(each)
                stack.enter_context(_torch.changing_class(each))
            if len(optimizers) > 1 or isinstance(optimizers[0], torch.optim.Muon):
                return Joint(optimizers, **settings)
            (adamw,) = optimizers
            defaults, adamw.__class__ = adamw.defaults, WrappedOptimizer
            WrappedOptimizer.__init__(adamw, adamw.param_groups, **settings)
            adamw.defaults |= defaults
            return adamw


def _refuse_shared_parameters(optimizers: Sequence[Optimizer]) -> None:
    held = [set(watch.parameters_of(each)) for each in optimizers]
    if sum(map(len, held)) > len(set().union(*held)):
        raise LowRankError("Two optimizers hold the same parameter. Give each parameter to one, or delete the other.")


def _with_muon(optimizers: Sequence[Optimizer], settings: dict[str, Any]) -> dict[str, Any]:
    """Mark the optimizers' groups, and return the settings."""
    if settings.get("rule", "muon") != "muon" or "momentum" in settings:
        raise LowRankError("'rule' and 'momentum' are taken from the script's Muon. Remove them from the settings.")
    for each in optimizers:
        for group in each.param_groups:
            group["use_muon"] = isinstance(each, torch.optim.Muon)
    return settings | {"rule": "muon"}
