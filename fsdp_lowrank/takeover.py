"""`enable`: lowrank in the place of the AdamW or Muon that Trainer, Accelerate or someone else's script makes."""

import importlib.util
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.optimizer import GROUP_SETTINGS, LowRankOptimizer, adamw_groups
from lowrank_core.patches import Patches
from lowrank_core.settings import read_settings

from . import _huggingface, _torch
from .fsdp2 import reshard
from .joint import Joint, Member
from .optimizer import WrappedOptimizer, is_deepspeed_engine, use_device_of


def enable(**settings: Any) -> ExitStack:
    """From here on, each `torch.optim.AdamW` or `Muon` turns into lowrank's optimizer once its model is sharded.

    That is at the end of `Accelerator.prepare`, or else at the first forward pass. It keeps its parameter groups and
    its scheduler. Any other optimizer raises an error when it steps. A `with` block on the result limits all this.
    """
    read_settings(settings)
    if twice := [key for key in GROUP_SETTINGS if key in settings]:
        raise LowRankError(f"{twice[0]!r} is taken from the AdamW that lowrank replaces. Set it there, and not here.")
    takeover, patches = _Takeover(settings), Patches()
    patches.callback(takeover.stop_waiting)
    patches.keep(register_optimizer_step_pre_hook(_refuse_dense))

    def init(stock: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        takeover.wait_for_model(optimizer)

    for kind in (torch.optim.AdamW, torch.optim.Muon):
        patches.around(kind, "__init__")(init)

    if importlib.util.find_spec("accelerate"):
        from accelerate import Accelerator

        models = weakref.WeakSet[nn.Module]()

        @patches.around(Accelerator, "prepare")
        def prepare(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            result = stock(accelerator, *args, **kwargs)
            models.update(each for each in (result if len(args) > 1 else [result]) if isinstance(each, nn.Module))
            for model in models:
                takeover.offer(model, _huggingface.prepared_optimizers(accelerator))
            _huggingface.rebind_steps(accelerator)
            return result

    return patches


def _refuse_dense(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, LowRankOptimizer | Member):
        raise LowRankError(
            f"lowrank is switched on, but {type(optimizer).__name__} is about to take a dense step. It replaces only a "
            "torch.optim.AdamW or Muon that is made after fsdp_lowrank.enable, for the parameters of one model (in "
            'Trainer, optim="adamw_torch"). With DeepSpeed, name LowRankAdam in the config.'
        )


class _Takeover:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._waiting: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        """In the order in which they were made, which is the same on every rank."""
        self._hook: Any = None

    def wait_for_model(self, optimizer: torch.optim.Optimizer) -> None:
        self._waiting[optimizer] = None
        self._hook = self._hook or nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def stop_waiting(self) -> None:
        self._waiting.clear()
        self._hook = self._hook and self._hook.remove()

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if not self._waiting or is_deepspeed_engine(model):
            self.stop_waiting()
        elif torch.is_grad_enabled():
            self.offer(model, list(self._waiting))

    def offer(self, model: nn.Module, ready: list[Any]) -> None:
        """If one of the `ready` optimizers is for `model`, all that are for it become lowrank's."""
        if not any(each in self._waiting for each in ready):
            return
        reshard(model)
        parameters = set(model.parameters())
        optimizers = [each for each in self._waiting if _parameters(each) <= parameters]
        if not any(each in ready for each in optimizers):
            return
        for each in optimizers:
            del self._waiting[each]
        use_device_of(model)
        with on_every_rank():
            saved = _take_saved_state(optimizers)
            ours = self._convert(optimizers)
        for each in optimizers:
            _torch.forget_scheduler_wrapper(each)
        ours.attach(model)
        if saved:
            ours.load_state_dict({"param_groups": [ours.param_groups[0] | {"lowrank": saved}, *ours.param_groups[1:]]})
        if not self._waiting:
            self.stop_waiting()

    def _convert(self, optimizers: list[Any]) -> WrappedOptimizer:
        """The objects themselves change, because the script and its schedulers hold them."""
        if sum(len(_parameters(each)) for each in optimizers) > len(set().union(*map(_parameters, optimizers))):
            raise LowRankError(
                "Two optimizers hold the same parameter. Give each parameter to one, or delete the other."
            )
        groups = [group for each in optimizers for group in adamw_groups(each)]
        if any(isinstance(each, torch.optim.Muon) for each in optimizers):
            return self._with_muon(optimizers)
        if len(optimizers) > 1:
            return Joint(optimizers, **self._settings)
        (adamw,) = optimizers
        adamw.__class__ = WrappedOptimizer
        WrappedOptimizer.__init__(adamw, groups, **self._settings)
        return adamw

    def _with_muon(self, optimizers: list[Any]) -> Joint:
        if self._settings.get("rule", "muon") != "muon" or "momentum" in self._settings:
            raise LowRankError("'rule' and 'momentum' are taken from the script's Muon. Remove them from the settings.")
        for each in optimizers:
            for group in each.param_groups:
                group["use_muon"] = isinstance(each, torch.optim.Muon)
        return Joint(optimizers, **self._settings | {"rule": "muon"})


def _parameters(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {param for group in optimizer.param_groups for param in group["params"]}


def _take_saved_state(optimizers: list[Any]) -> Any:
    """A stock `load_state_dict` that was given lowrank's state has kept it with the groups."""
    saved = optimizers[0].param_groups[0].pop("lowrank", None)
    states = [state for each in optimizers for state in each.state.values()]
    if not saved and any(state.get("step", 0) > 0 or "momentum_buffer" in state for state in states):
        raise LowRankError(
            "AdamW's moments cannot carry over to lowrank, nor can Muon's. Load the checkpoint's weights only."
        )
    return saved
