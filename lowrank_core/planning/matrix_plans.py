"""What one matrix sends under each kind of compression, and the bytes that this takes."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from lowrank_core.codecs.codec import Codec
from lowrank_core.method.eigen import energies
from lowrank_core.method.eigen.slab import ROUNDED_FIELDS, Slab
from lowrank_core.method.eigen.tiles import SIDE
from lowrank_core.method.projection import LEFT, RIGHT

STEP_RMS, EMBEDDING_STEP_RMS = 0.83, 0.37
"""The size of the eigen rule's step, as a multiple of the rate times `scale`, or times `embedding_scale`.

The smaller is for a head, which bears less. An input embedding that is not the head too gets the larger.
"""
OVERSAMPLING = 5
"""The published recipe's sketches have this many more columns than the rank."""


@dataclass(frozen=True)
class MatrixPlan:
    """For a matrix whose bases are refreshed in turn, each by a sketch that takes the place of the step's core."""

    rows: int
    columns: int
    rank: int
    refresh_every: float
    adaptive: bool
    scale: float
    bits: int
    codec: Codec
    rule: str
    slabs: int
    """The number of parts, each with an owner, that it is cut into."""

    @property
    def numel(self) -> int:
        return self.rows * self.columns

    @property
    def core_bytes(self) -> int:
        return self.codec.size(self.rank**2, self.bits)

    @property
    def sketch_width(self) -> int:
        return self.rank

    @property
    def sketch_bytes(self) -> tuple[int, int]:
        """For the left basis and for the right."""
        left, right = self.rows * self.sketch_width, self.columns * self.sketch_width
        return self.codec.size(left, self.bits), self.codec.size(right, self.bits)

    @property
    def peak_bytes(self) -> int:
        return max(self.sketch_bytes)

    @cached_property
    def average_bytes(self) -> float:
        return self.core_bytes + (sum(self.sketch_bytes) - 2 * self.core_bytes) / self.refresh_every

    @property
    def step_scale(self) -> float:
        """A core has r*r entries to spread over m*n: this gives each weight a step of the size that AdamW's has."""
        return self.scale * self.numel**0.5 / self.rank


class PublishedPlan(MatrixPlan):
    """For the published recipe, whose refresh sends both sketches twice, besides the core."""

    @property
    def sketch_width(self) -> int:
        return min(self.rank + OVERSAMPLING, self.rows, self.columns)

    @property
    def peak_bytes(self) -> int:
        return self.core_bytes + 2 * sum(self.sketch_bytes)

    @cached_property
    def average_bytes(self) -> float:
        return self.core_bytes + 2 * sum(self.sketch_bytes) / self.refresh_every

    @property
    def step_scale(self) -> float:
        return self.scale


@dataclass(frozen=True)
class EigenPlan(MatrixPlan):
    """For a matrix under the eigen rule. It sends tiles at every step, and a refresh comes on top of them."""

    slab: Slab
    tiles: int
    """How many each slab sends in a step."""
    step_rms: float

    @property
    def core_bytes(self) -> int:
        return self.slabs * self.codec.size(self.tiles * SIDE**2, self.bits)

    @property
    def sketch_bytes(self) -> tuple[int, int]:
        return self.core_bytes + self.refresh_bytes(LEFT), self.core_bytes + self.refresh_bytes(RIGHT)

    @property
    def step_scale(self) -> float:
        return self.scale * self.step_rms

    def state_bytes(self, rounds: bool) -> dict[str, int]:
        """Return the size of each field on a node. `rounds` says whether the wire has 8 bits or fewer."""
        return {
            name: self.slabs * prod(shape) * (2 if rounds and name in ROUNDED_FIELDS else 4)
            for name, shape in self.slab.shapes.items()
        }

    def energy_bits(self, is_first: bool) -> int:
        return max(self.bits, energies.FIRST_BITS if is_first else energies.BITS)

    def refresh_bytes(self, side: int, is_first: bool = False) -> int:
        length, rank = self.slab.lengths[side], self.slab.ranks[side]
        each = self.codec.size(length, self.energy_bits(is_first)) + self.codec.size(length * rank, self.bits)
        return self.slabs * each
