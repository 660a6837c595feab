"""Takes the bases and moments of matrices to another rank, when the budget changes. A leading `b` counts matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .refresh import orthonormalize


def resize_basis(basis: Tensor, noise: Tensor) -> Tensor:
    """Return the basis (b, m, r) with as many columns as `noise` has.

    Subspace iteration sorts the columns by strength, so the last are dropped. New ones are random until a refresh.
    """
    old_rank, rank = basis.shape[2], noise.shape[2]
    if rank <= old_rank:
        return basis[..., :rank]
    completed = orthonormalize(torch.cat([basis, noise[..., old_rank:]], 2))
    return torch.cat([basis, completed[..., old_rank:]], 2)


def resize_first_moment(exp_avg: Tensor, rank: int) -> Tensor:
    more = rank - exp_avg.shape[2]
    return F.pad(exp_avg, (0, more, 0, more))


def resize_second_moment(exp_avg_sq: Tensor, rank: int) -> Tensor:
    """New directions begin like the weakest old ones. From zero, their first steps would be too long."""
    old = torch.arange(rank, device=exp_avg_sq.device).clamp_max_(exp_avg_sq.shape[2] - 1)
    return exp_avg_sq[:, old][:, :, old]
