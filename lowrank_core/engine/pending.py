"""A step from its first gradient until it is committed.

Every rank goes through the same collectives in the same order: the agreed rounds of the reduction, with the parcels
between the buckets of the last. Its backward passes only decide how soon it gets to each. Whatever does not fit that
order is reported in a vote, and then all ranks reduce what is left and send again.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from functools import partial

import torch

from lowrank_core.comm.collectives import world_rank

from .exchange import Averages, Exchange, Request
from .parts import Parts
from .passes import HOLDING_STEPS, Habits, Passes
from .vote import Intent, Vote

PATIENCE_SECONDS = 5.0
"""Over Gloo, backward lets a reduction catch up, so that gradients do not pile up. After this long it goes on without:
the other ranks may be waiting for this one somewhere else."""


class PendingStep:
    def __init__(self, parts: Parts, request: Request, habits: Habits) -> None:
        self._parts, self.request, self._gradients = parts, request, parts.layout.gradients
        self.passes = Passes(self._gradients, [shard.name for shard in parts.shards], habits)
        self.sent: Counter[str] = Counter()
        """The size of the node's messages, by kind."""
        self._attempts = 0
        self._averages: Averages | None = None
        self._changed = self._one_sided_drop = self._has_resent = False
        self._last_reduction: futures.Future[None] | None = None
        self._is_patient = True

        surveys = any(batch.compressor.surveys for batch in parts.matrices)
        sends_early = habits.are_regular and self._gradients.readable_in_backward and not surveys
        self._early = self._new_exchange() if sends_early else None
        self._early_parcels = [
            frozenset(s.name for batch in parcel for s in batch.shards) for parcel in parts.parcels[:-1]
        ]
        self.parcels_gone = 0
        self._is_careful = not habits.are_regular

    def gradient_arrived(self, name: str, synced: bool) -> None:
        self._changed = True
        self._parts.background.follow_current_stream()
        if synced and self.passes.repeats(name):
            self.backward_ended()
        self.passes.note(name, synced)
        self._advance()

    def backward_ended(self) -> None:
        self.passes.end_pass()
        self._advance()

    def discard(self) -> None:
        """Forget this rank's gradients. The round that it has begun is still finished, with zeros."""
        self._changed = True
        self._gradients.drop_own()
        self.backward_ended()
        if self.passes.dropped_rounds < self.passes.rounds:
            self._submit(self._gradients.drop_reduced)
        self.passes.drop()

    def finish(self, intent: Intent) -> Averages:
        """Collective. The averages of all that has come so far. It may be called again, and more may come before."""
        self.backward_ended()
        while self.passes.owes_a_round:
            self.passes.begin_round()
            self.backward_ended()
        self._parts.background.wait()
        with self._parts.workspace.arithmetic():
            if self._averages is None:
                self._averages = self._first_attempt(intent)
            elif self._averages.vote.intent.commits:
                self._warn_if_changed()
                return self._averages
            else:  # Only a vote can tell whether another rank has run a backward pass since.
                vote = self._vote(intent, stale=self._changed, drops_are_settled=True)
                self._averages.vote = self._new_exchange().vote_only(vote)
            if self._averages.vote.needs_resending:
                self._averages = None  # Its memory is free for the next.
                self._has_resent = True
                self._averages = self._careful_attempt(intent)
        self._changed = False
        return self._averages

    def _first_attempt(self, intent: Intent) -> Averages:
        if self._is_careful:
            return self._careful_attempt(intent)
        unreduced = any(self._gradients.holds(shard.name) for shard in self._parts.shards)
        stale = unreduced or (self.passes.any_late and self.parcels_gone > 0)
        exchange, self._early = self._early or self._new_exchange(), None
        return exchange.finish(self.parcels_gone, self._vote(intent, stale))

    def _careful_attempt(self, intent: Intent) -> Averages:
        """The node first makes sure that its shares are complete."""
        buckets, neighbours = self._gradients.buckets, self._parts.layout.topology.neighbours
        if buckets:
            mine = [self.passes.dropped_rounds, *(any(map(self._gradients.holds, bucket)) for bucket in buckets)]
            purpose = f"{self.request.name}, the count of gradients"
            by_rank = neighbours.gather_lists(torch.tensor(mine, dtype=torch.int64, device="cpu"), purpose)
            dropped_rounds, *held = zip(*by_rank)
            if len(set(dropped_rounds)) > 1:
                self._drop_for_the_whole_node()
            unreduced = [bucket for bucket, ranks in zip(buckets, held) if any(ranks)]
            for bucket in unreduced:
                self._gradients.take(bucket)()
            if unreduced:
                self.passes.caught_up()
        return self._new_exchange().finish(0, self._vote(intent, stale=False, drops_are_settled=True))

    def _drop_for_the_whole_node(self) -> None:
        self._gradients.drop_reduced()
        self.passes.drop()
        self._one_sided_drop = True
        warnings.warn(
            f"Only some ranks of rank {world_rank()}'s node called zero_grad after a backward pass that the node had "
            "begun to sum. One rank's term cannot be taken out, so this step goes without that sum. For the next "
            f"{HOLDING_STEPS} steps each rank keeps its gradients to itself until the step. Under no_sync, a pass can "
            "always be dropped.",
            stacklevel=1,
        )

    def _warn_if_changed(self) -> None:
        if self._changed:
            warnings.warn(
                f"Rank {world_rank()} changed its gradients after clip_grad_norm_, while other ranks went straight to "
                "step(). The step uses the gradients as they were. Call clip_grad_norm_ on every rank.",
                stacklevel=1,
            )

    def _vote(self, intent: Intent, stale: bool, drops_are_settled: bool = False) -> Vote:
        passes = self.passes
        dropped = passes.dropped_rounds if self._gradients.buckets and not drops_are_settled else 0
        any_late = passes.any_late or self._has_resent
        return Vote(intent, stale, any_late, passes.count, dropped, dropped, self._one_sided_drop)

    def _new_exchange(self) -> Exchange:
        self._attempts += 1
        return Exchange(self._parts, self.request, self._attempts, self.sent)

    def _advance(self) -> None:
        """Go on through the fixed order, as far as the gradients allow."""
        self._send_ready_parcels()
        while bucket := self.passes.next_bucket():
            if self._is_patient and self._last_reduction is not None:
                self._is_patient = bool(futures.wait([self._last_reduction], PATIENCE_SECONDS).done)
            self._last_reduction = self._submit(self._gradients.take(bucket))
            self._send_ready_parcels()

    def _send_ready_parcels(self) -> None:
        while self._early is not None and self.parcels_gone < len(self._early_parcels):
            if not self.passes.are_final(self._early_parcels[self.parcels_gone]):
                return
            self.parcels_gone += 1
            self._submit(partial(self._early.send_early, self.parcels_gone - 1))

    def _submit(self, job: Callable[[], None]) -> "futures.Future[None]":
        def run() -> None:
            with self._parts.workspace.arithmetic():
                job()

        return self._parts.background.submit(run)
