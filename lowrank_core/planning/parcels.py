"""How a step's message is cut into parcels that leave during backward. Pure arithmetic on shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile

from lowrank_core.spans import ceil_div

from .budget import Plan
from .selection import Parameter

PARCELS = 4
PARCEL_BYTES = 1 << 18
"""A message is cut into at most PARCELS, of about this size or more."""


@dataclass
class Parcel:
    ready: float = 1.0
    """The share of the backward pass that is over when its gradients are complete."""
    matrices: list[str] = field(default_factory=list)


def cut(parameters: Sequence[Parameter], plan: Plan) -> list[Parcel]:
    """Parcels that leave at even intervals. Backward completes `parameters` from the last to the first.

    A matrix takes time in proportion to its size. The embeddings that come first take none.
    """
    matrices = [parameter for parameter in parameters if parameter.name in plan.matrices]
    total = sum(matrix.numel for matrix in dropwhile(lambda matrix: matrix.embedding, matrices))
    count = min(PARCELS, int(plan.average_bytes // PARCEL_BYTES))
    if count < 2 or not total:
        return [Parcel(matrices=[matrix.name for matrix in matrices])]
    parcels, done = [Parcel() for _ in range(count)], 0
    for matrix in reversed(matrices):
        done = min(total, done + matrix.numel)
        parcel = parcels[ceil_div(done * count, total) - 1]
        parcel.ready = done / total
        parcel.matrices.append(matrix.name)
    return [parcel for parcel in parcels if parcel.matrices]
