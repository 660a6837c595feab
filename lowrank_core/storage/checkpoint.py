"""Checkpoints as a folder with one file a rank, which any back end and any number of ranks can load."""

import os
from pathlib import Path
from typing import Any

import torch

from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.errors import LowRankError
from lowrank_core.optimizer import LowRankOptimizer
from lowrank_core.stats import innermost

from . import pieces
from .folders import SUFFIX, read_newest_save, write_save


def save_checkpoint(folder: str | os.PathLike[str], optimizer: LowRankOptimizer, extra: Any = None) -> None:
    """Save the model's weights, the optimizer and `extra` (tensors and plain values). Every rank calls this."""
    write_rank_record(Path(folder), rank_record(innermost(optimizer), extra))


def load_checkpoint(folder: str | os.PathLike[str], optimizer: LowRankOptimizer, *, weights_only: bool = False) -> Any:
    """Restore the model's weights and, unless `weights_only`, the optimizer. Returns `extra`. Every rank calls this."""
    return restore(Path(folder), innermost(optimizer), not weights_only, strict=True)["extra"]


def rank_record(optimizer: LowRankOptimizer, extra: Any, frozen: bool = True) -> dict[str, Any]:
    """Collective."""
    engine = optimizer.engine
    shards = engine.layout.shards if frozen else engine.shards
    weights = {shard.name: pieces.part(shard.weight_span, engine.masters.read(shard)) for shard in shards}
    return {
        "format_version": pieces.FORMAT_VERSION,
        "rank": world_rank(),
        "world_size": world_size(),
        "weights": weights,
        "shapes": {shard.name: list(shard.info.shape) for shard in shards},
        "buffers": engine.layout.buffers(),
        "groups": [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups],
        "piece": pieces.save_piece(engine, remainders=False),
        "extra": extra,
    }


def write_rank_record(folder: Path, record: dict[str, Any]) -> None:
    write_save(folder, {f"rank_{world_rank()}{SUFFIX}": {"lowrank": record}})


@torch.no_grad()
def restore(folder: Path, optimizer: LowRankOptimizer, optimizer_too: bool, strict: bool) -> dict[str, Any]:
    """Collective. Returns a rank's record. Without `strict`, weights that the checkpoint lacks keep their values."""
    layout = optimizer.engine.layout
    records = read_newest_save(folder)
    with on_every_rank():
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
            parts[shard] = [record["weights"][name] for record in records]
            pieces.require_cover(parts[shard], shard.weight_span, name)
        if strict and (unknown := shapes.keys() - {shard.name for shard in layout.shards}):
            raise LowRankError(f"The checkpoint is of a different model: this one has no {min(unknown)}.")
        if optimizer_too:
            optimizer.check_groups(records[0]["groups"])
    pieces.abandon_any_step(optimizer.engine)
    if optimizer_too:
        pieces.load_pieces(optimizer.engine, [record["piece"] for record in records])
        optimizer.load_groups(records[0]["groups"])
    for shard, saved in parts.items():
        like = torch.empty(0, dtype=saved[0]["values"].dtype, device=shard.weight().device)
        optimizer.engine.masters.write(shard, pieces.assemble(saved, shard.weight_span, like))
    for name, buffer in layout.buffers().items():
        buffer.copy_(records[0]["buffers"].get(name, buffer))
    layout.weights_changed(True)
    return records[0]
