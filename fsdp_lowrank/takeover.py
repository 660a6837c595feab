"""`enable`: lowrank in the place of an AdamW that Trainer, Accelerate or someone else's script makes."""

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
from .optimizer import WrappedOptimizer, is_deepspeed_engine, use_device_of


def enable(**settings: Any) -> ExitStack:
    """From here on, each `torch.optim.AdamW` turns into lowrank's optimizer once its model has been sharded.

    That is at the end of `Accelerator.prepare`, or else at the first forward pass. It keeps its parameter groups and
    its scheduler. Any other optimizer raises an error when it steps. A `with` block on the result limits all this.
    """
    read_settings(settings)
    if twice := [key for key in GROUP_SETTINGS if key in settings]:
        raise LowRankError(f"{twice[0]!r} is taken from the AdamW that lowrank replaces. Set it there, and not here.")
    takeover, patches = _Takeover(settings), Patches()
    patches.callback(takeover.stop_waiting)
    patches.keep(register_optimizer_step_pre_hook(_refuse_dense))

    @patches.around(torch.optim.AdamW, "__init__")
    def init(stock: Any, adamw: torch.optim.AdamW, *args: Any, **kwargs: Any) -> None:
        stock(adamw, *args, **kwargs)
        takeover.wait_for_model(adamw)

    if importlib.util.find_spec("accelerate"):
        from accelerate import Accelerator

        models = weakref.WeakSet[nn.Module]()

        @patches.around(Accelerator, "prepare")
        def prepare(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            result = stock(accelerator, *args, **kwargs)
            models.update(each for each in (result if len(args) > 1 else [result]) if isinstance(each, nn.Module))
            for optimizer in _huggingface.prepared_optimizers(accelerator):
                for model in models:
                    takeover.offer(model, optimizer)
            _huggingface.rebind_steps(accelerator)
            return result

    return patches


def _refuse_dense(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, LowRankOptimizer):
        raise LowRankError(
            f"lowrank is switched on, but {type(optimizer).__name__} is about to take a dense step. It replaces only a "
            "torch.optim.AdamW that is made after fsdp_lowrank.enable, for the parameters of one model (in Trainer, "
            'optim="adamw_torch"). With DeepSpeed, name LowRankAdam in the config.'
        )


class _Takeover:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._waiting: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._hook: Any = None

    def wait_for_model(self, adamw: torch.optim.AdamW) -> None:
        self._waiting.add(adamw)
        self._hook = self._hook or nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def stop_waiting(self) -> None:
        self._waiting.clear()
        self._hook = self._hook and self._hook.remove()

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if not self._waiting or is_deepspeed_engine(model):
            self.stop_waiting()
        elif torch.is_grad_enabled():
            for adamw in list(self._waiting):
                self.offer(model, adamw)

    def offer(self, model: nn.Module, adamw: Any) -> None:
        if adamw not in self._waiting:
            return
        reshard(model)
        if not {param for group in adamw.param_groups for param in group["params"]} <= set(model.parameters()):
            return
        self._waiting.remove(adamw)
        use_device_of(model)
        with on_every_rank():
            groups, saved = adamw_groups(adamw), adamw.param_groups[0].pop("lowrank", None)
            if not saved and any(state.get("step", 0) > 0 for state in adamw.state.values()):
                raise LowRankError("AdamW's moments cannot carry over to lowrank. Load the checkpoint's weights only.")
            # The object itself changes, because the script and its scheduler hold it.
            adamw.__class__ = WrappedOptimizer
            WrappedOptimizer.__init__(adamw, groups, **self._settings)
        _torch.forget_scheduler_wrapper(adamw)
        adamw.attach(model)
        if saved:  # AdamW.load_state_dict was given lowrank's state, and kept it with the groups.
            adamw.load_state_dict({"param_groups": [groups[0] | {"lowrank": saved}, *groups[1:]]})
        if not self._waiting:
            self.stop_waiting()
