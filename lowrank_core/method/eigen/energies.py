"""The running mean squares of a frame's rows and columns. An entry's variance is its row's times its column's.

They decide which entries are sent, so every node must have the same bits on any device. They change only by values
that all nodes were sent, through operations that IEEE 754 rounds in one way, and through sums of integers.
"""

import math

import torch
from torch import Tensor

FIRST_GUESS = 2.0**-20
"""The rows' energy before any has been measured. The columns' energies have a mean of 1."""
LOWEST, HIGHEST = 2.0**-60, 2.0**60
FLOOR, TOKEN_FLOOR = 2.0**-10, 2.0**-3
"""No energy is less than this share of the mean.

A token that has long been absent may come at any step. Far above its energy, it would drown the others in its block.
"""
MEMORY = 25
"""The steps that an energy averages."""
LARGEST_RISE, LARGEST_FALL = 14, 0.9
"""These bound one measurement, relative to the energy, so that four bits can carry it."""
BITS, FIRST_BITS = 4, 16
SILENCE = -2
"""A node that has had no gradient at all sends this for the rows. No measurement gives less than -1."""


def changes(measured: Tensor, energy: Tensor, is_first: bool, keeps_level: bool) -> Tensor:
    """Return what a node sends for its mean squares (b, m). With `keeps_level`, only their proportions count."""
    ratios = measured / energy
    if keeps_level:
        ratios = ratios.div_(ratios.mean(1, keepdim=True)).nan_to_num_(1.0)
    return ratios if is_first else ratios.sub_(1).clamp_max_(LARGEST_RISE)


def first_factors(mean_ratios: Tensor, correction: float) -> Tensor:
    """The gradients should have been multiplied by `correction`. A slab that has had none keeps its first guess."""
    # Devices may differ in the last bit of the norm that the correction comes from. A power of two leaves that out.
    level = 4.0 ** round(math.log2(max(correction, LOWEST)))
    return torch.where(mean_ratios.any(1, keepdim=True), mean_ratios * level, 1.0)


def later_factors(mean_changes: Tensor, steps_measured: int, step: int) -> Tensor:
    weight = min(1.0, steps_measured / min(MEMORY, step / 2))
    return mean_changes.clamp_min(-LARGEST_FALL).mul_(weight).add_(1)


def rescale(energy: Tensor, factors: Tensor, keeps_level: bool, floor: float = FLOOR) -> None:
    """In place."""
    mean = exact_mean(energy.mul_(factors).clamp_(LOWEST, HIGHEST))
    energy.clamp_min_(mean * floor)
    if keeps_level:
        energy.div_(mean)


def exact_mean(energy: Tensor) -> Tensor:
    """Return (b, 1). A sum of floats would depend on the device's order of adding."""
    largest = energy.amax(1, keepdim=True)
    total = (energy / largest).mul_(2.0**32).long().sum(1, keepdim=True)
    return total.to(energy.dtype).mul_(2.0**-32 / energy.shape[1]).mul_(largest)
