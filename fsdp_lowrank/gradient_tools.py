"""torch's clipping and unscaling go by the averaged gradient, which is in no `.grad`, so they ask the optimizer.

Every rank then scales `.grad` alike, so what has been sent during backward stays valid.
"""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grad_norm_, get_total_norm

from lowrank_core import watch
from lowrank_core._torch import local_part, scale_each
from lowrank_core.comm.collectives import all_gather
from lowrank_core.method.clipping import clip_factor
from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.stats import innermost

from . import _huggingface, _torch


def redirect() -> None:
    if LIBRARY_PATCHES.is_first("tools for gradients"):
        _torch.around_clipping(_clip_by_norm, _clip_with_norm)
        _torch.redirect_unscaling(_unscale)
    if (titan := sys.modules.get("torchtitan.distributed.utils")) and LIBRARY_PATCHES.is_first(titan):
        LIBRARY_PATCHES.around(titan, "clip_grad_norm_")(_clip_in_torchtitan)
    _huggingface.redirect()


def _clip_by_norm(
    stock: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Given only some of an optimizer's parameters, or another norm, each rank clips the gradient that it has."""
    params = _as_list(parameters)
    optimizers = _optimizers_within(params) if float(norm_type) == 2 else []
    if not optimizers:
        return stock(params, max_norm, norm_type, error_if_nonfinite, foreach)
    ours = set().union(*(optimizer.trained for optimizer in optimizers))
    others = [param.grad for param in params if param not in ours and param.grad is not None]
    if len(optimizers) == 1 and not others and optimizers[0].stages is None:
        norm = optimizers[0].clip_grad_norm_(max_norm)
    else:
        norm = _clip_together(params, optimizers, others, max_norm)
    if error_if_nonfinite:
        get_total_norm(norm, error_if_nonfinite=True)  # For torch's own error.
    return _as_stock_norm(norm, next(param for param in params if param in ours))


def _clip_together(params: list[Tensor], optimizers: list[Any], others: list[Tensor], max_norm: float) -> Tensor:
    """Clip by one norm: of several optimizers, of the `others`' gradients, and of a pipeline's other stages."""
    norms = [optimizer.clip_grad_norm_(math.inf) for optimizer in optimizers]
    norms += [_whole(get_total_norm([gradient])).to(norms[0]) for gradient in others]
    norm = torch.linalg.vector_norm(all_gather(torch.stack(norms).norm(), optimizers[0].stages))
    gradients = [local_part(param.grad) for param in params if param.grad is not None]
    scale_each(gradients, clip_factor(float(norm), float(max_norm)))
    return norm


def _clip_with_norm(
    stock: Callable[..., None], parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any
) -> None:
    """If the caller has taken the 2-norm of what is in `.grad`, the averaged gradient's takes its place."""
    params = _as_list(parameters)
    gradients, optimizers = [param.grad for param in params if param.grad is not None], _optimizers_within(params)
    if len(optimizers) == 1 and {param for param in params if param.grad is not None} <= optimizers[0].trained:
        given, own = float(_whole(total_norm)), _norm_across_meshes(gradients)
        if not math.isfinite(given) or math.isclose(given, own, rel_tol=1e-2):
            local_part(total_norm).copy_(optimizers[0].clip_grad_norm_(max_norm))
            return
    stock(params, max_norm, total_norm, *args, **kwargs)


def _clip_in_torchtitan(
    stock: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: Any = None,
    ep_enabled: bool = False,
) -> Tensor:
    """With expert or pipeline parallelism, it would give torch's function only a part of the model at a time."""
    params = _as_list(parameters)
    if (ep_enabled or pp_mesh is not None) and float(norm_type) == 2 and _optimizers_within(params):
        return _whole(clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite, foreach))
    return stock(params, max_norm, norm_type, error_if_nonfinite, foreach, pp_mesh, ep_enabled)


def _norm_across_meshes(gradients: list[Tensor]) -> float:
    """Experts lie on a mesh of their own, and torch takes a norm on one mesh only."""
    by_mesh: dict[Any, list[Tensor]] = {}
    for gradient in gradients:
        by_mesh.setdefault(getattr(gradient, "device_mesh", None), []).append(gradient)
    return math.hypot(*(float(_whole(get_total_norm(some))) for some in by_mesh.values()))


def _as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _optimizers_within(params: list[Tensor]) -> list[Any]:
    given = set(params)
    return [each for each in watch.training(params) if hasattr(each, "clip_grad_norm_") and each.trained <= given]


def _whole(norm: Tensor) -> Tensor:
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


class _PrintableNorm(DTensor):
    """Scripts print the norm with a format such as `.3f`, which only a plain tensor would take."""

    __slots__ = ()

    def __format__(self, specification: str) -> str:
        return format(self.to_local(), specification)


def _as_stock_norm(norm: Tensor, param: Tensor) -> Tensor:
    """Stock `clip_grad_norm_` gives a DTensor for parameters that are."""
    if not isinstance(param, DTensor):
        return norm
    replicated = DTensor.from_local(norm, param.device_mesh, [Replicate()] * param.device_mesh.ndim, run_check=False)
    replicated.__class__ = _PrintableNorm
    return replicated


def _unscale(optimizer: torch.optim.Optimizer, inverse_scale: Tensor) -> bool | None:
    ours = innermost(optimizer)
    if ours not in watch.ATTACHED or not hasattr(ours, "unscale"):
        return None
    return ours.unscale(optimizer, float(inverse_scale))
