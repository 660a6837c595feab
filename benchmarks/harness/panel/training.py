"""One run of a contestant on a workload."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_tools.data.corpus import Corpus
from lowrank_tools.training.models import lr_factor

from .contestant import Contestant, Run
from .workload import RECIPES, SEQUENCE_LENGTH, Workload, parameter_groups

VALIDATION_WINDOWS, CURVE_WINDOWS, CURVE_POINTS = 512, 64, 10
WINDOWS_AT_ONCE = 32
"""A larger batch is accumulated, so that its activations stay in the cache."""
BALANCING = 0.01
"""The weight of the loss that spreads tokens over experts."""
DIVERGED = 99.0


@functools.cache
def _losses(workload: Workload, bf16: bool, compiled: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    """A function of the weights, so that one compilation serves every run of a model."""
    frame = workload.model(0)

    def losses(weights: dict[str, Tensor], windows: Tensor) -> tuple[Tensor, Tensor]:
        """To report, and to train on."""
        with torch.autocast("cpu", enabled=bf16):
            output = torch.func.functional_call(frame, weights, (), {"input_ids": windows[:, :-1]})
        loss = F.cross_entropy(output.logits.flatten(0, 1).float(), windows[:, 1:].flatten())
        return loss.detach(), loss + BALANCING * output.get("aux_loss", 0.0)

    has_fixed_shapes = workload.family != "mixtral"
    if compiled and has_fixed_shapes:
        return torch.compile(losses, dynamic=False, recompile_limit=64)  # type: ignore[call-overload]
    return losses


def train(run: Run, kind: type[Contestant], corpus: Corpus, compiled: bool = True) -> dict[str, Any]:
    workload, model = run.workload, run.workload.model(run.seed)
    architecture = replace(workload, text="", steps=0, batch_tokens=0, recipe="")
    losses = functools.partial(_losses(architecture, run.bf16, compiled), dict(model.named_parameters()))
    batch_size = workload.batch_tokens // SEQUENCE_LENGTH
    at_once = min(WINDOWS_AT_ONCE, batch_size)
    recipe = RECIPES[workload.recipe]
    if run.beta1 is not None:
        recipe = recipe._replace(betas=(run.beta1, recipe.betas[1]))
    groups = parameter_groups(model, recipe, run.lr, run.embedding_lr)
    contestant = kind(model, groups, run)
    rates = [(group, group["lr"]) for optimizer in contestant.optimizers for group in optimizer.param_groups]
    valid, curve = corpus.valid.take(range(min(VALIDATION_WINDOWS, corpus.valid.count))), []

    def loss_of(batch: Tensor) -> Tensor:
        """All parts but the last have had their backward pass."""
        *parts, last = batch.split(at_once)
        for part in parts:
            (losses(part)[1] / (len(parts) + 1)).backward()
        return losses(last)[1] / (len(parts) + 1)

    def validation_loss(windows: Tensor) -> float:
        loss = float(torch.stack([losses(part)[0] for part in windows.split(at_once)]).mean())
        return round(loss, 4) if math.isfinite(loss) else DIVERGED

    for step in range(workload.steps):
        for group, rate in rates:
            group["lr"] = rate * lr_factor(step, workload.steps)
        contestant.train_step(loss_of, corpus.train.take(range(step * batch_size, (step + 1) * batch_size)))
        if (step + 1) % (workload.steps // CURVE_POINTS) == 0:
            curve.append(validation_loss(valid[:CURVE_WINDOWS]))
    parameters = sum(param.numel() for param in model.parameters())
    bits = 8 * contestant.bytes_sent / workload.steps / parameters
    return {"loss": validation_loss(valid), "bits": round(bits, 4), "curve": curve, "parameters": parameters}
