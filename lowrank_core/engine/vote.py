"""What ranks tell each other about a step. It travels in a message's header, and all get the largest of each entry."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from lowrank_core.errors import LowRankError

NAME_LENGTH, FLAGS = 2, 4
LARGEST_EXACT = 1 << 24
"""A header is fp32, which holds the whole numbers up to this one."""


@dataclass(frozen=True)
class Intent:
    """What the caller knows when it asks for the averages."""

    max_norm: float | None = None
    loss_scale: float | None = None
    commits: bool = False
    """Whether the caller is about to apply them. If any rank is, they are final."""
    skips: bool = False
    """Whether the script has dropped the step's gradients. The rank then takes the others' step, if they take one."""
    vetoes: bool = False
    """Whether the rank cannot take that step, so that none may."""
    changed: bool = False
    """Whether the parameters to train are no longer the engine's."""
    rates: tuple[float, ...] = ()
    """The learning rate of each group."""


@dataclass(frozen=True)
class Vote:
    intent: Intent
    """What any rank intends. It has no rates."""
    all_skip: bool
    has_gradient: bool
    passes: int
    ranks_differ: bool
    """Whether they have different rates, or gradients for different parameters."""
    stale: bool
    """Whether gradients have changed since they were sent."""
    irregular: bool
    """Whether gradients have changed since they would have been sent, had they left during backward."""
    buffers_changed: bool
    overflowed: bool
    """Whether a gradient that is in no message is not finite: one that was dropped, or a rank's own parameter's."""

    @property
    def is_void(self) -> bool:
        return self.all_skip or self.intent.vetoes or self.overflowed

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "Vote":
        max_norm, loss_scale, *wishes, steps, has_gradient, passes, digest, negated = numbers[:-FLAGS]
        limit = None if max_norm == -math.inf else -max_norm
        intent = Intent(limit, loss_scale or None, *map(bool, wishes))  # type: ignore[arg-type]
        return cls(intent, not steps, bool(has_gradient), int(passes), digest != -negated, *map(bool, numbers[-FLAGS:]))


def vote_numbers(intent: Intent, has_gradient: bool, passes: int, unused: Sequence[str]) -> list[float]:
    """Return a rank's vote up to the flags from `stale` on. An entry of which the smallest counts is negated."""
    max_norm = math.inf if intent.max_norm is None else intent.max_norm
    wishes = [-max_norm, intent.loss_scale or 0, intent.commits, intent.skips, intent.vetoes, intent.changed]
    return [*wishes, not intent.skips, has_gradient, passes, *name_numbers(f"{intent.rates} {unused}")]


def name_numbers(name: str) -> list[float]:
    """Return a digest and its negative. Both come back unchanged only if all ranks gave the same name."""
    digest = zlib.crc32(name.encode()) % LARGEST_EXACT
    return [digest, -digest]


def require_name(name: str, numbers: Sequence[float]) -> None:
    if list(numbers) != name_numbers(name):
        raise LowRankError(
            f"Ranks are at different steps: this one sent {name}, and another did not. No weight was changed. Every "
            "rank must call step() equally often, and load the same checkpoints."
        )
