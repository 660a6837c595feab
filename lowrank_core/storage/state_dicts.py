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
from lowrank_core.binding import Binding, Groups
from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.collectives import all_to_all, world_rank
from lowrank_core.errors import LowRankError

from .parts import Piece
from .pieces import piece_key, save_piece
from .script_state import KEY

INDEX, STAMP = "index", "step"
NONE_YET = "none"
"""Stands for the pieces of an optimizer that has no model yet, so that a distributed checkpoint is asked for them."""
NOT_LOWRANKS = "The checkpoint has another optimizer's state or none, and moments cannot carry over to lowrank."
ONLY_RANK_0 = (
    "The checkpoint has only rank 0's share of its node's optimizer state. To save the whole, call "
    "optimizer.consolidate_state_dict() on every rank before state_dict()."
)

Pieces = Mapping[str, Any]
"""The keys are those of `piece_key`."""


def home_of(groups: Groups) -> Any:
    """Return the parameter in whose state the pieces lie: the smallest trainable one."""
    trainable = (param for group in groups for param in group["params"] if param.requires_grad)
    return min(trainable, key=Tensor.numel, default=None)


def build(groups: Groups, saved: Pieces) -> dict[str, Any]:
    """The pieces lie beside a fresh state of AdamW's, so that AdamW can load it."""
    places, home = iter(range(sum(len(group["params"]) for group in groups))), home_of(groups)
    state_dict: dict[str, Any] = {
        "state": {},
        "param_groups": [g | {"params": [next(places) for _ in g["params"]]} for g in groups],
    }
    if saved and (holder := add_pieces(state_dict, groups, saved, home)) is not state_dict["param_groups"][0]:
        holder |= {"exp_avg": torch.zeros_like(home), "exp_avg_sq": torch.zeros_like(home), "step": torch.tensor(0.0)}
    return state_dict


def add_pieces(state_dict: dict[str, Any], groups: Groups, saved: Pieces, home: Any) -> dict[str, Any]:
    """Put the pieces into an optimizer's state dict, and return the entry that holds them."""
    params = [param for group in groups for param in group["params"]]
    holder = state_dict["param_groups"][0]
    if home is not None and not any(map(is_in_fsdp1, params)):  # FSDP1 refuses state of another shape.
        states = state_dict["state"]
        states |= {index: dict(states.get(index, {})) for index, param in enumerate(params) if param.requires_grad}
        holder = states[next(index for index, param in enumerate(params) if param is home)]
    step = torch.tensor([float(holder.get("step", 0))])
    holder[KEY] = {key: {**piece, STAMP: step} if key != NONE_YET and step else piece for key, piece in saved.items()}
    return holder


def find_pieces(state_dict: Mapping[str, Any]) -> Pieces:
    """A stock optimizer that has loaded pieces carries them along. Once it has stepped, they are out of date."""
    for holder in _holders(state_dict):
        saved, step = holder.get(KEY), float(holder.get("step") or 0)
        if not isinstance(saved, Mapping) or not saved or NONE_YET in saved:
            continue
        if not step or any(STAMP in piece and float(piece[STAMP][:]) == step for piece in saved.values()):
            return saved
    return {}


def is_another_optimizers(state_dict: Mapping[str, Any]) -> bool:
    """For a state dict with no pieces: False if it is of an optimizer that had not begun."""
    return bool(state_dict.get("state")) and not has_pieces_elsewhere(state_dict)


def has_pieces_elsewhere(state_dict: Mapping[str, Any]) -> bool:
    """Return whether it is of an optimizer of lowrank's that had not begun, or whose pieces another one has saved."""
    return any(isinstance(holder.get(KEY), Mapping) and NONE_YET in holder[KEY] for holder in _holders(state_dict))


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


def own_piece(binding: Binding) -> Pieces:
    return {piece_key(world_rank()): _pack(save_piece(binding, is_for_a_state_dict=True))}


def pieces_of_node(binding: Binding) -> Pieces:
    """Collective in the node. Its first rank gets them all, in host memory, and the others get none."""
    engine = binding.engine
    group, device = engine.layout.topology.fast, engine.layout.device
    if group is None:
        return {}
    packed = _pack(save_piece(binding, is_for_a_state_dict=True))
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
    """Return whether a script has saved on rank 0 alone, where that rank has only a share of its node's state."""
    if len(saved) != 1:
        return False
    rank, ranks = map(int, next(iter(saved)).removeprefix("rank").split("of"))
    facts = json.loads(unpacked[0]["facts"])
    return rank == 0 and ranks > facts["nodes"] and not facts.get("has_whole_state")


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
