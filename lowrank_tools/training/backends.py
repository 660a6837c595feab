"""A model set up for training on any back end, with lowrank or with the back end's stock dense AdamW."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.comm.topology import resolve_node_size
from lowrank_core.groups import GROUP_SETTINGS
from lowrank_core.settings import read_settings
from lowrank_core.storage.writing import Save

from . import adamw_saves
from .launch import rank_device

BACKENDS = ("zero0", "zero1", "zero2", "zero3", "fsdp2", "fsdp1", "ddp")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Groups = Callable[[nn.Module], Any]


@dataclass(frozen=True)
class Setup:
    backend: str
    settings: dict[str, Any] = field(default_factory=dict)
    """lowrank's. Dense AdamW takes those that it has, and `node_size` for its hybrid layouts."""
    dense: bool = False
    dtype: str = "fp32"
    accumulation: int = 1
    config: dict[str, Any] = field(default_factory=dict)
    """More of a DeepSpeed config."""
    replicate: bool = False
    """Give FSDP a 2-D mesh even when a node is one rank, where it would otherwise shard over all ranks."""
    device: str | None = None
    """For the model, if the process group does not send from there: a GPU that ranks share over Gloo."""

    @property
    def site(self) -> str | None:
        return None if self.dense else self.settings.get("site")

    @property
    def model_device(self) -> torch.device:
        return rank_device() if self.device is None else torch.device(self.device)


def has_deepspeed() -> bool:
    return importlib.util.find_spec("deepspeed") is not None


def prepare(model: nn.Module, setup: Setup, groups: Groups = nn.Module.parameters) -> "Trainee":
    """Collective. `groups` makes the parameter groups, from the model once it is sharded."""
    if not setup.backend.startswith("zero"):
        return TorchTrainee(model, setup, groups)
    if not has_deepspeed():
        raise LowRankError("DeepSpeed is not installed. Run pip install deepspeed, or pass --backend fsdp2.")
    return DeepSpeedTrainee(model, setup, groups)


def _adamw_settings(setup: Setup) -> dict[str, Any]:
    settings = read_settings(setup.settings)
    return {key: getattr(settings, key) for key in GROUP_SETTINGS}


@functools.cache
def _mesh(world: Any, device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    """One for each world and shape, because a mesh's groups keep their sockets and threads for good."""
    if len(shape) == 1:
        return DeviceMesh.from_group(world, device_type, mesh_dim_names=("shard",))
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


def _blocks(model: nn.Module) -> list[nn.Module]:
    return next((list(module) for module in model.modules() if isinstance(module, nn.ModuleList)), [])


class TorchTrainee:
    def __init__(self, model: Any, setup: Setup, groups: Groups) -> None:
        if setup.dtype == "fp16":
            raise LowRankError("fp16 needs loss scaling, which only the DeepSpeed back ends bring here. Use bf16.")
        self.setup, device = setup, setup.model_device
        low = None if setup.dtype == "fp32" else DTYPES[setup.dtype]
        node_size = resolve_node_size(setup.settings.get("node_size"))
        is_local = bool(setup.settings.get("local_steps")) and not setup.dense
        hybrid = not setup.site and (setup.replicate or is_local or 1 < node_size < world_size())
        shape = (world_size() // node_size, node_size) if hybrid else (world_size(),)
        if setup.backend != "ddp":
            mesh = _mesh(torch.distributed.group.WORLD, device.type, shape)
        if setup.backend == "fsdp2":
            policy = fsdp.MixedPrecisionPolicy(low)
            for module in (*_blocks(model), model):
                fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
        elif setup.backend == "fsdp1":
            blocks = set(_blocks(model))
            model = fsdp.FullyShardedDataParallel(
                model,
                sharding_strategy=fsdp.ShardingStrategy["HYBRID_SHARD" if hybrid else "FULL_SHARD"],
                auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module in blocks,
                mixed_precision=fsdp.MixedPrecision(low),
                device_id=device,
                device_mesh=mesh,
                use_orig_params=True,
            )
        else:
            model = nn.parallel.DistributedDataParallel(model.to(device), init_sync=setup.dense)
        self.model = model
        self._autocast = torch.autocast(device.type, low) if low and setup.backend == "ddp" else nullcontext()
        self.optimizer: Any = (
            torch.optim.AdamW(groups(model), fused=True, **_adamw_settings(setup))
            if setup.dense
            else fsdp_lowrank.wrap(model, groups(model), **setup.settings)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast:
            return self.model(*args, **kwargs)

    def backward(self, loss_of: Callable[[Any], Tensor], last: bool = True) -> Tensor:
        """One micro-batch. The step's gradient is the sum over its micro-batches."""
        with self.model.no_sync() if self.setup.backend == "ddp" and not last else nullcontext():
            loss = loss_of(self)
            loss.backward()
        return loss.detach()

    def step(self) -> None:
        if self.setup.dense and (limit := self.setup.settings.get("max_grad_norm")):
            if self.setup.backend == "fsdp1":
                self.model.clip_grad_norm_(limit)
            else:
                nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        """The whole state dict, in host memory on rank 0 at least. Collective."""
        options = StateDictOptions(full_state_dict=True, cpu_offload=self.setup.model_device.type != "cpu")
        state: dict[str, Any] = get_model_state_dict(self.model, options=options)
        return {name: value.to("cpu", copy=True) for name, value in state.items()}

    def save(self, folder: Path, extra: dict[str, Any], wait: bool = True) -> Save | None:
        if self.setup.dense:
            return adamw_saves.save_torch(folder, self.model, self.optimizer, extra, wait)
        return fsdp_lowrank.save_checkpoint(folder, self.optimizer, extra, wait=wait)

    def load(self, folder: Path) -> dict[str, Any]:
        if self.setup.dense:
            return adamw_saves.load_torch(folder, self.model, self.optimizer)
        return fsdp_lowrank.load_checkpoint(folder, self.optimizer)

    def close(self) -> None:
        if not self.setup.dense:
            self.optimizer.detach()


class DeepSpeedTrainee:
    def __init__(self, model: nn.Module, setup: Setup, groups: Groups) -> None:
        import deepspeed

        from ds_lowrank._deepspeed import avoid_compiling

        avoid_compiling()
        self.setup, config, settings = setup, copy.deepcopy(setup.config), dict(setup.settings)
        zero = config.setdefault("zero_optimization", {})
        zero["stage"] = int(setup.backend[-1])
        config |= {
            "train_batch_size": world_size() * setup.accumulation,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": setup.accumulation,
            "gradient_clipping": settings.pop("max_grad_norm", None) or 0.0,
            "optimizer": {"type": "LowRankAdam", "params": settings},
        }
        for name in ("bf16", "fp16"):
            config[name] = config.get(name, {}) | {"enabled": setup.dtype == name}
        if setup.dense:
            config["optimizer"] = {"type": "AdamW", "params": _adamw_settings(setup) | {"torch_adam": True}}
            if zero["stage"] == 3 and settings.get("node_size"):
                zero["zero_hpz_partition_size"] = settings["node_size"]
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=model, model_parameters=list(groups(model)), config=config
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def backward(self, loss_of: Callable[[Any], Tensor], last: bool = True) -> Tensor:
        loss = loss_of(self)
        self.model.backward(loss * self.setup.accumulation)
        if not last:
            self.model.step()
        return loss.detach()

    def step(self) -> None:
        self.model.step()

    def weights(self) -> dict[str, Tensor]:
        import deepspeed

        self.model.empty_partition_cache()
        weights = {}
        for name, value in self.model.module.state_dict(keep_vars=True).items():
            with deepspeed.zero.GatheredParameters([value]):
                if world_rank() == 0 or value.device.type == "cpu":
                    weights[name] = value.detach().to("cpu", copy=True)
        return weights

    def save(self, folder: Path, extra: dict[str, Any], wait: bool = True) -> Save | None:
        """Stock DeepSpeed always waits."""
        options = {} if self.setup.dense else {"wait": wait}
        save = self.model.save_checkpoint(str(folder.parent), folder.name, extra, save_latest=False, **options)
        return save if isinstance(save, Save) else None

    def load(self, folder: Path) -> dict[str, Any]:
        if self.setup.dense:
            return adamw_saves.load_deepspeed(folder, self.model)
        return self.model.load_checkpoint(folder.parent, folder.name)[1]

    def close(self) -> None:
        self.model.destroy()


Trainee = TorchTrainee | DeepSpeedTrainee
