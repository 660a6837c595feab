"""How the eigen rule cuts a matrix into slabs, and shares its bytes between tiles and refreshes."""

from dataclasses import replace

from lowrank_core.codecs.codec import BLOCK, Codec
from lowrank_core.method.eigen.slab import Slab
from lowrank_core.method.eigen.tiles import SIDE
from lowrank_core.method.projection import LEFT, RIGHT
from lowrank_core.settings import Settings
from lowrank_core.spans import ceil_div, round_up

from .matrix_plans import EMBEDDING_STEP_RMS, STEP_RMS, EigenPlan
from .selection import THIN, Parameter

LARGEST_SLAB, LARGEST_TABLE_SLAB = 1 << 26, 1 << 24
"""In weights. A model has few tables, so each has to be shared among the ranks of a node. Checkpoints rely on these."""
STRONG_SHARE = 1 / 8
"""The directions that are tracked on each side, as a share of a slab's shorter side."""
REFRESH_SHARE = 0.35
"""The most of a matrix's bytes that refreshes take, unless the settings say how often they come."""
SHORTEST_PERIOD, LONGEST_PERIOD = 2, 100


def eigen_rank(parameter: Parameter, settings: Settings) -> int:
    side = min(_cut(parameter)[1], parameter.matrix_shape[1])
    chosen = (parameter.embedding and settings.embedding_rank) or settings.rank
    return min(side, chosen or round_up(max(1, int(STRONG_SHARE * side)), SIDE))


def plan_eigen(parameter: Parameter, settings: Settings, codec: Codec, rank: int, allowance: float) -> EigenPlan:
    """`allowance` is the bytes of a step. The plan takes more only if it cannot do with less."""
    (slabs, rows), columns, bits = _cut(parameter), parameter.matrix_shape[1], settings.wire_bits or 1
    slab = Slab(rows, columns, rank, is_table=parameter.embedding)
    every, scale = settings.refresh_every, settings.scale
    if parameter.embedding:
        every, scale = settings.embedding_refresh_every or every, settings.embedding_scale
    shape = parameter.matrix_shape
    step_rms = EMBEDDING_STEP_RMS if parameter.embedding and not parameter.is_input else STEP_RMS
    plan = EigenPlan(*shape, rank, LONGEST_PERIOD, False, scale, bits, codec, "eigen", slabs, slab, 0, step_rms)
    refreshes = plan.refresh_bytes(LEFT) + plan.refresh_bytes(RIGHT)
    period = every or min(max(refreshes / max(1.0, REFRESH_SHARE * allowance), SHORTEST_PERIOD), LONGEST_PERIOD)
    blocks = max(1, int((allowance - refreshes / period) / slabs / codec.block_bytes(bits)))
    return replace(plan, refresh_every=period, tiles=min(blocks * BLOCK // SIDE**2, slab.tiles))


def _cut(parameter: Parameter) -> tuple[int, int]:
    """Return the number of slabs, and the rows of each. The last may be filled up with zeros."""
    rows, columns = parameter.matrix_shape
    if parameter.muon_shape[0] >= THIN:  # Each expert of a stack has bases of its own.
        rows = parameter.muon_shape[0]
    largest = LARGEST_TABLE_SLAB if parameter.embedding else LARGEST_SLAB
    rows = ceil_div(rows, ceil_div(rows * columns, largest))
    return ceil_div(parameter.matrix_shape[0], rows), rows
