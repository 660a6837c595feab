"""Tells when a script has skipped a step by dropping its gradients.

A script that tests its gradients by hand sees other values on each node, so one node alone may skip `step()`. The
others are waiting there. So dropping all the gradients of a whole step counts as that rank's call of `step()`.
"""

import warnings
from collections.abc import Collection

from torch import Tensor

from .comm.collectives import world_rank
from .engine.engine import Engine
from .engine.vote import Vote


class Drops:
    def __init__(self) -> None:
        self._arrivals_at_forward = -1
        self._arrivals_at_drop: int | None = None
        """It is set from a drop until the script goes on to its next step."""
        self._others_have_stepped = False

    def would_end_step(self, engine: Engine, zeroed: Collection[Tensor]) -> bool:
        """Return whether zeroing the gradients of these parameters would leave none of a whole step's."""
        if engine.pending is None or not engine.pending.is_whole or not engine.layout.gradients.are_visible:
            return False
        return all(shard.param in zeroed or shard.param.grad is None for shard in engine.shards)

    def must_veto(self, engine: Engine) -> bool:
        """Return whether a forward pass awaits its backward pass, so that the weights must not change now."""
        return self._arrivals_at_forward == engine.arrivals

    def has_ended_step(self, engine: Engine) -> bool:
        """Return whether a drop has ended the step that the script is still in, which may now call `step()` too."""
        if self._arrivals_at_drop != engine.arrivals:
            return False
        return self._others_have_stepped or all(shard.param.grad is None for shard in engine.shards)

    def note_forward(self, engine: Engine) -> None:
        self._arrivals_at_forward, self._arrivals_at_drop = engine.arrivals, None

    def note_step(self) -> None:
        self._arrivals_at_drop = None

    def note_drop(self, engine: Engine, vote: Vote) -> None:
        self._arrivals_at_drop, self._others_have_stepped = engine.arrivals, not vote.all_skip
        if self._others_have_stepped:
            warnings.warn(
                f"Rank {world_rank()} has dropped a step's gradients, and other ranks have called step(). That was "
                "this rank's step too, to which it added nothing. To drop a batch and take another in the same step, "
                "run its backward pass under no_sync.",
                stacklevel=1,
            )
