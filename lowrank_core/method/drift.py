"""Longer steps along the strong directions of a core, for as long as the gradient keeps pointing one way.

Adam gives all entries of a core the same step. But a gradient that lies in few directions fills few entries, so it gets
a fraction of the step that AdamW, entry by entry of the whole matrix, would give it. That is what a head meets while it
learns the frequencies of tokens, and a pretrained model at the start of fine-tuning.
"""

import torch
from torch import Tensor

FULL_DRIFT_COSINE = 1 / 3
TINY = 1e-30


def drift(cores: Tensor, exp_avg: Tensor) -> Tensor:
    """(b, 1, 1), from 0 to 1: how well cores (b, r, r) agree with the momentum before them. 0 once they oscillate."""
    lengths = [torch.linalg.vector_norm(each, dim=(1, 2), keepdim=True).clamp_min_(TINY) for each in (cores, exp_avg)]
    cosine = (cores / lengths[0]).mul_(exp_avg).sum((1, 2), keepdim=True).div_(lengths[1])
    return cosine.div_(FULL_DRIFT_COSINE).clamp_(0, 1)


def lengthen(direction: Tensor, exp_avg_sq: Tensor, drift: Tensor) -> Tensor:
    """In place. At a drift of 1, an entry above the mean second moment is divided by that mean, and not by its own."""
    strength = (exp_avg_sq / exp_avg_sq.mean((1, 2), keepdim=True).clamp_min_(TINY)).sqrt_()
    return direction.addcmul_(direction, strength.sub_(1).clamp_min_(0).mul_(drift))
