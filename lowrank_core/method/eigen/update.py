"""From what has arrived to the direction of a step: momentum, whitening, and the size of the step."""

import torch
from torch import Tensor

from lowrank_core.method.equalize import sum_of_squares

from .tiles import along_bands, by_band

DELAY = 0.75
"""Waiting and momentum together delay a gradient by this share of what AdamW's momentum would."""
LEAST_DELAY = 0.3
NESTEROV = 1.6
WHITENING, TOKEN_WHITENING = 0.58, 0.54
"""The momentum is divided by this power of its variance."""
ROW_MEMORY, ROW_FLOOR = 20, 0.01
PEAK_DECAY, FADES_BELOW = 0.98, 0.25
TINY = 1e-30


def look_ahead(momentum: Tensor, arrived: Tensor, mean_waits: Tensor, beta1: float, step: int) -> Tensor:
    """Move the momentum in place, and return Nesterov's in the place of `arrived`. A longer wait gets less momentum."""
    whole_delay = DELAY * beta1 / (1 - beta1)
    delays = (whole_delay - mean_waits).clamp_(LEAST_DELAY, max(LEAST_DELAY, step - 1))
    weights, dtype = delays.add_(1).reciprocal_(), momentum.dtype
    by_band(momentum).lerp_(by_band(arrived), along_bands(weights.to(dtype)))
    by_band(arrived).lerp_(by_band(momentum), along_bands((1 - NESTEROV * weights).clamp_min_(0).to(dtype)))
    return arrived


def whitener(energy: Tensor, power: float) -> Tensor:
    """Return (b, m). Only the energies' proportions count, so that a direction keeps the gradient's unit."""
    return (energy / energy.mean(1, keepdim=True)).pow_(-power)


def even_out_tokens(direction: Tensor, row_squares: Tensor, step: int) -> None:
    """In place. A token that is seen after a long time is far above its energy, and would take the whole step."""
    row_squares.lerp_(sum_of_squares(direction).to(row_squares.dtype), 1 / min(step, ROW_MEMORY))
    shares = row_squares / row_squares.mean(1, keepdim=True).clamp_min_(TINY)
    direction.mul_(shares.add_(ROW_FLOOR).rsqrt_().to(direction.dtype)[..., None])


def normalizer(direction: Tensor, entries: Tensor, peak: Tensor, eps: float) -> Tensor:
    """Return (b, 1, 1): the factor that gives so many `entries` an RMS of 1. It moves `peak` in place.

    The step fades once the gradient is far below its recent peak, or below `eps`, as AdamW's does.
    """
    rms = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True, dtype=peak.dtype).div_(entries**0.5)
    peak.mul_(PEAK_DECAY).clamp_min_(rms)
    return rms.clamp_min_(FADES_BELOW * peak).add_(eps).reciprocal_()
