"""Which matrices are worked on together, and in which chunk of a step's message they leave during backward."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile

from lowrank_core.links.link import CHANNELS
from lowrank_core.spans import ceil_div

from .budget import Plan
from .selection import Parameter

CHUNKS = CHANNELS
CHUNK_BYTES = 1 << 18
"""A message is cut into at most CHUNKS, of about this size or more."""
FEWEST_BATCHES = 6
"""A batch refreshes as one, so none may be a large part of the model."""
BASIS_ELEMENTS = 1 << 28
"""The most that a batch's stacked bases may have. It bounds the temporaries of a refresh."""


@dataclass
class Chunk:
    ready: float = 1.0
    """The share of the backward pass that is over when its gradients are complete."""
    batches: list[int] = field(default_factory=list)


def natural_order(parameter: Parameter) -> list[str]:
    """Layer 2 before layer 10, and the same order on every back end."""
    return [part.zfill(9) if part.isdigit() else part for part in parameter.name.split(".")]


def chunk_count(plan: Plan) -> int:
    return max(1, min(CHUNKS, int(plan.average_bytes // CHUNK_BYTES)))


def make_batches(parameters: Sequence[Parameter], plan: Plan, roles: Mapping[str, Hashable]) -> list[list[Parameter]]:
    """Matrices of one shape and role, from neighbouring layers. The same on every layout and device."""
    matrices = sorted((each for each in parameters if each.name in plan.matrices), key=natural_order)
    numel = sum(matrix.numel for matrix in matrices)
    alike: dict[Hashable, list[Parameter]] = {}
    for matrix in matrices:
        experts = plan.matrices[matrix.name].rule != "adam" and matrix.muon_shape
        alike.setdefault((plan.matrices[matrix.name], experts, roles.get(matrix.name)), []).append(matrix)
    batches = []
    for members in alike.values():
        shape = plan.matrices[members[0].name]
        most = min(
            numel // FEWEST_BATCHES // members[0].numel,
            ceil_div(len(members), chunk_count(plan)),
            BASIS_ELEMENTS // ((shape.rows + shape.columns) * shape.rank),
        )
        count = max(1, most)
        batches += [members[first : first + count] for first in range(0, len(members), count)]
    return batches


def cut(parameters: Sequence[Parameter], batches: Sequence[Sequence[Parameter]], count: int) -> list[Chunk]:
    """At most `count` chunks that leave at even intervals. Backward completes `parameters` from the last to the first.

    A matrix takes time in proportion to its size. The embeddings that come first take none.
    """
    batched = {matrix.name for batch in batches for matrix in batch}
    matrices = [parameter for parameter in parameters if parameter.name in batched]
    total = sum(matrix.numel for matrix in dropwhile(lambda matrix: matrix.embedding, matrices))
    if not total:
        return [Chunk(batches=list(range(len(batches))))]
    complete_at, done = {}, 0
    for matrix in reversed(matrices):
        done = min(total, done + matrix.numel)
        complete_at[matrix.name] = done / total
    chunks = [Chunk(ready=0.0) for _ in range(count)]
    for index, batch in enumerate(batches):
        ready = max(complete_at[matrix.name] for matrix in batch)
        nearest = chunks[max(1, round(ready * count)) - 1]
        nearest.ready = max(nearest.ready, ready)
        nearest.batches.append(index)
    return [chunk for chunk in chunks if chunk.batches]
