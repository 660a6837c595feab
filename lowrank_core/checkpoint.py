"""Checkpoints as a folder with one file a rank, which any back end and any number of ranks can load."""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from . import state
from .collectives import gather_json, world_rank, world_size
from .errors import LowRankError, on_every_rank, require_agreement
from .optimizer import LowRankOptimizer

SUFFIX = "_optim_states.pt"
"""DeepSpeed's zero_to_fp32.py looks for this."""


def save_checkpoint(folder: str | os.PathLike[str], optimizer: LowRankOptimizer, extra: Any = None) -> None:
    """Save the model's weights, the optimizer and `extra` (tensors and plain values). Every rank calls this."""
    write_rank_record(Path(folder), rank_record(optimizer, extra))


def load_checkpoint(folder: str | os.PathLike[str], optimizer: LowRankOptimizer, *, weights_only: bool = False) -> Any:
    """Restore the model's weights and, unless `weights_only`, the optimizer. Returns `extra`. Every rank calls this."""
    return restore(Path(folder), optimizer, not weights_only, strict=True)["extra"]


def rank_record(optimizer: LowRankOptimizer, extra: Any, frozen: bool = True) -> dict[str, Any]:
    """Collective."""
    engine = optimizer.engine
    shards = engine.layout.shards if frozen else engine.shards
    # The copy cuts a shard loose from the larger storage that torch.save would otherwise write whole.
    weights = {s.info.name: state.part(s.weight_span, s.master().to("cpu", copy=True)) for s in shards}
    return {
        "format_version": state.FORMAT_VERSION,
        "save_id": gather_json(time.time_ns())[0],
        "rank": world_rank(),
        "world_size": world_size(),
        "weights": weights,
        "shapes": {shard.info.name: list(shard.info.shape) for shard in shards},
        "buffers": engine.layout.buffers(),
        "groups": [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups],
        "piece": state.save_piece(engine, remainders=False),
        "extra": extra,
    }


def write_rank_record(folder: Path, record: dict[str, Any]) -> None:
    write_files(folder, {f"rank_{world_rank()}{SUFFIX}": {"lowrank": record}})


def write_files(folder: Path, files: dict[str, Any]) -> None:
    """Collective. No file takes its name until every rank has written all of its own, so a failure spoils nothing."""
    partial = {name: folder / f".{name}.{world_rank()}.partial" for name in files}
    try:
        with on_every_rank():
            for name, content in files.items():
                write_durably(partial[name], lambda file, content=content: torch.save(content, file))  # type: ignore[misc]
        with on_every_rank():
            for name, path in partial.items():
                path.replace(folder / name)
    finally:
        for path in partial.values():
            with suppress(OSError):
                path.unlink()


def write_durably(path: Path, write: Callable[[Any], object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        raise LowRankError(
            f"Saving in {path.parent} failed ({error.__context__ or error}). Free some space on the disk, or save "
            "elsewhere. Earlier checkpoints are untouched."
        ) from error


def read_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise LowRankError(
            f"{path} holds Python objects, which lowrank does not unpickle. If they are yours, allow their classes "
            "with torch.serialization.add_safe_globals. "
            f"({str(error).partition('WeightsUnpickler error:')[2].strip()[:200]})"
        ) from None
    except (OSError, RuntimeError, EOFError, ValueError):
        raise LowRankError(f"{path} is truncated or damaged. Copy it again, or load an earlier checkpoint.") from None


def _read_records(folder: Path) -> list[dict[str, Any]]:
    paths = sorted(folder.glob(f"*{SUFFIX}"))
    records = [saved["lowrank"] for saved in map(read_file, paths) if "lowrank" in saved]
    if not records:
        raise LowRankError(f"{folder} holds no lowrank checkpoint. Name the folder that one was saved to.")
    for record in records:
        state.check_version(record)
    # Files left by an earlier save into the same folder are not part of this one.
    newest = max(record["save_id"] for record in records)
    records = [record for record in records if record["save_id"] == newest]
    return sorted(records, key=lambda record: record["rank"] != world_rank())


@torch.no_grad()
def restore(folder: Path, optimizer: LowRankOptimizer, optimizer_too: bool, strict: bool) -> dict[str, Any]:
    """Collective. Returns a rank's record. Without `strict`, weights that the checkpoint lacks keep their values."""
    layout = optimizer.engine.layout
    with on_every_rank():
        records = _read_records(folder)
        shapes, parts = records[0]["shapes"], {}
        for shard in layout.shards:
            name, shape = shard.info.name, list(shard.info.shape)
            if name not in shapes and not strict:
                continue
            if shapes.get(name) != shape:
                raise LowRankError(
                    f"The checkpoint is of a different model: {name} is {shapes.get(name, 'missing')} there, and "
                    f"{shape} here. Build the model as it was when it was saved."
                )
            parts[shard] = [record["weights"][name] for record in records]
            state.require_cover(parts[shard], shard.weight_span, name)
        if strict and (unknown := shapes.keys() - {shard.info.name for shard in layout.shards}):
            raise LowRankError(f"The checkpoint is of a different model: this one has no {min(unknown)}.")
        if optimizer_too:
            optimizer.check_groups(records[0]["groups"])
    require_agreement({"which save the checkpoint is from": records[0]["save_id"]}, state.SAME_CHECKPOINT)
    if optimizer_too:
        state.load_pieces(optimizer.engine, [record["piece"] for record in records])
        optimizer.load_groups(records[0]["groups"])
    for shard, saved in parts.items():
        like = torch.empty(0, dtype=saved[0]["values"].dtype, device=shard.weight().device)
        shard.store(state.assemble(saved, shard.weight_span, like))
    for name, buffer in layout.buffers().items():
        buffer.copy_(records[0]["buffers"].get(name, buffer))
    layout.weights_changed(True)
    return records[0]
