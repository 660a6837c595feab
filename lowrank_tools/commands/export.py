"""`lowrank export`."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from lowrank_core import LowRankError
from lowrank_core.sites.store import Missing
from lowrank_tools import units
from lowrank_tools.stored_run import StoredWeights, add_store, open_run
from lowrank_tools.training.backends import DTYPES

METADATA = {"format": "pt"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("folder", type=Path, help="for the files; it may already hold a config and a tokenizer")
    parser.add_argument("--dtype", choices=DTYPES, help="default: that of the shared weights, which is fp32")
    parser.add_argument("--shard-size", default="5GB", help="about the most in one file (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    shard_bytes = units.read_size(args.shard_size)
    if taken := sorted(args.folder.glob("model*.safetensors*")):
        raise LowRankError(f"{taken[0]} exists already. Name another folder, or remove the weights in this one.")
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as draft:
        try:
            step, frozen = asyncio.run(_export(args.store, Path(draft), DTYPES.get(args.dtype), shard_bytes))
        except Missing as error:
            raise LowRankError(f"The run has replaced {error} while it was being read. Export again.") from None
        for file in sorted(Path(draft).iterdir()):
            file.rename(args.folder / file.name)
    without = f" The {frozen} frozen tensors are not in the store." if frozen else ""
    print(f"Wrote the shared weights of step {step:,} to {args.folder}.{without}")


async def _export(url: str, folder: Path, dtype: torch.dtype | None, shard_bytes: float) -> tuple[int, int]:
    """Return the step, and how many tensors are frozen. The names of the files are those that transformers reads."""
    store, run = await open_run(url)
    weights = await StoredWeights.at_head(store, run)
    shard: dict[str, Tensor] = safetensors.torch.load(await store.require(weights.head.buffers))
    file_of, files = dict[str, int](), 0

    def write_shard() -> None:
        nonlocal files
        safetensors.torch.save_file(shard, folder / str(files), METADATA)
        file_of.update(dict.fromkeys(shard, files))
        shard.clear()
        files += 1

    total = sum(tensor.nbytes for tensor in shard.values())
    async for name, tensor in weights.tensors():
        tensor = tensor.to(dtype or tensor.dtype)
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > shard_bytes:
            write_shard()
        shard[name], total = tensor, total + tensor.nbytes
    write_shard()
    names = [f"model-{number + 1:05}-of-{files:05}.safetensors" for number in range(files)]
    for number, name in enumerate(names if files > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / name)
    if files > 1:
        index = {"metadata": {"total_size": total}, "weight_map": {key: names[at] for key, at in file_of.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return weights.head.step, len(run.frozen)
