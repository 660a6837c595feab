"""Several optimizers of one model, such as Muon beside AdamW, as one of lowrank's: a step is one exchange."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from lowrank_core import LowRankError, watch
from lowrank_core.binding import Groups
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.storage import state_dicts

from . import _torch
from .optimizer import WrappedOptimizer


class Joint(WrappedOptimizer):
    """It has the groups of all its members, and takes the step when the last of them asks for it."""

    def __init__(self, optimizers: Sequence[Any], as_they_are: Container[Any] = (), **settings: Any) -> None:
        """`optimizers` turn into its members. With local steps, some may go on to step `as_they_are`."""
        twins = {each: _torch.twin_of(each) for each in optimizers if each in as_they_are}
        self.nodes_own = list(twins.values())
        self._asked: dict[Member, Groups] = {}
        self._unscaled: set[Member] = set()
        self._arrivals = 0
        super().__init__([group for each in optimizers for group in each.param_groups], **settings)
        self.members = list(optimizers)
        for each in optimizers:
            each.__class__ = Member
            Member.__init__(each, self)
        for member, twin in twins.items():
            twin.param_groups, twin.state = member.param_groups, defaultdict(dict, twin.state)
            watch.NODES_OWN.add(twin)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The options of a script's own optimizer are not lowrank's to check."""
        if any(param_group is group for each in self.nodes_own for group in each.param_groups):
            self.param_groups.append(param_group)
        else:
            super().add_param_group(param_group)

    def places_of(self, member: "Member") -> list[int]:
        """Of its groups, among all."""
        own = [id(group) for group in member.param_groups]
        return [index for index, group in enumerate(self.param_groups) if id(group) in own]

    def step_for(self, member: "Member") -> None:
        if member in self._asked:
            raise LowRankError(
                "One of the model's optimizers steps a second time before another has stepped. With lowrank they share "
                "one exchange: call step on each of them once in every step."
            )
        if self._asked and self.engine.arrivals.total() != self._arrivals:
            raise LowRankError(
                "A backward pass came between the steps of two optimizers of one model, which lowrank takes as one "
                "step. Step them together; or, as for a GAN, make each part a model of its own, and call those."
            )
        self._arrivals = self.engine.arrivals.total()
        # A scheduler may move its rates on before the other members have stepped.
        self._asked[member] = copy.deepcopy([group | {"params": []} for group in member.param_groups])
        if len(self._asked) == len(self.members):
            self.step()

    def unscale_for(self, member: "Member", inverse_scale: float) -> bool:
        """A GradScaler asks once for each member, and all get the first answer."""
        if member in self._unscaled or not self._unscaled:
            self._unscaled.clear()
            self.unscale(inverse_scale)
        self._unscaled.add(member)
        if len(self._unscaled) == len(self.members):
            self._unscaled.clear()
        return self._overflowed

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between the members' steps, the gradients are still needed."""
        if not self._asked:
            super().zero_grad()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"members": self.members, "_asked": {}, "_unscaled": set(), "_arrivals": 0}

    def _hyperparameters(self) -> Groups:
        groups = list(self.param_groups)
        for member, asked in self._asked.items():
            for place, group in zip(self.places_of(member), asked):
                groups[place] = group
        self._asked = {}
        return groups


class Member(torch.optim.Optimizer):
    """What the script holds. The first member's state dict has the state of all."""

    def __init__(self, joint: Joint) -> None:
        super().__init__(self.param_groups, self.defaults)
        self.optimizer, self.state = joint, state_dicts.no_state(self.param_groups)

    @property
    def stats(self) -> Any:
        return self.optimizer.stats

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        self.optimizer.step_for(self)
        return loss

    def unscale(self, inverse_scale: float) -> bool:
        return self.optimizer.unscale_for(self, inverse_scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad()

    def shared_weights(self) -> AbstractContextManager[None]:
        return self.optimizer.shared_weights()

    def synchronize(self) -> None:
        self.optimizer.synchronize()

    def detach(self) -> None:
        """All members let go of the model together."""
        self.optimizer.detach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "optimizer"):
            if "use_muon" in self.param_groups[0]:
                param_group["use_muon"] = self.param_groups[0]["use_muon"]
            self.optimizer.add_param_group(param_group)

    def consolidate_state_dict(self, to: int = 0) -> None:
        if self._is_first:
            self.optimizer.consolidate_state_dict(to)

    def state_dict(self) -> dict[str, Any]:
        saved = self.optimizer.saved_pieces() if self._is_first else {state_dicts.NONE_YET: 0}
        return state_dicts.build(self.param_groups, saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        joint, given = self.optimizer, state_dict.get("param_groups", [])
        if len(given) == len(joint.param_groups):  # torch.distributed.checkpoint may give it the groups of all.
            given = [given[place] for place in joint.places_of(self)]
        with on_every_rank():
            state_dicts.check_groups(self.param_groups, given)
        saved = state_dicts.find_pieces(state_dict)
        if self._is_first and (saved or state_dicts.is_another_optimizers(state_dict)):
            joint.load_pieces(saved)
        state_dicts.load_groups(self.param_groups, given)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer": self.optimizer}

    @property
    def _is_first(self) -> bool:
        return self is self.optimizer.members[0]
