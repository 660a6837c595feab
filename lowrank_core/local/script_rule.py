"""A script's own optimizer as a node's: it gets the node's mean gradient in `.grad`, and steps as it always does."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.optim import Optimizer

from lowrank_core.engine.parts import Role
from lowrank_core.engine.rule import Hyperparameters
from lowrank_core.layout.shard import Layout, Shard

from .rules import node_gradients

_LOCAL = "local part of a DTensor"


class ScriptRule:
    def __init__(self, optimizer: Optimizer, roles: Mapping[Shard, Role], layout: Layout) -> None:
        self._optimizer, self._roles, self._layout = optimizer, roles, layout

    def commit(self, factor: float, groups: Sequence[Hyperparameters]) -> None:
        """Collective in the node."""
        for shard in self._roles:
            (gradient,) = node_gradients([shard], self._layout)
            self._layout.set_grad(shard, gradient.to(self._layout.dtype) * factor)
        # Beside a second optimizer, this one's scheduler may have moved on since it asked for the step.
        asked = {shard.param: groups[role.group]["lr"] for shard, role in self._roles.items()}
        rates = [(group, group.get("lr")) for group in self._optimizer.param_groups]
        for group, rate in rates:
            group["lr"] = next((asked[param] for param in group["params"] if param in asked), rate)
        self._optimizer.step()
        for group, rate in rates:
            group["lr"] = rate

    def save(self) -> Tensor:
        """This rank's state, as bytes."""
        torch.save(
            {shard.name: _plain(self._optimizer.state[shard.param]) for shard in self._roles}, file := io.BytesIO()
        )
        return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)

    def read(self, saved: Tensor) -> dict[Tensor, Any]:
        """What `save` gave on a rank with the same part of the model -> the state for `load`."""
        states = torch.load(io.BytesIO(saved.cpu().numpy().tobytes()), weights_only=True)
        return {shard.param: _placed(states[shard.name], shard.param) for shard in self._roles}

    def load(self, states: Mapping[Tensor, Any]) -> None:
        self._optimizer.state.update(states)


def _plain(state: Any) -> Any:
    """Without any mesh, so that it loads on another number of nodes."""
    if isinstance(state, dtensor.DTensor):
        dimensions = [getattr(placement, "dim", None) for placement in state.placements]
        return {_LOCAL: state.to_local().cpu(), "shape": list(state.shape), "dimensions": dimensions}
    if isinstance(state, Tensor):
        return state.cpu()
    if isinstance(state, Mapping):
        return {key: _plain(value) for key, value in state.items()}
    return type(state)(map(_plain, state)) if isinstance(state, list | tuple) else state


def _placed(state: Any, param: Any) -> Any:
    """A count of steps stays on the host, as in torch's optimizers."""
    if isinstance(state, Tensor):
        return state.to(param.device) if state.ndim else state
    if isinstance(state, Mapping) and _LOCAL in state:
        shape = torch.Size(state["shape"])
        own = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in state["dimensions"]]
        placements = param.placements if shape == param.shape else own
        stride = torch.empty(shape, device="meta").stride()
        local = state[_LOCAL].to(param.device)
        return dtensor.DTensor.from_local(local, param.device_mesh, placements, shape=shape, stride=stride)
    if isinstance(state, Mapping):
        return {key: _placed(value, param) for key, value in state.items()}
    return type(state)(_placed(each, param) for each in state) if isinstance(state, list | tuple) else state
