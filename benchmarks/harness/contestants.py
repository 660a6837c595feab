"""Who runs in the speed benchmark."""

from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from lowrank_tools.training.backends import Setup

from . import job

LIMIT, OURS, POWER_SGD = "no communication", ("lowrank, DeepSpeed", "lowrank, FSDP2"), "DDP, PowerSGD"
WITH_ADAM = "lowrank, the rule `adam`"


class NoCommunication(job.Job):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trainee.model.register_comm_hook(None, debugging_hooks.noop_hook)
        self.trainee.model.require_backward_grad_sync = False


class SixteenBits(job.Job):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trainee.model.register_comm_hook(None, default_hooks.fp16_compress_hook)


class PowerSGD(job.Job):
    """At the rank that saves as much as lowrank does. On Gloo the hook works only with a single bucket."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trainee.model = DistributedDataParallel(self.trainee.model.module, bucket_cap_mb=4096, init_sync=False)
        shapes = [param.shape for param in self.trainee.model.parameters() if param.ndim == 2]
        rank = max(1, sum(map(torch.Size.numel, shapes)) // (30 * sum(map(sum, shapes))))
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        self.trainee.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


CLIP = {"max_grad_norm": 1.0}
CONTESTANTS: dict[str, tuple[type[job.Job], Setup]] = {
    LIMIT: (NoCommunication, Setup("ddp", CLIP, dense=True)),
    OURS[0]: (job.Job, Setup("zero2", CLIP)),
    OURS[1]: (job.Job, Setup("fsdp2", CLIP, replicate=True)),
    WITH_ADAM: (job.Job, Setup("zero2", CLIP | {"rule": "adam"})),
    POWER_SGD: (PowerSGD, Setup("ddp", CLIP, dense=True)),
    "DDP, 16-bit hook": (SixteenBits, Setup("ddp", CLIP, dense=True)),
    "stock DDP": (job.Job, Setup("ddp", CLIP, dense=True)),
    "stock HSDP": (job.Job, Setup("fsdp2", CLIP, dense=True, replicate=True)),
    "stock ZeRO-2": (job.Job, Setup("zero2", CLIP, dense=True)),
}
