"""Keeps, for each part of the model, a limit on the norm of this node's delta. It works on the host's numbers alone."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.planning.syncs import Fragment
from lowrank_core.rules.rule import StepBound

MARGIN = 2
"""The limits assume constant betas and exact arithmetic. This factor allows for schedules and for 16 bits."""
ROUNDING = 1e-6
"""Landing a sync rounds the weights, which may leave a delta of this share of their norm."""


class DeltaLimits:
    """A delta is at most what its part's last sync left behind, plus all steps since."""

    def __init__(self, parts: Sequence[Sequence[Fragment]]) -> None:
        self._parts = parts
        self._left_behind = [0.0] * len(parts)
        self._steps = [0.0] * len(parts)
        self._decay = [0.0] * len(parts)
        self._last_step = [(0.0, 0.0)] * len(parts)

    def add_step(self, bounds: Mapping[str, StepBound]) -> None:
        """Allow for one more step. `bounds` has every trained parameter."""
        for index, part in enumerate(self._parts):
            pairs = [(bounds[fragment.name], fragment.span.length) for fragment in part]
            length = math.hypot(*(bound.length * min(numel, bound.rank) ** 0.5 for bound, numel in pairs))
            decay = max((bound.decay for bound, _ in pairs), default=0.0)
            self._steps[index] += length
            self._decay[index] += decay
            self._last_step[index] = length, decay

    def limit(self, part: int, weights_norm: Tensor) -> Tensor:
        """Return the limit for a delta that is measured now. `weights_norm` is that of the part's shared weights."""
        from_steps = self._left_behind[part] + MARGIN * self._steps[part]
        return (weights_norm * (MARGIN * self._decay[part] + ROUNDING) + from_steps).clamp_max(LARGEST_NORM)

    def sync_left(self, part: int) -> None:
        """Count the steps anew, from the moment at which the delta was measured. Call `sync_ended` later.

        The last step counts again, since a script's second optimizer takes it after the sync has left.
        """
        self._steps[part], self._decay[part] = self._last_step[part]

    def sync_ended(self, part: int, left_behind: float) -> None:
        """`left_behind` is the most that can remain of the delta that was measured."""
        self._left_behind[part] = left_behind

    def saved(self) -> list[list[float]]:
        return [list(self._left_behind), list(self._steps), list(self._decay)]

    def resume(self, saved: Sequence[Sequence[float]] | None) -> None:
        """With `None`, nothing is known of the deltas, and each only has to be finite at its next sync."""
        count = len(self._parts)
        unknown = [[LARGEST_NORM] * count, [0.0] * count, [0.0] * count]
        self._left_behind, self._steps, self._decay = map(list, saved or unknown)
