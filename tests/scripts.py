"""A script's model and optimizer on any back end, for tests of what scripts do to them."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_tools.training.probe import SETTINGS, Probe, batch

WORLDS = {"plain": 2, "ddp": 4, "hybrid": 4, "flat": 2, "zero2": 2, "zero3": 4}
"""Four ranks are two nodes of two."""


def on(*kinds, quick=("zero2",)):
    """Parametrize `kind`."""
    marks = {kind: () if kind in quick else pytest.mark.slow for kind in kinds or WORLDS}
    return pytest.mark.parametrize("kind", [pytest.param(kind, marks=mark) for kind, mark in marks.items()])


@functools.cache
def mesh(*shape):
    names = {1: ("shard",), 2: ("replicate", "shard"), 3: ("replicate", "shard", "tp")}[len(shape)]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def mine(step):
    return batch(step, 24).chunk(dist.get_world_size())[dist.get_rank()]


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


class Script:
    def __init__(self, kind, module=None, **ddp):
        self.kind, self.module = kind, Probe() if module is None else module
        self.model = DistributedDataParallel(self.module, **ddp) if kind == "ddp" else self.module
        if kind in ("hybrid", "flat"):
            for each in (*self.module.blocks, self.module):
                fully_shard(each, mesh=mesh(2, 2) if kind == "hybrid" else mesh(dist.get_world_size()))

    def with_lowrank(self, params=None, **settings):
        settings = SETTINGS | {"node_size": dist.get_world_size() // 2} | settings
        params = list(self.module.parameters() if params is None else params)
        if self.kind.startswith("zero"):
            return self._with_engine("LowRankAdam", params, settings)
        self.optimizer = fsdp_lowrank.wrap(self.model, params, **settings)
        return self

    def with_adamw(self):
        settings, params = {key: SETTINGS[key] for key in ("lr", "eps", "weight_decay")}, self.module.parameters()
        if self.kind.startswith("zero"):
            return self._with_engine("AdamW", list(params), settings | {"torch_adam": True})
        self.optimizer = torch.optim.AdamW(params, **settings)
        return self

    def _with_engine(self, name, params, settings):
        import deepspeed

        from ds_lowrank._deepspeed import avoid_compiling

        avoid_compiling()
        zero = {"stage": int(self.kind[-1]), "reduce_bucket_size": 50_000}
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
        config["optimizer"] = {"type": name, "params": settings}
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=self.module, model_parameters=params, config=config
        )
        return self

    def backward(self, step):
        loss = self.model(mine(step))
        getattr(self.model, "backward", torch.Tensor.backward)(loss)
        return loss.item()

    def step(self):
        if self.kind.startswith("zero"):
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, steps):
        losses = []
        for step in steps:
            losses.append(self.backward(step))
            self.step()
        return losses

    def weights(self):
        """Whole, on every rank. Collective."""
        if self.kind == "zero3":
            import deepspeed

            self.model.empty_partition_cache()
            weights = {}
            for name, param in self.module.named_parameters():
                with deepspeed.zero.GatheredParameters(param):  # Of several, DeepSpeed 0.18 waits only for the last.
                    weights[name] = param.detach().clone()
            return weights
        whole = {name: getattr(p, "full_tensor", p.detach)() for name, p in self.module.named_parameters()}
        return {name: weight.detach().clone() for name, weight in whole.items()}
