"""A step from its first gradient until it is committed.

Every rank goes through the same collectives in the same order: the agreed rounds of the reduction, with the chunks of
the message between the buckets of the last. Its backward passes only decide how soon it gets to each. A late gradient
or an edit of `.grad` is reported in a vote, and then all ranks reduce and send again.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lowrank_core._torch import after_this_backward, local_part
from lowrank_core.comm.collectives import world_rank
from lowrank_core.devices import upload

from . import buffers
from .passes import LoopForecast, Passes
from .poll import Ballot, Poll
from .strategy import Attempt, Strategy
from .vote import Intent, Vote, vote_numbers

PATIENCE_SECONDS = 5.0
"""Over Gloo, backward lets a reduction catch up, so that gradients do not pile up. After this long it goes on without:
the other ranks may be waiting for this one somewhere else."""


@dataclass
class Averages:
    vote: Vote
    attempt: Attempt | None = None
    scaled_norm: float = math.inf
    """The norm of the averaged gradient as it stands, with any loss scale that is still in it."""
    figures: list[float] = field(default_factory=list)
    buffers: tuple[Tensor, Tensor] | None = None
    """This rank's values of the changing buffers, and its share of the first rank's."""

    @property
    def norm(self) -> float:
        return math.inf if self.vote.is_void else self.scaled_norm / (self.vote.intent.loss_scale or 1.0)


class PendingStep:
    def __init__(self, strategy: Strategy, forecast: LoopForecast, name: str, factor: float) -> None:
        """The norm arrives with the gradients, so they are sent times `factor`, a forecast, and corrected later."""
        self._strategy, self._parts, self._forecast, self._name = strategy, strategy.parts, forecast, name
        self._gradients, self.factor = self._parts.layout.gradients, factor
        self._names = [shard.name for shard in self._parts.shards]
        self.passes = Passes(self._gradients, self._names, forecast)
        self.sent: Counter[str] = Counter()
        """The size of the node's messages, by kind."""
        self.clipped_by: float | None = None
        self.unscaled_by = 1.0
        """What torch's clipping and a GradScaler have already done to the gradients."""
        self.chunks_gone = 0
        self.backward_has_finished = self.was_edited_after_norm = False
        self.had_gradients = False
        """Whether this rank had any when it last looked."""
        self._has_only_norm = forecast.edits_after_norm
        """Whether attempts send only what the norm takes, until a rank commits."""
        self._polls = 0
        self._dropped_overflow: Tensor | None = None
        self._averages: Averages | None = None
        self._has_changed = self._has_left_early = self._is_finishing = False
        self._was_irregular = False
        self._last_reduction: futures.Future[None] | None = None
        self._is_patient = True
        self._early = self._new_attempt() if forecast.is_regular and self._gradients.are_readable_in_backward else None

    @property
    def is_whole(self) -> bool:
        """Return whether this rank has run all the passes of a step, so that other ranks may be in `step()`."""
        has_run_all = self.backward_has_finished and self.passes.count >= self._forecast.fewest_passes
        return has_run_all or self._averages is not None

    def gradient_arrived(self, name: str, synced: bool) -> None:
        self._has_changed, self.had_gradients, passes_before = True, True, self.passes.count
        self._parts.background.follow_current_stream()
        if synced and self.passes.repeats(name):
            self.backward_ended()
        self.passes.note(name, synced)
        if self.passes.count > passes_before:
            self.backward_has_finished = False
            after_this_backward(self._backward_finished)
        self._advance()

    def backward_ended(self) -> None:
        self.passes.end_pass()
        self._advance()

    def before_drop(self) -> None:
        """The script is about to drop the gradients. If they are not finite, no rank takes the step, as under DDP."""
        self._dropped_overflow = _has_overflowed(shard.param for shard in self._parts.shards)

    def finish(self, intent: Intent) -> Averages:
        """Collective. Average all that has come so far. It may be called again, and more may come before."""
        self._is_finishing = True
        with self._parts.workspace.arithmetic():
            if self._averages is None:
                self._averages = self._first_attempt(intent)
            elif self._averages.vote.intent.commits:
                self._warn_if_changed()
                return self._averages
            else:  # Only a vote can tell whether another rank's gradients have changed since.
                self._averages.vote = self._ask(self._ballot(intent, self._has_changed, edits_count=True))
                self.was_edited_after_norm |= self._averages.vote.stale
            vote = self._averages.vote
            self._was_irregular |= vote.stale
            if (vote.stale or (self._has_only_norm and vote.intent.commits)) and not vote.is_void:
                self._averages = None  # Its memory is free for the next.
                self._has_only_norm &= not vote.intent.commits
                self._averages = self._careful_attempt(intent)
            if not self._averages.vote.intent.commits:
                self._gradients.watch(self._names)
        self._has_changed = False
        return self._averages

    def scale(self, factor: float) -> None:
        """After `finish`, multiply the gradients by a factor that is the same on every rank. That is no edit."""
        assert self._averages is not None and self._averages.attempt is not None
        if factor != 1:
            with self._parts.workspace.arithmetic():
                self._gradients.scale(factor)
                self._gradients.watch(self._names)
                self._averages.attempt.gradients_were_scaled(factor)
            self._averages.scaled_norm *= factor
            self.factor /= factor

    def follow(self, old: "PendingStep") -> None:
        """Take over the gradients of the engine that was replaced in the middle of a step."""
        self.clipped_by, self.unscaled_by, self.factor = old.clipped_by, old.unscaled_by, old.factor

    def new_poll(self) -> Poll:
        self._polls += 1
        return Poll(self._parts, self._strategy.step_link, f"{self._name}, attempt {self._polls}", self.sent)

    def _backward_finished(self) -> None:
        self.backward_has_finished = True
        if self._gradients.are_read_in_background:  # The script may edit them from here on.
            self._parts.background.wait()

    def _first_attempt(self, intent: Intent) -> Averages:
        self.backward_ended()
        while self.passes.owes_a_round:
            self.passes.begin_round()
            self.backward_ended()
        self._parts.background.wait()
        if self._forecast.may_skip and (vote := self._ask(self._ballot(intent))).is_void:
            return Averages(vote)
        if self._early is None:
            return self._careful_attempt(intent)
        is_stale = any(map(self._gradients.holds, self._names)) or (self.passes.any_late and self._has_left_early)
        (poll, attempt), self._early = self._early, None
        return self._conclude(poll, attempt, self.chunks_gone, self._ballot(intent, is_stale, self._has_left_early))

    def _careful_attempt(self, intent: Intent) -> Averages:
        """The node first makes sure that its shares are complete."""
        buckets = self._gradients.buckets
        if buckets and not self._gradients.are_visible:
            mine = torch.tensor([any(map(self._gradients.holds, each)) for each in buckets], device="cpu").long()
            by_rank = self._parts.layout.topology.neighbours.gather_lists(mine, f"{self._name}, the count of gradients")
            buckets = [bucket for bucket, held in zip(buckets, zip(*by_rank)) if any(held)]
        for bucket in buckets:
            self._gradients.take(bucket)()
        return self._conclude(*self._new_attempt(), 0, self._ballot(intent))

    def _conclude(self, poll: Poll, attempt: Attempt, first_chunk: int, ballot: Ballot) -> Averages:
        message, channel = attempt.last_message(first_chunk, ballot)
        changing = self._parts.buffers.changing
        if changing:
            own_values = self._parts.buffers.read(changing)
            message.put(buffers.KEY, self._parts.buffers.term(own_values, poll.link), buffers.BITS)
            self.sent["buffers"] += self._parts.buffers.wire_bytes(changing)
        poll.link.start(message, channel)
        poll.link.wait()
        numbers, by_rank = poll.read(attempt.figures())
        # Rounded, so that devices that add in another order still agree.
        norm = float(f"{math.hypot(*(row[0] for row in by_rank)):.7g}") / self.factor
        arrived = (own_values, message.read(buffers.KEY)[0]) if changing else None
        _, *figures = (sum(terms, 0.0) for terms in zip(*by_rank))
        return Averages(Vote.from_numbers(numbers), attempt, norm, figures, arrived)

    def _ask(self, ballot: Ballot) -> Vote:
        return Vote.from_numbers(self.new_poll().ask("a vote", ballot))

    def _ballot(self, intent: Intent, is_stale: bool = False, edits_count: bool = False) -> Ballot:
        """`edits_count` says whether the gradients that are watched have really been sent."""
        gradients, layout = self._gradients, self._parts.layout
        self.had_gradients = has_gradient = any(map(gradients.has, self._names))
        unused = [name for name in self._names if gradients.lacks(name)]
        numbers = vote_numbers(intent, has_gradient, self.passes.count, unused)
        edited = gradients.edited()
        overflowed = self._dropped_overflow if intent.skips else _has_overflowed(layout.own_parameters.values())
        is_irregular = self._was_irregular or self.passes.any_late or any(map(gradients.holds, self._names))
        on_host = [is_stale, is_irregular, False, False]
        on_device = [edited if edits_count else None, edited, self._parts.buffers.any_other_changed(), overflowed]
        if all(flag is None for flag in on_device):
            return Ballot([*numbers, *on_host])
        return Ballot(numbers, _either(on_host, on_device, layout.device))

    def _warn_if_changed(self) -> None:
        if self._has_changed:
            warnings.warn(
                f"Rank {world_rank()} changed its gradients after clip_grad_norm_, while other ranks went straight to "
                "step(). The step uses the gradients as they were. Call clip_grad_norm_ on every rank.",
                stacklevel=1,
            )

    def _new_attempt(self) -> tuple[Poll, Attempt]:
        poll = self.new_poll()
        return poll, self._strategy.new_attempt(poll, self.factor, self._has_only_norm)

    def _advance(self) -> None:
        """Go on through the fixed order, as far as the gradients allow."""
        if not self._gradients.are_readable_in_backward:
            return
        self._send_ready_chunks()
        while bucket := self.passes.next_bucket():
            self._watch(bucket)
            if self._early is not None or not self._gradients.are_visible:
                if self._is_patient and self._last_reduction is not None:
                    self._is_patient = bool(futures.wait([self._last_reduction], PATIENCE_SECONDS).done)
                self._last_reduction = self._submit(self._gradients.take(bucket))
            self._send_ready_chunks()

    def _send_ready_chunks(self) -> None:
        chunks = self._strategy.early_chunks
        while self.chunks_gone < len(chunks) and self.passes.are_final(chunks[self.chunks_gone]):
            if not self._gradients.buckets:
                self._watch(sorted(chunks[self.chunks_gone]))
            self._has_left_early = True
            self.chunks_gone += 1
            if self._early is not None:
                self._submit(partial(self._early[1].send_early, self.chunks_gone - 1))

    def _watch(self, names: Sequence[str]) -> None:
        """Gradients are watched even while they are held back, so that a loop that edits them is not tried again."""
        if not self._is_finishing:
            self._has_left_early |= self._gradients.are_visible
            self._gradients.watch(names)

    def _submit(self, job: Callable[[], None]) -> "futures.Future[None]":
        def run() -> None:
            with self._parts.workspace.arithmetic():
                job()

        return self._parts.background.submit(run)


def _has_overflowed(params: Iterable[Tensor]) -> Tensor | None:
    gradients = [local_part(param.grad).to_dense() for param in params if param.grad is not None]
    return torch.nn.utils.get_total_norm(gradients).isfinite().logical_not() if gradients else None


def _either(on_host: Sequence[bool], on_device: Sequence[Tensor | None], device: torch.device) -> Tensor:
    flags = upload(on_host, torch.bool, device)
    for flag, other in zip(flags.unbind(), on_device):
        if other is not None:
            flag.logical_or_(other.to(device))
    return flags
