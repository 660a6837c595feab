"""`enable`: lowrank in the place of the AdamW or Muon that Trainer, Accelerate or someone else's script makes."""

import importlib.util
import warnings
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.optimizer import GROUP_SETTINGS, LowRankOptimizer, adamw_groups
from lowrank_core.patches import LIBRARY_PATCHES, Patches
from lowrank_core.settings import read_settings
from lowrank_core.watch import is_dense, parameters_of

from . import _huggingface, _torch, distributed_checkpoint
from .fsdp2 import reshard
from .joint import Joint, Member
from .optimizer import WrappedOptimizer, is_deepspeed_engine, use_device_of
from .waiting import KINDS, Waiting, has_stock_step, refuse_dense_step


def enable(**settings: Any) -> ExitStack:
    """From here on, each `torch.optim.AdamW` or `Muon` turns into lowrank's optimizer once its model is sharded.

    That is at the end of `Accelerator.prepare`, or else at the first forward pass. It keeps its parameter groups and
    its scheduler. Any other optimizer raises an error when it steps; but with `local_steps`, it becomes the node's
    own. A `with` block on the result limits which optimizers are replaced; they stay lowrank's after it.
    """
    is_local = read_settings(settings).local_steps is not None
    if twice := [key for key in GROUP_SETTINGS if key in settings]:
        raise LowRankError(f"{twice[0]!r} is taken from the AdamW that lowrank replaces. Set it there, and not here.")
    patches = Patches()
    takeover = _Takeover(settings, Waiting(patches))
    patches.callback(LIBRARY_PATCHES.hold(takeover))
    distributed_checkpoint.redirect()
    patches.callback(takeover.stop_waiting)
    patches.keep(register_optimizer_step_pre_hook(takeover.refuse_dense))

    def init(stock: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        if not isinstance(optimizer, LowRankOptimizer | Member):
            takeover.wait_for_model(optimizer)

    for kind in (torch.optim.Optimizer,) if is_local else KINDS:
        patches.around(kind, "__init__")(init)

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
    def __init__(self, settings: dict[str, Any], waiting: Waiting) -> None:
        self._settings, self._waiting = settings, waiting
        self._hook: Any = None

    def refuse_dense(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_dense(optimizer) and optimizer not in self._waiting.optimizers:
            refuse_dense_step(optimizer)

    def wait_for_model(self, optimizer: torch.optim.Optimizer) -> None:
        self._waiting.add(optimizer)
        self._hook = self._hook or nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def stop_waiting(self) -> None:
        self._waiting.give_up()
        self._hook = self._hook and self._hook.remove()

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():  # So a compiled evaluation that comes first keeps its graph whole.
            self._look_at(model)

    @torch.compiler.disable
    def _look_at(self, model: nn.Module) -> None:
        waiting = list(self._waiting.optimizers)
        if not waiting or is_deepspeed_engine(model):
            self.stop_waiting()
        else:
            self.offer(model, waiting)

    def offer(self, model: nn.Module, ready: list[Any]) -> None:
        """If one of the `ready` optimizers is for `model`, all that are for it become lowrank's."""
        waiting = self._waiting.optimizers
        if not any(each in waiting for each in ready):
            return
        reshard(model)
        parameters = set(model.parameters())
        optimizers = [each for each in waiting if parameters.issuperset(parameters_of(each))]
        if not any(each in ready for each in optimizers):
            return
        loaded, *_ = [waiting.pop(each) for each in optimizers]
        use_device_of(model)
        with ExitStack() as stack, on_every_rank():
            for each in optimizers:
                stack.enter_context(_torch.changing_class(each))
            ours = self._convert(optimizers)
        ours.stands_in = True
        ours.attach(model)
        if any(gather_json(loaded is not None)):
            ours.load_pieces(loaded or {})
        if not waiting:
            self.stop_waiting()

    def _convert(self, optimizers: list[Any]) -> WrappedOptimizer:
        """The objects themselves change, because the script and its schedulers hold them."""
        held = [set(parameters_of(each)) for each in optimizers]
        if sum(map(len, held)) > len(set().union(*held)):
            raise LowRankError(
                "Two optimizers hold the same parameter. Give each parameter to one, or delete the other."
            )
        is_local = read_settings(self._settings).local_steps is not None
        as_they_are = [each for each in optimizers if is_local and not _is_plain(each)]
        replaced = [each for each in optimizers if each not in as_they_are]
        for each in replaced:
            if not has_stock_step(each):
                warnings.warn(f"lowrank replaces {type(each).__name__}, whose own step() will not run.", stacklevel=1)
        groups = [group for each in replaced for group in adamw_groups(each)]
        if any(isinstance(each, torch.optim.Muon) for each in replaced):
            return Joint(optimizers, as_they_are, **self._with_muon(replaced))
        if len(optimizers) > 1 or as_they_are:
            return Joint(optimizers, as_they_are, **self._settings)
        (adamw,) = optimizers
        adamw.__class__ = WrappedOptimizer
        WrappedOptimizer.__init__(adamw, groups, **self._settings)
        return adamw

    def _with_muon(self, optimizers: list[Any]) -> dict[str, Any]:
        """Marks their groups, and returns the settings."""
        if self._settings.get("rule", "muon") != "muon" or "momentum" in self._settings:
            raise LowRankError("'rule' and 'momentum' are taken from the script's Muon. Remove them from the settings.")
        for each in optimizers:
            for group in each.param_groups:
                group["use_muon"] = isinstance(each, torch.optim.Muon)
        return self._settings | {"rule": "muon"}


def _is_plain(optimizer: torch.optim.Optimizer) -> bool:
    """Whether lowrank's own AdamW or Muon does just what it would."""
    has_options = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
    return has_stock_step(optimizer) and not has_options
