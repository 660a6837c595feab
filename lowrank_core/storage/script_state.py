"""The state of a script's own optimizer under local steps, which differs between nodes.

A tensor that is shaped like its parameter is stored as lowrank's own moments are, so it loads on any layout. The rest
is stored as bytes, and loads on a rank with the same part of the model.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor

from lowrank_core.engine.parts import Parts
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.method.adam import EXP_AVG
from lowrank_core.spans import Span

from .facts import Facts
from .parts import Piece, Tensors, part

KEY, SCRIPTS = "lowrank", "the script's optimizers"
_LOCAL = "local part of a DTensor"


def states_of(parts: Parts) -> dict[Shard, dict[str, Any]]:
    """Return the state of each parameter that a script's optimizer steps, to read or to change."""
    optimizers = {shard: parts.roles[shard.name].optimizer for shard in parts.shards}
    return {shard: each.state.get(shard.param, {}) for shard, each in optimizers.items() if each is not None}


def save_script_state(parts: Parts, facts: Facts, tensors: Tensors) -> None:
    rest: dict[str, dict[str, Any]] = {}
    for shard, state in states_of(parts).items():
        rest[shard.name] = {}
        facts["updates"][shard.name] = int(state.get("step", facts["updates"][shard.name]))
        for name, value in state.items():
            is_like_param = isinstance(value, Tensor) and value.shape == shard.param.shape and not value.is_sparse
            if name == KEY:
                continue
            if not is_like_param or not value.ndim or (span := shard.span_of(value)) is None:
                rest[shard.name][name] = _plain(value)
            elif facts["has_whole_state"]:
                tensors[shard.name][name] = part(Span(0, 0), value.reshape(-1))
            else:
                tensors[shard.name][name] = part(shard.weight_span, span)
    if rest:
        torch.save(rest, file := io.BytesIO())
        tensors[SCRIPTS] = {"0": part(Span(0, 0), torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8))}


def read_rest(parts: Parts, saved: Sequence[tuple[Piece, Facts]]) -> dict[Shard, dict[str, Any]]:
    """From the pieces of one node, return each parameter's state but for the tensors that are shaped like it."""
    topology = parts.layout.topology
    place = [topology.local_rank, topology.node_size]
    piece, facts = next((pair for pair in saved if pair[1]["local"]["place"] == place), saved[0])
    stored: dict[str, Any] = {}
    for each in piece["tensors"].get(SCRIPTS, {}).values():
        stored |= torch.load(io.BytesIO(each["values"][:].to("cpu", torch.uint8).numpy().tobytes()), weights_only=True)
    rest = {}
    for shard in states_of(parts):
        state = stored.get(shard.name, {})
        if not stored and EXP_AVG in piece["tensors"][shard.name]:  # lowrank's own Adam has saved it.
            state = {"step": torch.tensor(float(facts["updates"][shard.name]))}
        is_portable = all(isinstance(value, int | float) or getattr(value, "ndim", 1) == 0 for value in state.values())
        if facts["local"]["place"] != place and not is_portable and not facts["has_whole_state"]:
            raise LowRankError(
                "The state of the script's own optimizer loads only on nodes with as many ranks as before "
                f"({facts['local']['place'][1]}). Use those, or load the weights only."
            )
        rest[shard] = _placed(state, shard.param)
    return rest


def _plain(state: Any) -> Any:
    """Return the state without any mesh, so that it loads on another number of nodes."""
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
