"""Muon's direction: the momentum with all its singular values brought near 1. Options are named as in torch's Muon."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .equalize import FLOOR, equalizer, sum_of_squares

MOMENTUM = "momentum_buffer"
OPTIONS: dict[str, Any] = {
    "nesterov": True,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "ns_steps": 5,
    "adjust_lr_fn": "match_rms_adamw",
}
"""What a parameter group may set besides its momentum. The iteration is Keller Jordan's."""
ADAMW_RMS = 0.2


def with_momentum(gradient: Tensor, buffer: Tensor, momentum: float, nesterov: bool) -> Tensor:
    """Moves `buffer` in place, and returns what is to be orthogonalised. Uses up `gradient`."""
    buffer.lerp_(gradient, 1 - momentum)
    return gradient.lerp_(buffer, momentum) if nesterov else buffer


def orthogonalize(matrices: Tensor, group: Mapping[str, Any]) -> Tensor:
    """(b, m, n), by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp_min_(group["eps"])
    linear, cubic, quintic = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    return wide.mT if is_tall else wide


def even_out(directions: Tensor) -> Tensor:
    """(b, m, n), in place: rows and columns of about one size. A matrix that has them already stays as it is."""
    row_scale = equalizer(sum_of_squares(directions).float()).mul_(1 + FLOOR)
    column_scale = equalizer(sum_of_squares(directions.mT).float())
    return directions.mul_(row_scale[..., None]).mul_(column_scale[:, None])


def step_size(shape: tuple[int, int], group: Mapping[str, Any]) -> float:
    rows, columns = shape
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return float(group["lr"]) * ADAMW_RMS * max(rows, columns) ** 0.5
    return float(group["lr"]) * max(1, rows / columns) ** 0.5
