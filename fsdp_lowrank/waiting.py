"""A script's AdamW or Muon, from when it is made until lowrank has found its model and replaces it.

It takes no step of its own, and what it is given to load is kept for the optimizer that it becomes.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from lowrank_core import LowRankError
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.patches import Patches
from lowrank_core.storage import state_dicts
from lowrank_core.storage.state_dicts import KEY, NONE_YET, Pieces

from .distributed_checkpoint import StoredPieces

KINDS = (torch.optim.AdamW, torch.optim.Muon)


def refuse_dense_step(optimizer: Optimizer) -> NoReturn:
    raise LowRankError(
        f"lowrank is switched on, but {type(optimizer).__name__} is about to take a dense step. It replaces only a "
        "torch.optim.AdamW or Muon (with 'local_steps', any optimizer will do) that is made after fsdp_lowrank.enable, "
        'for the parameters of one module that the script calls (in Trainer, optim="adamw_torch"). With '
        "DeepSpeed, name LowRankAdam in the config."
    )


def has_stock_step(optimizer: Optimizer) -> bool:
    """Return whether it is torch's AdamW or Muon in all but name."""
    stock_steps = [inspect.unwrap(kind.step) for kind in KINDS]
    return inspect.unwrap(type(optimizer).step) in stock_steps


def to_save_again(loaded: Pieces | None) -> Pieces:
    """Return this rank's share of what an optimizer with no model has loaded. Between them, the ranks save it all."""
    if isinstance(loaded, StoredPieces):
        loaded = {key: loaded.read(key) for key in sorted(loaded)[world_rank() :: world_size()]}
    return loaded or {NONE_YET: 0}


def remove_markers(optimizer: Optimizer) -> None:
    """Take lowrank's name out of a stock optimizer's state."""
    for param in [param for param, state in optimizer.state.items() if isinstance(state, dict) and KEY in state]:
        del optimizer.state[param][KEY]
        if not optimizer.state[param]:
            del optimizer.state[param]


class Waiting:
    def __init__(self, optimizer: Optimizer) -> None:
        self.loaded: Pieces | None = None
        self.has_ended = False
        self._patches = Patches()

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            return self._step(optimizer, closure)

        self._patches.replace(optimizer, "step", MethodType(step, optimizer))  # LR schedulers expect a bound function.
        self._patches.replace(optimizer, "state_dict", partial(self._state_dict, optimizer))
        self._patches.replace(optimizer, "load_state_dict", partial(self._load_state_dict, optimizer))

    def note_parameters(self, optimizer: Optimizer) -> None:
        """Distributed checkpoints step an optimizer that has no state, and restore only the names that it has."""
        for param in optimizer.param_groups[-1]["params"]:
            optimizer.state[param][KEY] = torch.empty(0)

    def end(self, optimizer: Optimizer) -> None:
        self._patches.close()
        remove_markers(optimizer)
        self.has_ended = True

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        """The first forward pass may be inside the closure, as in Lightning. A scheduler may keep this method."""
        if self.has_ended:
            return type(optimizer).step(optimizer, closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self.has_ended:
            refuse_dense_step(optimizer)
        type(optimizer).step(optimizer)
        return loss

    def _state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        return state_dicts.build(optimizer.param_groups, to_save_again(self.loaded))

    def _load_state_dict(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        state_dicts.check_groups(optimizer.param_groups, state_dict["param_groups"])
        state_dicts.load_groups(optimizer.param_groups, state_dict["param_groups"])
        saved = state_dicts.find_pieces(state_dict)
        self.loaded = saved if saved or state_dicts.is_another_optimizers(state_dict) else None
