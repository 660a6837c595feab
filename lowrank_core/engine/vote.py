"""What ranks tell each other about a step. It travels in a message's header, and all get the largest of each entry."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from lowrank_core.errors import LowRankError

NAME_LENGTH = 2
LARGEST_EXACT = 1 << 24
"""Of the whole numbers in a header, which is fp32."""


@dataclass(frozen=True)
class Intent:
    """What the caller knows when it asks for the averages."""

    max_norm: float | None = None
    loss_scale: float | None = None
    commits: bool = False
    """Whether it is about to apply them. If any rank is, they are final."""
    has_gradient: bool = False
    changed: bool = False
    """Whether the parameters to train are no longer the engine's."""


@dataclass(frozen=True)
class Vote:
    intent: Intent
    stale: bool
    """Whether gradients have changed since they were sent."""
    any_late: bool
    passes: int
    most_dropped_rounds: int
    fewest_dropped_rounds: int
    one_sided_drop: bool

    @property
    def needs_resending(self) -> bool:
        return self.stale or self.most_dropped_rounds != self.fewest_dropped_rounds

    def to_numbers(self) -> list[float]:
        """Those of which the smallest counts are negated."""
        max_norm = math.inf if self.intent.max_norm is None else self.intent.max_norm
        intent = [-max_norm, self.intent.loss_scale or 0, self.intent.commits]
        intent += [self.intent.has_gradient, self.intent.changed]
        drops = [self.most_dropped_rounds, -self.fewest_dropped_rounds, self.one_sided_drop]
        return [*intent, self.stale, self.any_late, self.passes, *drops]

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "Vote":
        max_norm, loss_scale, *flags, stale, any_late, passes, most_dropped, fewest_dropped, one_sided = numbers
        intent = Intent(None if max_norm == -math.inf else -max_norm, loss_scale or None, *map(bool, flags))
        return cls(
            intent, bool(stale), bool(any_late), int(passes), int(most_dropped), -int(fewest_dropped), bool(one_sided)
        )


def name_numbers(name: str) -> list[float]:
    """With its negative, so that both come back unchanged only if all ranks gave the same name."""
    digest = zlib.crc32(name.encode()) % LARGEST_EXACT
    return [digest, -digest]


def require_name(name: str, numbers: Sequence[float]) -> None:
    if list(numbers) != name_numbers(name):
        raise LowRankError(
            f"Ranks are at different steps: this one sent {name}, and another did not. No weight was changed. Every "
            "rank must call step() equally often, and load the same checkpoints."
        )
