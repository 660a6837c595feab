"""The syncs of local steps. One leaves after every step, travels in the background, and lands a fixed time later."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowrank_core.comm import codec
from lowrank_core.comm.link import ProcessGroupLink, sent_per_byte
from lowrank_core.comm.message import Message
from lowrank_core.devices import upload
from lowrank_core.engine.vote import NAME_LENGTH, name_numbers, require_name
from lowrank_core.layout.shard import Layout
from lowrank_core.method.wild import LARGEST_NORM, usual_norm, wild_nodes
from lowrank_core.planning.syncs import Fragment, SyncPlan
from lowrank_core.stats import Stats

from .envelope import Envelope, envelopes
from .shared import Arrived, SharedWeights


class Outcome(NamedTuple):
    """Of a sync. But for `shares`, it is the same on every rank."""

    norms: list[float]
    """Of each node's delta."""
    replicas_differ: bool
    shares: dict[int, tuple[Tensor, Tensor]]
    """For each envelope, this rank's share of the mean, and of what arrived of this node's delta."""


@dataclass
class Flight:
    step: int
    """After which it left."""
    part: Sequence[Fragment]
    envelopes: dict[int, Envelope]
    wait: Callable[[], Outcome]
    replaced: set[str] = field(default_factory=set)
    """Parameters that have been given other weights since."""

    @cached_property
    def outcome(self) -> Outcome:
        """Waits for the other nodes, with no collective in this one."""
        return self.wait()


class Syncs:
    def __init__(self, plan: SyncPlan, delay: int, layout: Layout, shared: SharedWeights) -> None:
        self._plan, self._delay, self._layout, self._shared = plan, delay, layout, shared
        self.link = ProcessGroupLink(layout.topology.slow, layout.device, layout.dtype, channels=delay)
        self.steps = 0
        """Skipped ones too, so it is the same on every node."""
        self.usual_norms = [0.0] * len(plan.parts)
        self.in_flight: deque[Flight] = deque()

    def advance(self, stats: Stats) -> None:
        """After every step. Collective in the node."""
        self.steps += 1
        while self.in_flight and self.in_flight[0].step + self._delay <= self.steps:
            self._land(self.in_flight.popleft(), stats)
        part, turn = self._plan.part_after(self.steps)
        if part:
            self.in_flight.append(self._leave(part, turn, stats))

    def finish(self, stats: Stats) -> None:
        """Collective. Lands all that is in flight, and then gives every node the mean of all nodes' weights."""
        while self.in_flight:
            self._land(self.in_flight.popleft(), stats)
        for index, part in enumerate(self._plan.whole_parts()):
            # A wild node has been healed when its sync is over, so the second try loses nothing of the others'.
            for _ in range(2 if part else 0):
                flight = self._leave(part, 0, stats)
                if self._is_sound(flight.outcome, index, stats):
                    self._shared.step(part, self._unpack(flight), plain=True)
                    break
        self._shared.overwrite_own()

    def abandon(self) -> None:
        """Nothing is lost by that: a delta stays in the node's weights until its sync lands."""
        self.link.wait()
        self.in_flight.clear()

    def saved(self) -> dict[str, Any]:
        """For a checkpoint: this node's place in a run of sites."""
        return {}

    def resume(self, saved: dict[str, Any]) -> None:
        """From what `saved` gave."""

    def flight_after(self, step: int, outcome: Outcome) -> Flight:
        """One that was saved in a checkpoint."""
        part, turn = self._plan.part_after(step)
        return Flight(step, part, envelopes(part, turn, self._layout), lambda: outcome)

    def _leave(self, part: Sequence[Fragment], turn: int, stats: Stats) -> Flight:
        link, topology = self.link, self._layout.topology
        name = f"the sync after step {self.steps} of optimizer {topology.lease.name}"
        message = Message(self._header(name, *self._shared.measure(part)))
        packed = envelopes(part, turn, self._layout)
        for bits, envelope in packed.items():
            message.put(bits, envelope.pack(self._shared.delta)[None], bits)
        wait_for_reply = link.start(message, self.steps % self._delay)

        share, sent = sent_per_byte(max(2, link.nodes)), stats.bytes_by_kind
        payload = sum(envelope.blocks * codec.block_bytes(bits) for bits, envelope in packed.items())
        sent["deltas"] = sent.get("deltas", 0.0) + share * payload
        sent["control"] += max(1, link.nodes - 1) * topology.node_size * message.header.nbytes

        def wait() -> Outcome:
            wait_for_reply()
            assert message.reply is not None
            header = message.reply.header.tolist()
            require_name(name, header[:NAME_LENGTH])
            highest, negated_lowest, *norms = header[NAME_LENGTH:]
            shares = {bits: (mean[0], own[0]) for bits in packed for mean, own in [message.read(bits)]}
            return Outcome(norms, highest != -negated_lowest, shares)

        return Flight(self.steps, part, packed, wait)

    def _header(self, name: str, norm: Tensor, fingerprint: Tensor) -> Tensor:
        """Nodes get the largest of each entry, so each puts its norm in a place of its own."""
        norms = norm.new_zeros(self.link.nodes)
        norms[self.link.node] = norm.nan_to_num(LARGEST_NORM * 2).clamp_max(LARGEST_NORM * 2)
        named = upload(name_numbers(name), norm.dtype, norm.device)
        return torch.cat([named, torch.stack([fingerprint, -fingerprint]), norms]).float()

    def _land(self, flight: Flight, stats: Stats) -> None:
        index = (flight.step - 1) % len(self._plan.parts)
        if self._is_sound(flight.outcome, index, stats):
            self.usual_norms[index] = usual_norm(flight.outcome.norms)
            part = [fragment for fragment in flight.part if fragment.name not in flight.replaced]
            self._shared.step(part, self._unpack(flight))

    def _unpack(self, flight: Flight) -> list[Arrived]:
        shares = flight.outcome.shares
        return [each for bits, envelope in flight.envelopes.items() for each in envelope.unpack(*shares[bits])]

    def _is_sound(self, outcome: Outcome, part: int, stats: Stats) -> bool:
        """If not, all nodes leave the sync out, and mend its cause."""
        wild = wild_nodes(outcome.norms, self.usual_norms[part])
        if wild:
            stats.rejected_syncs += 1
        if self.link.node in wild:
            self._heal(f"node {self.link.node}")
        if outcome.replicas_differ:
            self._repair(stats)
        return not wild and not outcome.replicas_differ

    def _heal(self, who: str) -> None:
        self._shared.overwrite_own()
        self._warn(
            f"the weights of {who} were not finite, or had moved far more than the others'. It goes on from the shared "
            "weights, which are unharmed. If this recurs, suspect its data or its devices."
        )

    def _repair(self, stats: Stats) -> None:
        self.abandon()
        if self.link.node == 0:
            self._shared.begin_from_own(self._shared.weights)
            self._warn(
                "the shared weights differed between nodes, and all go on from the first node's weights. Suspect code "
                "that loads or initializes other weights on each node, or faulty hardware."
            )
        _, sent = self.link.reconcile(self._shared.tensors())
        self._shared.overwrite_own()
        stats.bytes_by_kind["control"] += sent * self._layout.topology.node_size
        stats.repairs += 1

    def _warn(self, what: str) -> None:
        if self._layout.topology.local_rank == 0:
            warnings.warn(f"At step {self.steps}, {what}", stacklevel=1)
