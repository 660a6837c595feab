"""Keeps track of a step's backward passes, and says what may be reduced and sent. It touches no tensor.

Ranks may run any passes, but must issue the same collectives. So all have agreed, from the last steps, on a number of
*rounds*. Each of a rank's first passes outside `no_sync` drives one round, and the step makes up for those that the
rank did not run. Where `.grad` adds the passes up, only the last round reduces the buckets; elsewhere every round does.
A gradient that comes after the last round is *late*.
"""

from collections import deque
from collections.abc import Collection, Sequence

from lowrank_core.layout.gradients import Gradients

MEMORY = 16
"""The number of steps by which the next one is forecast."""


class LoopForecast:
    """What the last steps have shown of the training loop. But for `unused`, it is the same on every rank."""

    def __init__(self, names: Collection[str], first_guess: int, elsewhere: Collection[str] = ()) -> None:
        """`elsewhere` names the experts of other ranks."""
        self._names, self._first_guess, self._elsewhere = frozenset(names), first_guess, frozenset(elsewhere)
        self.resume([])

    def resume(self, recent_passes: Sequence[int]) -> None:
        self.recent_passes = deque(recent_passes, MEMORY)
        self._careful_steps, self._steps_since_a_skip, self._steps_since_an_edit = 1, MEMORY, MEMORY
        self._used: set[str] = set()
        self.unused = self._elsewhere
        """Parameters that have never had a gradient on this rank, and are not waited for."""

    @property
    def rounds(self) -> int:
        return max(1, max(self.recent_passes, default=self._first_guess))

    @property
    def fewest_passes(self) -> int:
        return max(1, min(self.recent_passes, default=self._first_guess))

    @property
    def may_skip(self) -> bool:
        """Return whether the script has lately dropped a step's gradients. Ranks then vote before they send any."""
        return self._steps_since_a_skip < MEMORY

    @property
    def edits_after_norm(self) -> bool:
        """Return whether the script has lately edited `.grad` after torch's clipping or a GradScaler's unscaling."""
        return self._steps_since_an_edit < MEMORY

    @property
    def is_regular(self) -> bool:
        """Return whether gradients are likely to stay as backward leaves them, so that they can be sent early."""
        return not self._careful_steps and not self.may_skip and not self.edits_after_norm

    def learn(self, passes: int, was_irregular: bool, was_edited_after_norm: bool, used: Collection[str]) -> None:
        was_a_guess = not self.recent_passes
        self._careful_steps = MEMORY if was_irregular and not was_a_guess else max(0, self._careful_steps - 1)
        self._steps_since_a_skip += 1
        self._steps_since_an_edit = 0 if was_edited_after_norm else self._steps_since_an_edit + 1
        self.recent_passes.append(passes)
        self._used.update(used)
        self.unused = self._names - self._used

    def learn_of_a_skip(self) -> None:
        self._steps_since_a_skip = 0


class Passes:
    def __init__(self, gradients: Gradients, names: Collection[str], forecast: LoopForecast) -> None:
        self._buckets, self._lockstep, self._adds_up = gradients.buckets, gradients.lockstep, gradients.are_visible
        self._names, self._unused, self._agreed_rounds = frozenset(names), forecast.unused, forecast.rounds
        self.count = 0
        """This rank's passes outside `no_sync`."""
        self.any_late = False
        self.used: set[str] = set()
        self._rounds_begun = 0
        self._in_pass = self._has_ended = False
        self._next_bucket = len(self._buckets)
        self._arrived: set[str] = set()
        self._complete: set[str] = set()
        """Parameters whose share has had its part of the latest agreed round."""

    @property
    def owes_a_round(self) -> bool:
        return self._rounds_begun < self._agreed_rounds

    def repeats(self, name: str) -> bool:
        """Return whether a gradient for `name` shows that a new pass has begun with no forward pass before it."""
        is_second = self._in_pass and name in self._arrived
        return is_second and not self._lockstep and self._names <= self._arrived | self._unused

    def note(self, name: str, synced: bool) -> None:
        """A gradient has come."""
        self.used.add(name)
        if synced and not self._in_pass:
            self._in_pass = True
            self._arrived.clear()
            self.count += 1
            if self.owes_a_round or (self._lockstep and not self._adds_up):
                self.begin_round()
        self.any_late |= not self.owes_a_round and name in self._complete
        if synced:
            self._arrived.add(name)
            if not self._buckets:
                self._complete.add(name)

    def begin_round(self) -> None:
        if self.owes_a_round:
            self._complete = set() if self._buckets else set(self._unused)
        self._rounds_begun += 1
        self._next_bucket = len(self._buckets) if self._adds_up and self.owes_a_round else 0
        self._has_ended = False

    def end_pass(self) -> None:
        """Nothing more is waited for in this round."""
        self._in_pass, self._has_ended = False, True
        if self._rounds_begun and not self._buckets:
            self._complete = set(self._names)

    def next_bucket(self) -> Sequence[str] | None:
        """Return the bucket to reduce now, if there is one."""
        if self._next_bucket == len(self._buckets):
            return None
        bucket = self._buckets[self._next_bucket]
        if not self._has_ended and any(name not in self._arrived and name not in self._unused for name in bucket):
            return None
        self._next_bucket += 1
        self._complete.update(bucket)
        return bucket

    def are_final(self, names: frozenset[str]) -> bool:
        """Return whether only late gradients and the script's edits can still change these parameters' shares."""
        return not self.owes_a_round and names <= self._complete
