"""Tells a faulty node's delta from an honest one, by how far its optimizer can have moved the weights."""

import math
from collections.abc import Sequence

LARGEST_NORM = 1e15
"""Beyond this, squares overflow fp32."""
LARGEST_SINGULAR_VALUE = 1.25
"""Muon's iteration leaves none above this."""
EDIT_SPREAD = 16
"""When a script edits the weights on every node, the nodes' deltas are within this factor of each other."""


def longest_adam_step(betas: tuple[float, float]) -> float:
    """The most that one step of Adam can move a weight, in units of the rate, whatever the gradients were.

    This is the Cauchy-Schwarz inequality on the two moments. It has no limit if the second moment forgets too fast.
    """
    beta1, beta2 = map(float, betas)
    if beta1**2 >= beta2:
        return math.inf
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))


def find_outliers(norms: Sequence[float], limits: Sequence[float]) -> list[int]:
    """Return the nodes whose delta is not finite, or is longer than their own optimizer can have made it.

    A node that is within its limit is never an outlier, however much it differs from the others. The comparison
    between nodes only acquits: a delta that all of them have is the script's own edit of the weights.
    """
    shortest = min((norm for norm in norms if norm < LARGEST_NORM), default=0.0)
    return [
        node
        for node, (norm, limit) in enumerate(zip(norms, limits))
        if not norm < LARGEST_NORM or norm > max(limit, EDIT_SPREAD * shortest)
    ]
