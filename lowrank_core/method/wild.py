"""Which nodes' deltas are too far from the others' to be averaged with them."""

from collections.abc import Sequence
from statistics import median_low

WILD = 16
"""Times the usual norm. Healthy nodes are within a few percent of each other."""
LARGEST_NORM = 1e15
"""Beyond this, squares overflow fp32."""


def usual_norm(norms: Sequence[float]) -> float:
    return median_low([norm for norm in norms if norm < LARGEST_NORM] or [0.0])


def wild_nodes(norms: Sequence[float], usual_before: float) -> list[int]:
    """A node that has skipped its steps has a small delta, so the last sync's norm counts too."""
    limit = WILD * max(usual_norm(norms), usual_before) or LARGEST_NORM
    return [node for node, norm in enumerate(norms) if not norm < min(limit, LARGEST_NORM)]
