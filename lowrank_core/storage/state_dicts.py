"""Pieces inside an optimizer's state dict, in a form that torch.distributed.checkpoint and its users pass on whole.

They flatten a state dict, and keep only tensors and numbers under a parameter's state. So a piece is *packed*: its
tensors are numbered, and the rest is an index in JSON, as bytes.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowrank_core._torch import is_in_fsdp1
from lowrank_core.binding import Groups
from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.collectives import all_to_all, world_rank
from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError

from .parts import Piece
from .pieces import piece_key, save_piece

KEY, INDEX = "lowrank", "index"
NONE_YET = "none"
"""Stands for the pieces of an optimizer that has no model yet, so that a distributed checkpoint is asked for them."""
NOT_LOWRANKS = "The checkpoint has another optimizer's state or none, and moments cannot carry over to lowrank."
ONLY_RANK_0 = (
    "The checkpoint has only rank 0's share of its node's optimizer state. To save the whole, call "
    "optimizer.consolidate_state_dict() on every rank before state_dict()."
)

Pieces = Mapping[str, Any]
"""By `piece_key`. Version 1 did not pack them."""


class _OnlyAName(dict[str, Tensor]):
    """Empty to a logger that asks before it reads AdamW's moments."""

    def __len__(self) -> int:
        return 0


class NoState(defaultdict[Any, Any]):
    """An optimizer's `state` that has no keys, and yet does not look unused.

    Distributed checkpoints take a step with an optimizer that does, and restore only the names that they find here.
    """

    def __bool__(self) -> bool:
        return True

    def __missing__(self, param: Any) -> dict[str, Tensor]:
        return _OnlyAName({KEY: torch.empty(0)})


class _NoNamedState(NoState):
    """torchtitan from 0.3 names its parameters, and asks about each before it does the same."""

    def __contains__(self, param: object) -> bool:
        return True

    def get(self, param: Any, default: Any = None) -> Any:
        return {KEY: torch.empty(0)}


def no_state(groups: Groups) -> NoState:
    return _NoNamedState() if "param_names" in groups[0] else NoState()


def build(groups: Groups, saved: Pieces) -> dict[str, Any]:
    """The smallest trainable parameter holds the pieces, beside a fresh state of AdamW's, so that AdamW can load it."""
    params = [param for group in groups for param in group["params"]]
    places = iter(range(len(params)))
    numbered = [group | {"params": [next(places) for _ in group["params"]]} for group in groups]
    trainable = [index for index, param in enumerate(params) if param.requires_grad]
    if not saved:
        return {"state": {}, "param_groups": numbered}
    if not trainable or any(map(is_in_fsdp1, params)):  # FSDP1 refuses state that is not shaped like its parameter.
        numbered[0][KEY] = dict(saved)
        return {"state": {}, "param_groups": numbered}
    state: dict[int, dict[str, Any]] = {index: {} for index in trainable}
    home = min(trainable, key=lambda index: params[index].numel())
    state[home] = {name: torch.zeros_like(params[home]) for name in ("exp_avg", "exp_avg_sq")}
    state[home] |= {"step": torch.tensor(0.0), KEY: dict(saved)}
    return {"state": state, "param_groups": numbered}


def find_pieces(state_dict: Mapping[str, Any]) -> Pieces:
    """An AdamW that has loaded ours carries the pieces along. Once it has stepped, they are out of date."""
    current = [holder.get(KEY) for holder in _holders(state_dict) if not holder.get("step")]
    return next((saved for saved in current if saved and NONE_YET not in saved), {})


def is_another_optimizers(state_dict: Mapping[str, Any]) -> bool:
    """For a state dict with no pieces: False if it is of an optimizer that had not begun."""
    has_not_begun = any(NONE_YET in holder.get(KEY, ()) for holder in _holders(state_dict))
    return bool(state_dict.get("state")) and not has_not_begun


def _holders(state_dict: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*state_dict.get("state", {}).values(), *state_dict.get("param_groups", [])[:1]]


def check_groups(groups: Groups, saved: Groups) -> None:
    if len(saved) != len(groups):
        raise LowRankError(
            f"The checkpoint has {len(saved)} parameter groups and the optimizer has {len(groups)}. "
            "Use the same groups as when it was saved."
        )


def load_groups(groups: Groups, saved: Groups) -> None:
    for group, its_saved in zip(groups, saved):
        group.update({key: value for key, value in its_saved.items() if key not in ("params", "param_names", KEY)})


def take_rates_from(scheduler: Any) -> None:
    """After a load with a fresh optimizer: the rates that the run had reached were in the other optimizer's groups."""
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr()):
        group["lr"] = rate


def warn_of_fresh_state(cause: str) -> None:
    if world_rank() == 0:
        warnings.warn(f"{cause} Training goes on from the checkpoint's weights, with a fresh optimizer.", stacklevel=1)


def own_piece(engine: Engine) -> Pieces:
    return {piece_key(world_rank()): _pack(save_piece(engine))}


def pieces_of_node(engine: Engine) -> Pieces:
    """Collective in the node. Its first rank gets them all, in host memory, and the others get none."""
    group, device = engine.layout.topology.fast, engine.layout.device
    if group is None:
        return {}
    packed = _pack(save_piece(engine))
    own_lengths = {key: len(tensor) for key, tensor in packed.items()}
    everyones = gather_json_in(engine.layout.topology.neighbours, [world_rank(), own_lengths])
    others, gathered = [0] * (group.size() - 1), {piece_key(rank): dict[str, Tensor]() for rank, _ in everyones}
    for key, tensor in packed.items():
        received = [lengths[key] if group.rank() == 0 else 0 for _, lengths in everyones]
        arrived = all_to_all(tensor.to(device), [len(tensor), *others], received, group).cpu()
        for piece, values in zip(gathered.values(), arrived.split(received)):
            piece[key] = values
    return gathered if group.rank() == 0 else {}


def is_only_rank_0(saved: Pieces, unpacked: list[Piece]) -> bool:
    """Whether a script has saved on rank 0 alone, from nodes of several ranks."""
    if len(saved) != 1:
        return False
    rank, ranks = map(int, next(iter(saved)).removeprefix("rank").split("of"))
    return rank == 0 and ranks > json.loads(unpacked[0]["facts"])["nodes"]


def _pack(piece: Piece) -> dict[str, Tensor]:
    packed: dict[str, Tensor] = {}
    places: list[list[Any]] = []
    for name, fields in piece["tensors"].items():
        for field, part in fields.items():
            packed[str(len(places))] = part["values"]
            places.append([name, field, part["start"]])
    index = {"format_version": piece["format_version"], "facts": piece["facts"], "places": places}
    return packed | {INDEX: torch.frombuffer(bytearray(json.dumps(index).encode()), dtype=torch.uint8)}


def unpack(saved: Pieces) -> list[Piece]:
    """This rank's own piece comes first, if it is there."""
    keys = sorted(saved, key=lambda key: key != piece_key(world_rank()))
    return [_unpack(each) if INDEX in each else each for each in (saved[key] for key in keys)]


def _unpack(packed: Mapping[str, Any]) -> Piece:
    piece = json.loads(packed[INDEX][:].to("cpu", torch.uint8).numpy().tobytes())
    piece["tensors"] = defaultdict(dict)
    for number, (name, field, start) in enumerate(piece.pop("places")):
        piece["tensors"][name][field] = {"start": start, "values": packed[str(number)]}
    return piece
