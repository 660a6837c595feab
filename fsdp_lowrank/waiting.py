"""A script's optimizer, from when it is made until lowrank has found its model.

It takes no step of its own, and what it is given to load is kept for the optimizer that it becomes.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from lowrank_core import LowRankError
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.patches import Patches
from lowrank_core.storage import state_dicts
from lowrank_core.storage.state_dicts import Pieces

from .distributed_checkpoint import StoredPieces

KINDS = (torch.optim.AdamW, torch.optim.Muon)


def refuse_dense_step(optimizer: Optimizer) -> NoReturn:
    raise LowRankError(
        f"lowrank is switched on, but {type(optimizer).__name__} is about to take a dense step. It replaces only a "
        "torch.optim.AdamW or Muon (with 'local_steps', any optimizer) that is made after fsdp_lowrank.enable, for the "
        'parameters of one module that the script calls (in Trainer, optim="adamw_torch"). Pipeline parallelism is not '
        "supported. With DeepSpeed, name LowRankAdam in the config."
    )


def has_stock_step(optimizer: Optimizer) -> bool:
    """Whether it is torch's AdamW or Muon in all but name."""
    return isinstance(optimizer, KINDS) and any(type(optimizer).step is kind.step for kind in KINDS)


class _NeverEmpty(defaultdict[Any, Any]):
    """For an optimizer that will step by itself. Distributed checkpoints take a step with one that looks unused."""

    def __bool__(self) -> bool:
        return True


_of_each_enable: "weakref.WeakSet[Waiting]" = weakref.WeakSet()


class Waiting:
    def __init__(self, patches: Patches) -> None:
        _of_each_enable.add(self)
        self._patches = patches
        self.optimizers: weakref.WeakKeyDictionary[Any, Pieces | None] = weakref.WeakKeyDictionary()
        """In the order in which they were made, which is the same on every rank. Each with what it has loaded."""
        for kind in KINDS:
            kind([torch.zeros(1, 1)])  # The first of a class puts torch's hooks around its step. Ours go outside those.
            self._hold_back(kind)

    def add(self, optimizer: Optimizer) -> None:
        """If `enable` was called more than once, the latest call counts."""
        for waiting in _of_each_enable:
            waiting.optimizers.pop(optimizer, None)
        self.optimizers[optimizer] = None
        if isinstance(optimizer, KINDS):
            optimizer.state = state_dicts.no_state(optimizer.param_groups)
        else:
            optimizer.state = _NeverEmpty(dict, optimizer.state)
            self._hold_back(type(optimizer))

    def give_up(self) -> None:
        for optimizer in self.optimizers:
            optimizer.state = defaultdict(dict, optimizer.state)
        self.optimizers.clear()

    def _hold_back(self, kind: type[Optimizer]) -> None:
        if self._patches.is_first(id(kind)):
            self._patches.around(kind, "step")(self._step)
            self._patches.around(kind, "state_dict")(self._state_dict)
            self._patches.around(kind, "load_state_dict")(self._load_state_dict)

    def _step(self, stock: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The first forward pass may be inside the closure, as in Lightning."""
        if optimizer not in self.optimizers:
            return stock(optimizer, *args, **kwargs)
        kind, closure = type(optimizer), args[0] if args else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        if type(optimizer) is kind:
            refuse_dense_step(optimizer)
        type(optimizer).step(optimizer)
        return loss

    def _state_dict(self, stock: Callable[..., Any], optimizer: Optimizer) -> dict[str, Any]:
        if optimizer not in self.optimizers:
            return stock(optimizer)
        loaded = self.optimizers[optimizer]
        if isinstance(loaded, StoredPieces):  # Between them, the ranks save every piece again.
            loaded = {key: loaded.read(key) for key in sorted(loaded)[world_rank() :: world_size()]}
        return state_dicts.build(optimizer.param_groups, loaded or {state_dicts.NONE_YET: 0})

    def _load_state_dict(self, stock: Callable[..., Any], optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if optimizer not in self.optimizers:
            return stock(optimizer, state_dict)
        state_dicts.check_groups(optimizer.param_groups, state_dict["param_groups"])
        state_dicts.load_groups(optimizer.param_groups, state_dict["param_groups"])
        saved = state_dicts.find_pieces(state_dict)
        self.optimizers[optimizer] = saved if saved or state_dicts.is_another_optimizers(state_dict) else None
