"""A workload of the panel, trained in fp32 by real ranks over a real link, with the time of each step."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_tools.training.models import lr_factor, next_token_loss

from .panel.contestant import Run
from .panel.training import VALIDATION_WINDOWS
from .panel.workload import RECIPES, SEQUENCE_LENGTH, parameter_groups

FORWARD = 1 / 3
"""Its share of a pass."""


class Trained(NamedTuple):
    loss: float
    seconds: list[float]
    """Of each step."""
    budgets: dict[int, float]


def train(run: Run, novels: Path, padding: float = 0.0, before_step: Callable[[int], None] | None = None) -> Trained:
    """Collective. The contestant is "lowrank", "dense" with a 16-bit all-reduce, or "limit" with no communication.

    A pass sleeps for `padding` seconds, as if a larger model were computed on a device.
    """
    workload, seconds = run.workload, []
    model, corpus = workload.model(run.seed), workload.corpus(novels, run.seed)
    _pad(model, padding)
    wrapped, optimizer = _set_up(model, run)
    rates, batch_size = [group["lr"] for group in optimizer.param_groups], workload.batch_tokens // SEQUENCE_LENGTH
    for step in range(workload.steps):
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate * lr_factor(step, workload.steps)
        windows = corpus.train.take(range(step * batch_size, (step + 1) * batch_size))
        if before_step is not None:
            before_step(step)
        began = time.perf_counter()
        next_token_loss(wrapped, windows.chunk(dist.get_world_size())[dist.get_rank()]).backward()
        if run.contestant != "lowrank":
            nn.utils.clip_grad_norm_(model.parameters(), RECIPES[workload.recipe].max_grad_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    if run.contestant == "lowrank":
        optimizer.detach()
    with torch.no_grad():
        valid = corpus.valid.take(range(VALIDATION_WINDOWS)).chunk(dist.get_world_size())[dist.get_rank()]
        loss = next_token_loss(model, valid) / dist.get_world_size()
    dist.all_reduce(loss)
    return Trained(float(loss), seconds, optimizer.stats.budgets if run.contestant == "lowrank" else {})


def _set_up(model: nn.Module, run: Run) -> tuple[nn.Module, Any]:
    recipe = RECIPES[run.workload.recipe]
    recipe = recipe._replace(betas=(run.beta1 or recipe.betas[0], recipe.betas[1]))
    groups = parameter_groups(model, recipe, run.lr, run.embedding_lr)
    if run.contestant == "lowrank":
        return model, fsdp_lowrank.wrap(model, groups, max_grad_norm=recipe.max_grad_norm, **json.loads(run.settings))
    ddp = DistributedDataParallel(model, init_sync=False)
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    ddp.require_backward_grad_sync = run.contestant == "dense"
    return ddp, torch.optim.AdamW(groups, fused=True)


def _pad(model: nn.Module, seconds: float) -> None:
    matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    model.register_forward_hook(lambda *arguments: time.sleep(FORWARD * seconds))
    for matrix in matrices if seconds else ():
        share = (1 - FORWARD) * seconds * matrix.numel() / sum(map(Tensor.numel, matrices))
        matrix.register_hook(lambda gradient, share=share: time.sleep(share))
