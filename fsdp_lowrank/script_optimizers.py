"""With local steps, a script's optimizers stay as they are. lowrank works in hooks before and after their steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lowrank_core import watch
from lowrank_core.patches import Patches
from lowrank_core.storage import state_dicts
from lowrank_core.storage.state_dicts import KEY, Pieces

from .optimizer import WrappedOptimizer
from .waiting import refuse_dense_step, remove_markers, to_save_again

LENT = (
    *("stats", "site_seed", "set_bits", "shared_weights", "synchronize"),
    *("detach", "consolidate_state_dict", "clip_grad_norm_"),
)
"""The attributes that a script's optimizer gains."""


class Companion(WrappedOptimizer):
    """It has the groups of one model's optimizers. Before they step, it puts the node's mean gradient in `.grad`.

    The sync follows the first of their steps on each set of gradients.
    """

    def __init__(self, optimizers: Sequence[Optimizer], **settings: Any) -> None:
        self.script_optimizers = optimizers
        self._have_stepped: list[Optimizer] = []
        self._stepped_at, self._is_committing = -1, False
        super().__init__([{}], **settings)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """An optimizer gets new groups whenever it loads a state dict."""
        return [group for optimizer in self.script_optimizers for group in optimizer.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        pass

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The script's optimizers have the groups."""

    def before_update(self, optimizer: Optimizer) -> None:
        self.after_update()  # A closure may be evaluated several times in one step.
        if (scale := vars(optimizer).get("grad_scale")) is not None:  # A fused optimizer would unscale only its own.
            self._unscale_once(1 / float(scale))
            vars(optimizer)["grad_scale"] = None
        was_skipped_by_scaler = self._overflowed and hasattr(optimizer, "found_inf")
        has_new_gradients = optimizer in self._have_stepped or self._stepped_at != self.engine.arrivals
        if has_new_gradients and not was_skipped_by_scaler:
            self._have_stepped, self._stepped_at = [], self.engine.arrivals
            if not self._drops.has_ended_step(self.engine):
                self._begin_commit()
                self._is_committing = True
            if self.step_was_skipped:
                torch.optim.Optimizer.zero_grad(self)
        self._have_stepped.append(optimizer)

    def after_update(self) -> None:
        if self._is_committing:
            self._is_committing = False
            self._end_commit()
            self.engine.layout.gradients.keep_spent()
        self._drops.note_step()

    def _would_drop_a_step(self, zeroed: Any) -> bool:
        return not self._is_committing and super()._would_drop_a_step(zeroed)


class Hooks:
    """They go with one of the script's optimizers, from when it is made. Its state dict carries lowrank's state too."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.loaded: Pieces | None = None
        """What was loaded before lowrank had found the model."""
        self._companion: Companion | None = None
        self._patches = patches = Patches()
        self._depth, self._is_a_step = 0, False
        self._state_before_load: Any = None
        patches.keep(optimizer.register_step_pre_hook(self._before_step))
        patches.keep(optimizer.register_step_post_hook(self._after_step))
        patches.keep(optimizer.register_state_dict_post_hook(self._add_pieces))
        patches.keep(optimizer.register_load_state_dict_pre_hook(self._take_pieces))
        patches.keep(optimizer.register_load_state_dict_post_hook(self._load_pieces))

    def note_parameters(self, optimizer: Optimizer) -> None:
        """The optimizer's state stays its own."""

    def end(self, optimizer: Optimizer) -> None:
        self._patches.close()
        remove_markers(optimizer)

    def join(self, optimizer: Optimizer, companion: Companion) -> None:
        self._companion = companion
        for name in LENT:
            self._patches.replace(optimizer, name, getattr(companion, name))
        self._patches.replace(optimizer, "lowrank", companion)

        @self._patches.around(optimizer, "zero_grad")
        def zero_grad(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with companion.zeroing(watch.parameters_of(optimizer)):
                stock(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass has called its parent's step.
            return None
        remove_markers(optimizer)
        self._is_a_step = not self._only_fills_state(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._before_update(optimizer)
            return None
        evaluate = partial(self._evaluate, optimizer, closure)
        return ((optimizer, evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": evaluate})

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """The backward pass is inside the closure, and so may be the forward pass at which lowrank finds the model."""
        try:
            if self._companion is not None and self._companion in watch.ATTACHED:
                self._companion.after_update()
            loss = closure()
        except BaseException:
            self._depth = 0
            raise
        self._before_update(optimizer)
        return loss

    def _before_update(self, optimizer: Optimizer) -> None:
        depth, self._depth = self._depth, 0  # No hook follows a step that raises.
        if self._is_a_step and self._companion is None:
            refuse_dense_step(optimizer)
        if self._is_a_step and self._companion is not None and not self._companion.is_detached:
            self._companion.before_update(optimizer)
        self._depth = depth

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._is_a_step:
            _add_marker(optimizer)
        elif not self._depth and self._companion is not None:
            self._companion.after_update()

    def _only_fills_state(self, optimizer: Optimizer) -> bool:
        """torch's `get_state_dict` steps an optimizer that has no state, on zero gradients and at a rate of 0."""
        has_had_backward = self._companion is not None and self._companion.engine.pending is not None
        has_gradients = any(param.grad is not None for param in watch.parameters_of(optimizer))
        has_rates = any(group.get("lr") for group in optimizer.param_groups)
        return has_gradients and not (optimizer.state or has_rates or has_had_backward)

    def _add_pieces(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """The first optimizer of a model has the state of all, since only the pieces say which node they are of."""
        companion = self._companion
        if companion is None and not optimizer.state and self.loaded is None:
            return
        is_first = companion is not None and optimizer is companion.script_optimizers[0]
        saved = companion.saved_pieces() if companion is not None and is_first else to_save_again(self.loaded)
        state_dicts.add_pieces(state_dict, optimizer.param_groups, saved, _add_marker(optimizer))

    def _take_pieces(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A state dict with no pieces is the stock optimizer's, and loads as it would without lowrank."""
        saved = state_dicts.find_pieces(state_dict)
        self.loaded = saved or None
        is_ours = bool(saved) or state_dicts.has_pieces_elsewhere(state_dict)
        self._state_before_load = optimizer.state if is_ours else None
        groups = [{key: value for key, value in group.items() if key != KEY} for group in state_dict["param_groups"]]
        states = {index: {k: v for k, v in state.items() if k != KEY} for index, state in state_dict["state"].items()}
        return state_dict | {"param_groups": groups, "state": {} if is_ours else states}

    def _load_pieces(self, optimizer: Optimizer) -> None:
        if self._state_before_load is not None:
            optimizer.state, self._state_before_load = self._state_before_load, None
        if self._companion is not None and not self._companion.is_detached and self.loaded:
            loaded, self.loaded = self.loaded, None
            self._companion.load_pieces(loaded)


def _add_marker(optimizer: Optimizer) -> Any:
    """Distributed checkpoints restore only the names that the state has. Return the parameter that has ours."""
    home = state_dicts.home_of(optimizer.param_groups)
    if home is not None:
        optimizer.state[home][KEY] = torch.empty(0)
    return home
