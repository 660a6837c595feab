"""Several optimizers of one model, such as Muon beside AdamW, as one of lowrank's: a step is one exchange."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lowrank_core import LowRankError, watch
from lowrank_core._torch import load_with_hooks, state_dict_with_hooks
from lowrank_core.binding import Groups
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.storage import state_dicts

from .optimizer import WrappedOptimizer


class Joint(WrappedOptimizer):
    """It has the groups of all its members, and takes the step when the last of them asks for it."""

    def __init__(self, optimizers: Sequence[Any], **settings: Any) -> None:
        """`optimizers` turn into its members."""
        self._asked: dict[Member, Groups] = {}
        self._arrivals = 0
        self._member_of: dict[Tensor, Member] = {}
        self._zeroings: list[Callable[[], None]] = []
        super().__init__([group for each in optimizers for group in each.param_groups], **settings)
        self.members = list(optimizers)
        for each in optimizers:
            each.__class__ = Member
            Member.__init__(each, self)

    def places_of(self, member: "Member") -> list[int]:
        """Return the places of the member's groups among all."""
        own = [id(group) for group in member.param_groups]
        return [index for index, group in enumerate(self.param_groups) if id(group) in own]

    def step_for(self, member: "Member") -> None:
        if member in self._asked:
            raise LowRankError(
                "One of the model's optimizers steps a second time before another has stepped. With lowrank they share "
                "one exchange: call step on each of them once in every step."
            )
        if self._asked and self.engine.arrivals != self._arrivals:
            raise LowRankError(
                "A backward pass came between the steps of two optimizers of one model, which lowrank takes as one "
                "step. Step them together; or, as for a GAN, make each part a model of its own, and call those."
            )
        self._arrivals = self.engine.arrivals
        # A scheduler may move its rates on before the other members have stepped.
        self._asked[member] = [copy.deepcopy(g | {"params": []}) | {"params": g["params"]} for g in member.param_groups]
        if len(self._asked) == len(self.members):
            self.step()
            self._asked = {}
            while self._zeroings:
                self._zeroings.pop()()

    def zero_grad_for(self, member: "Member", set_to_none: bool) -> None:
        """Once a member has asked for the step, its gradients are needed until the others have too."""
        if member in self._asked:
            self._zeroings.append(lambda: self.zero_grad_for(member, set_to_none))
            return
        with self.zeroing(watch.parameters_of(member), set_to_none):
            torch.optim.Optimizer.zero_grad(member, set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"members": self.members, "_asked": {}, "_arrivals": 0}

    def _holder_of(self, param: Tensor) -> torch.optim.Optimizer:
        if param not in self._member_of:
            self._member_of |= {each: member for member in self.members for each in watch.parameters_of(member)}
        return self._member_of.get(param, self)

    def _hyperparameters(self) -> Groups:
        groups = list(self.param_groups)
        for member, asked in self._asked.items():
            for place, group in zip(self.places_of(member), asked):
                groups[place] = group
        return groups

    def _forget_step(self) -> None:
        super()._forget_step()
        self._asked = {}


class Member(torch.optim.Optimizer):
    """What the script holds. The first member's state dict has the state of all."""

    def __init__(self, joint: Joint) -> None:
        self.optimizer, self._is_complete = joint, False
        super().__init__(self.param_groups, self.defaults)
        self._is_complete = True

    @property
    def stats(self) -> Any:
        return self.optimizer.stats

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        self.optimizer.step_for(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad_for(self, set_to_none)

    def shared_weights(self) -> AbstractContextManager[None]:
        return self.optimizer.shared_weights()

    def set_bits(self, bits: float) -> None:
        self.optimizer.set_bits(bits)

    def synchronize(self) -> None:
        self.optimizer.synchronize()

    def detach(self) -> None:
        """All members let go of the model together."""
        self.optimizer.detach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._is_complete:
            if "use_muon" in self.param_groups[0]:
                param_group["use_muon"] = self.param_groups[0]["use_muon"]
            self.optimizer.add_param_group(param_group)

    def consolidate_state_dict(self, to: int = 0) -> None:
        if self._is_first:
            self.optimizer.consolidate_state_dict(to)

    def state_dict(self) -> dict[str, Any]:
        saved = self.optimizer.saved_pieces() if self._is_first else {state_dicts.NONE_YET: 0}
        return state_dict_with_hooks(self, lambda: state_dicts.build(self.param_groups, saved))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        load_with_hooks(self, self._load_state_dict, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer": self.optimizer, "_is_complete": True}

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        joint, given = self.optimizer, state_dict.get("param_groups", [])
        if len(given) == len(joint.param_groups):  # torch.distributed.checkpoint may give it the groups of all.
            given = [given[place] for place in joint.places_of(self)]
        with on_every_rank():
            state_dicts.check_groups(self.param_groups, given)
        saved = state_dicts.find_pieces(state_dict)
        if self._is_first and (saved or state_dicts.is_another_optimizers(state_dict)):
            joint.load_pieces(saved)
        state_dicts.load_groups(self.param_groups, given)

    @property
    def _is_first(self) -> bool:
        return self is self.optimizer.members[0]
