"""Checkpoints of the AdamW baseline. They load on the layout that saved them, and nothing in them is unpickled."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.storage.checkpoint import write_rank_record
from lowrank_core.storage.files import UnusableSave, read_file, verify_checksum
from lowrank_core.storage.folders import find_newest_save, share_out
from lowrank_core.storage.pieces import FORMAT_VERSION
from lowrank_core.storage.writing import Save


def save_torch(folder: Path, model: nn.Module, adamw: torch.optim.Optimizer, extra: Any, wait: bool) -> Save:
    """Collective."""
    params = _parameters(model)
    record = {"format_version": FORMAT_VERSION, "rank": world_rank(), "world_size": world_size(), "extra": extra}
    record["weights"] = {name: _local(tensor) for name, tensor in (*params.items(), *model.named_buffers())}
    record["adamw"] = {
        name: {key: _local(value) for key, value in adamw.state.get(param, {}).items()}
        for name, param in params.items()
    }
    return write_rank_record(folder, record, wait)


@torch.no_grad()
def load_torch(folder: Path, model: nn.Module, adamw: torch.optim.Optimizer) -> Any:
    """Collective."""
    params, seen = _parameters(model), find_newest_save(folder)[world_rank()]
    tensors = params | dict(model.named_buffers())
    with on_every_rank():
        own = next((label.name for label in seen if label.rank == world_rank()), None)
        record = read_file(folder / own)["lowrank"] if own else {"weights": {}}
        shapes = {name: weight.shape for name, weight in record["weights"].items()}
        if "adamw" not in record or shapes != {name: _local(tensor).shape for name, tensor in tensors.items()}:
            raise UnusableSave(
                f"{folder} lacks AdamW's state of this model for rank {world_rank()}. Use the model and the machines "
                "that saved it, or another --output."
            )
    for name, tensor in tensors.items():
        _local(tensor).copy_(record["weights"][name])
    for name, param in params.items():
        for key, saved in record["adamw"][name].items():
            adamw.state[param][key] = torch.zeros((), device=param.device) if key == "step" else torch.zeros_like(param)
            _local(adamw.state[param][key]).copy_(saved)
    return record["extra"]


def load_deepspeed(folder: Path, engine: Any) -> Any:
    """Collective. The files are stock DeepSpeed's, which needs a disk that all nodes share."""
    from ds_lowrank._deepspeed import loading_weights_only

    files = sorted(folder.glob("*_states.pt"))
    with on_every_rank():
        if not any(file.name.endswith("model_states.pt") for file in files):
            raise UnusableSave(f"{folder} lacks DeepSpeed's files. Put --output on a disk that all nodes share.")
    with loading_weights_only():
        share_out(files, _check)
        return engine.load_checkpoint(str(folder.parent), folder.name)[1]


def _check(path: Path) -> None:
    verify_checksum(path)
    read_file(path)


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # An evaluation leaves the root's weights gathered.
    return dict(model.named_parameters())


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
