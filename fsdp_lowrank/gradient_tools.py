"""torch's clipping, unscaling and zeroing work on `.grad`. For lowrank's parameters they are sent to its optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core import LowRankError, watch
from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.stats import innermost

from . import _huggingface, _torch
from .fsdp2 import as_stock_norm


def redirect() -> None:
    if LIBRARY_PATCHES.is_first("tools for gradients"):
        _torch.redirect_clipping(_clip, _refuse_clipping_by_value)
        _torch.redirect_unscaling(_unscale)
        LIBRARY_PATCHES.around(nn.Module, "zero_grad")(_zero_grad)
        LIBRARY_PATCHES.around(torch.optim.Optimizer, "zero_grad")(_zero_grad_of_a_wrapper)
    _huggingface.redirect(_clip)


def _clip(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor | None:
    given = {param for param in parameters if param.requires_grad}
    for optimizer in watch.ATTACHED:
        if hasattr(optimizer, "clip_grad_norm_") and given & optimizer.trained.keys():
            if given != optimizer.trained.keys():
                raise LowRankError(
                    "clip_grad_norm_ was given other parameters than lowrank's optimizer has, and only the norm of all "
                    "of those is known. Pass exactly those, or call optimizer.clip_grad_norm_(max_norm)."
                )
            first = next(param for param in parameters if param.requires_grad)
            return as_stock_norm(optimizer.clip_grad_norm_(max_norm, norm_type), first)
    return None


def _refuse_clipping_by_value(parameters: list[Tensor]) -> None:
    if watch.training(parameters):
        raise LowRankError(
            "clip_grad_value_ needs each element of the averaged gradient, and lowrank never forms that. Clip by the "
            "norm instead, with clip_grad_norm_."
        )


def _unscale(optimizer: torch.optim.Optimizer, inverse_scale: Tensor) -> bool | None:
    if innermost(optimizer) not in watch.ATTACHED or not hasattr(innermost(optimizer), "unscale"):
        return None
    layer: Any = optimizer
    while not hasattr(layer, "unscale"):
        layer = layer.optimizer
    return layer.unscale(float(inverse_scale))


def _zero_grad_of_a_wrapper(stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning's inherits the method of the class that the optimizer in it had at first."""
    stock(optimizer, *args, **kwargs)
    if hasattr(optimizer, "optimizer") and innermost(optimizer) in watch.ATTACHED:
        optimizer.optimizer.zero_grad()


def _zero_grad(stock: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    stock(module, *args, **kwargs)
    params = set(module.parameters())
    for optimizer in watch.training(params):
        engine = optimizer.engine
        if not hasattr(optimizer, "clip_grad_norm_"):  # DeepSpeed's engine decides what zero_grad means.
            continue
        with_gradient = {shard.param for shard in engine.shards if shard.name in engine.arrivals}
        if all(shard.param in params for shard in engine.shards):
            optimizer.zero_grad()
        elif with_gradient & params:
            raise LowRankError(
                f"zero_grad() was called on a part of the model ({type(module).__name__}), and lowrank can drop only "
                "all gradients of a step. Call it on the whole model, or freeze that part before the forward pass."
            )
