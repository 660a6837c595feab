"""Keeps track of a step's backward passes, and says what may be reduced and sent. It touches no tensor.

Ranks may run any passes, but must issue the same collectives. So all have agreed, from the last steps, on a number of
*rounds*. A round reduces every bucket once, in order. Each of a rank's first passes outside `no_sync` drives one round,
and `finish` makes up with zeros for those that it did not run. What comes after the last round is *late*: it waits for
the step.
"""

from collections import deque
from collections.abc import Collection, Sequence

from lowrank_core.layout.gradients import Gradients

MEMORY = 16
"""The number of steps by which the next one is forecast."""
HOLDING_STEPS = 1000


class Habits:
    """What the last steps have shown of the training loop. But for `unused`, it is the same on every rank."""

    def __init__(self, names: Collection[str], first_guess: int) -> None:
        self._names, self._first_guess = frozenset(names), first_guess
        self.resume([], 0)

    def resume(self, recent_passes: Sequence[int], holding_steps: int) -> None:
        self.recent_passes = deque(recent_passes, MEMORY)
        self.holding_steps = holding_steps
        """Steps for which each rank keeps its gradients to itself until the end, so that it can still drop them."""
        self._careful_steps = 1
        self._used: set[str] = set()
        self.unused: frozenset[str] = frozenset()
        """Parameters that have never had a gradient on this rank, and are not waited for."""

    @property
    def rounds(self) -> int:
        return 0 if self.holding_steps else max(1, max(self.recent_passes, default=self._first_guess))

    @property
    def are_regular(self) -> bool:
        """Whether it is likely that nothing will be late, so that sending early will not mean sending twice."""
        return not self._careful_steps and not self.holding_steps

    def learn(self, passes: int, any_late: bool, one_sided_drop: bool, used: Collection[str]) -> None:
        was_a_guess = not self.recent_passes
        self._careful_steps = MEMORY if any_late and not was_a_guess else max(0, self._careful_steps - 1)
        self.holding_steps = HOLDING_STEPS if one_sided_drop else max(0, self.holding_steps - 1)
        self.recent_passes.append(passes)
        self._used.update(used)
        self.unused = self._names - self._used


class Passes:
    def __init__(self, gradients: Gradients, names: Collection[str], habits: Habits) -> None:
        self._buckets, self._lockstep = gradients.buckets, gradients.lockstep
        self._names, self._unused, self._agreed_rounds = frozenset(names), habits.unused, habits.rounds
        self.count = 0
        """Of this rank's passes outside `no_sync`."""
        self.rounds = 0
        """That have begun."""
        self.dropped_rounds = 0
        self.any_late = False
        self.used: set[str] = set()
        self._in_pass = self._has_ended = False
        self._next_bucket = len(self._buckets)
        self._arrived: set[str] = set()
        self._complete: set[str] = set()
        """Parameters whose share has had its part of the latest agreed round."""

    @property
    def owes_a_round(self) -> bool:
        return self.rounds < self._agreed_rounds

    def repeats(self, name: str) -> bool:
        """Whether a gradient for `name` shows that a new pass has begun with no forward pass before it."""
        is_second = self._in_pass and name in self._arrived
        return is_second and not self._lockstep and self._names <= self._arrived | self._unused

    def note(self, name: str, synced: bool) -> None:
        """A gradient has come."""
        self.used.add(name)
        if synced and not self._in_pass:
            self._in_pass = True
            self._arrived.clear()
            self.count += 1
            if self.owes_a_round or self._lockstep:
                self.begin_round()
        self.any_late |= not self.owes_a_round and name in self._complete
        if synced:
            self._arrived.add(name)
            if not self._buckets:
                self._complete.add(name)

    def begin_round(self) -> None:
        if self.owes_a_round:
            self._complete = set() if self._buckets else set(self._unused)
        self.rounds += 1
        self._next_bucket, self._has_ended = 0, False

    def end_pass(self) -> None:
        """Nothing more is waited for in this round."""
        self._in_pass, self._has_ended = False, True
        if self.rounds and not self._buckets:
            self._complete = set(self._names)

    def next_bucket(self) -> Sequence[str] | None:
        """The bucket to reduce now, if there is one."""
        if self._next_bucket == len(self._buckets):
            return None
        bucket = self._buckets[self._next_bucket]
        if not self._has_ended and any(name not in self._arrived and name not in self._unused for name in bucket):
            return None
        self._next_bucket += 1
        self._complete.update(bucket)
        return bucket

    def are_final(self, names: frozenset[str]) -> bool:
        """Whether only late gradients can still change these parameters' shares."""
        return not self.owes_a_round and names <= self._complete

    def drop(self) -> None:
        """This rank wants all its gradients so far forgotten."""
        self.dropped_rounds = self.rounds
        self.any_late |= bool(self.rounds) and not self.owes_a_round

    def caught_up(self) -> None:
        """A further round has reduced what was late."""
        self.rounds += 1
