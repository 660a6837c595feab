"""Several optimizers of one model, such as Muon beside AdamW, as one of lowrank's: a step is one exchange."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowrank_core import LowRankError
from lowrank_core.spans import Span

from .optimizer import WrappedOptimizer

Groups = list[dict[str, Any]]


class Joint(WrappedOptimizer):
    """It has the groups of all its members, and takes the step when the last of them asks for it."""

    def __init__(self, optimizers: Sequence[Any], **settings: Any) -> None:
        """`optimizers` turn into its members."""
        self._asked: dict[Member, Groups] = {}
        self._unscaled: set[Member] = set()
        super().__init__([group for each in optimizers for group in each.param_groups], **settings)
        self._members, first = list(optimizers), 0
        for each in optimizers:
            each.__class__ = Member
            Member.__init__(each, self, Span(first, first + len(each.param_groups)))
            first += len(each.param_groups)

    def step_for(self, member: "Member") -> None:
        if member in self._asked:
            raise LowRankError(
                "One of the model's optimizers steps a second time before another has stepped. With lowrank they share "
                "one exchange: call step on each of them once in every step."
            )
        # A scheduler may move its rates on before the other members have stepped.
        self._asked[member] = copy.deepcopy([group | {"params": []} for group in member.param_groups])
        if len(self._asked) == len(self._members):
            self.step()

    def unscale_for(self, member: "Member", inverse_scale: float) -> bool:
        """A GradScaler asks once for each member, and all get the first answer."""
        if member in self._unscaled or not self._unscaled:
            self._unscaled.clear()
            self.unscale(inverse_scale)
        self._unscaled.add(member)
        if len(self._unscaled) == len(self._members):
            self._unscaled.clear()
        return self._overflowed

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between the members' steps, the gradients are still needed."""
        if not self._asked:
            super().zero_grad()

    def _hyperparameters(self) -> Groups:
        asked, self._asked = self._asked, {}
        return [group for member in self._members for group in asked.get(member, member.param_groups)]


class Member(torch.optim.Optimizer):
    """What the script holds. The first member's state dict has the state of all."""

    def __init__(self, joint: Joint, groups: Span) -> None:
        super().__init__(joint.param_groups[groups.slice], self.defaults)
        self.optimizer, self._groups = joint, groups
        self.state["lowrank"] = {}  # type: ignore[index]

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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "optimizer"):
            raise LowRankError("Parameters cannot be added once training is set up. Pass all groups at the start.")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        groups = self.optimizer.state_dict()["param_groups"]
        before = sum(len(group["params"]) for group in groups[: self._groups.start])
        own = [
            group | {"params": [index - before for index in group["params"]]} for group in groups[self._groups.slice]
        ]
        return {"state": {}, "param_groups": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        groups, given = list(self.optimizer.param_groups), state_dict.get("param_groups", [])
        # torch.distributed.checkpoint gives each optimizer the groups of all.
        groups[self._groups.slice] = given[self._groups.slice] if len(given) == len(groups) else given
        if self._groups.start == 0 or state_dict.get("state"):
            self.optimizer.load_state_dict({"param_groups": groups})
        else:
            self.optimizer.check_groups(groups)
            self.optimizer.load_groups(groups)
