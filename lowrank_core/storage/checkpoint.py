"""Checkpoints as a folder with one file a rank, which any back end and any number of ranks can load."""

import io
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.stats import innermost

from . import pieces
from .choosing import first_usable, load_newest, saves_in, selections, signature
from .files import read_file
from .folders import SUFFIX, Label, find_newest_save
from .parts import assemble, part, require_cover
from .writing import Save, finish_saving, write_save


def save_checkpoint(
    folder: str | os.PathLike[str], optimizer: LowRankOptimizer, extra: Any = None, *, wait: bool = True
) -> Save | None:
    """Save the model's weights, the optimizer and `extra` (tensors and plain values). Every rank calls this.

    With `wait=False` it only takes a copy, which is written while training goes on. Call `wait()` on what it returns
    before the program ends.
    """
    save = write_rank_record(Path(folder), rank_record(innermost(optimizer), extra), wait)
    return None if wait else save


def load_checkpoint(folder: str | os.PathLike[str], optimizer: LowRankOptimizer, *, weights_only: bool = False) -> Any:
    """Restore the model's weights and, unless `weights_only`, the optimizer. Returns `extra`. Every rank calls this.

    Of a folder that holds several checkpoints, it loads the newest that is whole and that all nodes have.
    """
    finish_saving()
    root, load = Path(folder), partial(restore, optimizer=innermost(optimizer), optimizer_too=not weights_only)
    is_a_save = any(gather_json(any(root.glob(f"*{SUFFIX}"))))
    _, record = load_newest([root] if is_a_save else saves_in(root) or [root], load)
    return record["extra"]


def rank_record(optimizer: LowRankOptimizer, extra: Any, frozen: bool = True) -> dict[str, Any]:
    """Collective."""
    engine = optimizer.binding.engine
    optimizer.follow_state()
    with on_every_rank():
        _warn_if_unloadable(extra)
    engine.layout.fetch_weights()
    engine.masters.drop_stale_remainders()
    shards = engine.layout.shards if frozen else engine.shards
    weights = {shard.name: part(shard.weight_span, engine.strategy.exported(shard)) for shard in shards}
    return {
        "format_version": pieces.FORMAT_VERSION,
        "rank": world_rank(),
        "world_size": world_size(),
        "layout": signature(engine.layout),
        "weights": weights,
        "shapes": {shard.name: list(shard.info.shape) for shard in shards},
        "buffers": engine.layout.buffers(),
        "groups": [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups],
        "piece": pieces.save_piece(optimizer.binding),
        "extra": extra,
    }


def _warn_if_unloadable(extra: Any) -> None:
    """It is saved all the same: the script that loads it may allow these classes."""
    torch.save(extra, file := io.BytesIO())
    file.seek(0)
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        warnings.warn(
            f"The state that is saved beside the weights holds {', '.join(sorted(classes))}, which lowrank does not "
            "unpickle. Save tensors and plain values, or call torch.serialization.add_safe_globals before loading.",
            stacklevel=1,
        )


def write_rank_record(folder: Path, record: dict[str, Any], wait: bool = True) -> Save:
    return write_save(folder, {f"rank_{world_rank()}{SUFFIX}": {"lowrank": record}}, wait)


def restore(folder: Path, optimizer: LowRankOptimizer, optimizer_too: bool, strict: bool = True) -> dict[str, Any]:
    """Collective. Returns a rank's record. Without `strict`, weights that the checkpoint lacks keep their values."""
    finish_saving()
    choices = selections(find_newest_save(folder), optimizer.engine.layout)
    _, record, _ = first_usable(choices, partial(_restore_from, folder, optimizer, optimizer_too, strict))
    return record


@torch.no_grad()
def _restore_from(
    folder: Path, optimizer: LowRankOptimizer, optimizer_too: bool, strict: bool, files: list[Label]
) -> dict[str, Any]:
    layout = optimizer.engine.layout
    with on_every_rank():
        records = [read_file(folder / label.name)["lowrank"] for label in files]
        shapes, parts = records[0]["shapes"], {}
        for shard in layout.shards:
            name, shape = shard.name, list(shard.info.shape)
            if name not in shapes and not strict:
                continue
            if shapes.get(name) != shape:
                raise LowRankError(
                    f"The checkpoint is of a different model: {name} is {shapes.get(name, 'missing')} there, and "
                    f"{shape} here. Build the model as it was when it was saved."
                )
            parts[name] = [record["weights"][name] for record in records]
            require_cover(parts[name], shard.weight_span, name)
        if strict and (unknown := shapes.keys() - {shard.name for shard in layout.shards}):
            raise LowRankError(f"The checkpoint is of a different model: this one has no {min(unknown)}.")
        if optimizer_too:
            optimizer.check_groups(records[0]["groups"])
    if optimizer_too:
        optimizer.load_unpacked([record["piece"] for record in records])
        optimizer.load_groups(records[0]["groups"])
    else:
        pieces.abandon_any_step(optimizer.binding)

    def master_of(shard: Shard) -> Tensor | None:
        if (saved := parts.get(shard.name)) is None:
            return None
        like = torch.empty(0, dtype=saved[0]["values"].dtype, device=shard.weight().device)
        return assemble(saved, shard.weight_span, like)

    write_weights(optimizer.engine, master_of, records[0]["buffers"])
    return records[0]


@torch.no_grad()
def write_weights(engine: Engine, master_of: Callable[[Shard], Tensor | None], buffers: Mapping[str, Tensor]) -> None:
    """Collective. `master_of` gives this rank's span of a weight, or None for one that keeps its value."""
    engine.layout.reshard()
    engine.layout.fetch_weights()
    for shard in engine.layout.shards:
        if not engine.strategy.holds_own(shard) and (master := master_of(shard)) is not None:
            engine.masters.write(shard, master)
    for name, buffer in engine.layout.buffers().items():
        buffer.copy_(buffers.get(name, buffer))
    engine.layout.weights_changed(True)
    engine.strategy.weights_were_restored()
