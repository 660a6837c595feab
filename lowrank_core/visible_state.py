"""`optimizer.state`: this rank's moments and residuals by their names, as views of what the engine works on.

A script that writes into them changes the run. One that replaces or deletes them is followed before the next step. The
bases are left out: they are no history to forget, and a basis of zeros is none.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .binding import Binding
from .engine.engine import Engine
from .errors import LowRankError
from .method.projection import RESIDUAL
from .own_parameters import STEP
from .planning.budget import Plan
from .storage.state_dicts import KEY, home_of


class VisibleState:
    def __init__(self, holder_of: Callable[[Tensor], Optimizer]) -> None:
        """`holder_of` gives the optimizer in whose `state` the script looks for a parameter."""
        self._holder_of = holder_of
        self._engine: Engine | None = None
        self._plan: Plan | None = None
        self._views: dict[Tensor, dict[str, Tensor]] = {}

    def show(self, binding: Binding) -> None:
        """Show the state of the binding's engine, if that is a new one or has a new plan."""
        if binding.engine is self._engine and binding.engine.plan is self._plan:
            return
        self._engine = engine = binding.engine
        self._plan = engine.plan
        for param in self._views:
            self._holder_of(param).state.pop(param, None)
        held = {param for group in binding.groups() for param in group["params"]}
        self._views = {param: dict(binding.own.state_of(param)) for param in binding.own.names if param in held}
        for shard, fields in engine.strategy.fields().items():
            shown = {STEP: engine.parts.counts.views[shard]}
            for name in (*engine.parts.rule_of(shard).moments, RESIDUAL):
                if name in fields:
                    values = fields[name][1]
                    shown[name] = values.view(shard.info.shape) if len(values) == shard.info.numel else values
            # One flat parameter of FSDP1's stands for several of the model's.
            views = self._views.setdefault(shard.param, {})
            views |= {f"{shard.name}.{name}" if STEP in views else name: view for name, view in shown.items()}
        for holder in dict.fromkeys(map(self._holder_of, self._views)):
            # Distributed checkpoints restore only the names that they find here.
            self._views.get(home_of(holder.param_groups), {})[KEY] = torch.empty(0)
        self._put_back()

    @torch.no_grad()
    def follow_script(self) -> None:
        """Take over what the script has put in the place of a view. What it has deleted begins anew."""
        changed = [
            (name, view, entries.get(name))
            for param, views in self._views.items()
            for entries in [self._holder_of(param).state.get(param, {})]
            for name, view in views.items()
            if entries.get(name) is not view
        ]
        if not changed or self._engine is None:
            return
        self._engine.parts.workspace.offload.wait()
        for name, view, given in changed:
            values = torch.as_tensor(0 if given is None else given)
            if values.numel() == view.numel():
                view.copy_(values.view(view.shape))
            elif not values.any():
                view.zero_()
            else:
                raise LowRankError(
                    f"optimizer.state was given an {name!r} of {values.numel()} numbers, and lowrank keeps "
                    f"{view.numel()} there on this rank. Edit the tensor in place, or replace it with zeros."
                )
        self._put_back()

    def _put_back(self) -> None:
        for param, views in self._views.items():
            self._holder_of(param).state.setdefault(param, {}).update(views)
