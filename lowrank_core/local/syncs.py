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
from lowrank_core.devices import upload
from lowrank_core.engine.vote import NAME_LENGTH, name_numbers, require_name
from lowrank_core.layout.shard import Layout
from lowrank_core.links.link import Transfer
from lowrank_core.links.message import Message
from lowrank_core.links.process_group import ProcessGroupLink, sent_per_byte
from lowrank_core.log import phase
from lowrank_core.method.outliers import LARGEST_NORM, find_outliers
from lowrank_core.planning.syncs import Fragment, SyncPlan
from lowrank_core.stats import Stats

from .envelope import Envelope, envelopes
from .limits import DeltaLimits
from .shared import Arrived, SharedWeights


class Outcome(NamedTuple):
    """Of a sync. But for `shares`, it is the same on every rank."""

    norms: list[float]
    """Of each node's delta."""
    limits: list[float]
    """The most that each node's optimizer can have made of that norm."""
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
    transfer: Transfer | None = None
    """It is None if the outcome came from a checkpoint."""
    replaced: set[str] = field(default_factory=set)
    """Parameters that have been given other weights since."""

    @cached_property
    def outcome(self) -> Outcome:
        """Waits for the other nodes, with no collective in this one."""
        return self.wait()


class Syncs:
    def __init__(self, plan: SyncPlan, delay: int, layout: Layout, shared: SharedWeights) -> None:
        self._plan, self._delay, self._layout, self._shared = plan, delay, layout, shared
        self.link = ProcessGroupLink(layout.topology, layout.device, layout.dtype, channels=delay)
        self.steps = 0
        """Skipped ones too, so it is the same on every node."""
        self.limits = DeltaLimits(plan.parts)
        self.in_flight: deque[Flight] = deque()

    def advance(self, stats: Stats) -> None:
        """After every step. Collective in the node."""
        self.steps += 1
        while self.in_flight and self.in_flight[0].step + self._delay <= self.steps:
            with phase("land sync"):
                self._land(self.in_flight.popleft(), stats)
        part, turn = self._plan.part_after(self.steps)
        if part:
            with phase("send sync"):
                self.in_flight.append(self._leave(self._part_index(self.steps), part, turn, stats))

    def finish(self, stats: Stats) -> None:
        """Collective. Lands all that is in flight, and then gives every node the mean of all nodes' weights."""
        while self.in_flight:
            self._land(self.in_flight.popleft(), stats)
        for index, part in enumerate(self._plan.whole_parts()):
            # An outlier has been dropped when its sync is over, so the second try loses nothing of the other nodes'.
            for _ in range(2 if part else 0):
                flight = self._leave(index, part, 0, stats)
                if self._is_sound(flight, index, stats):
                    self._shared.step(part, self._unpack(flight), plain=True)
                    break
        self._shared.overwrite_own()

    def abandon(self) -> None:
        """Nothing is lost by that: a delta stays in the node's weights until its sync lands."""
        self.link.wait()
        for flight in self.in_flight:
            self.limits.sync_ended(self._part_index(flight.step), LARGEST_NORM)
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

    def _part_index(self, step: int) -> int:
        return (step - 1) % len(self._plan.parts)

    def _measure(self, index: int, part: Sequence[Fragment]) -> tuple[Tensor, Tensor, Tensor]:
        """For a sync that leaves now: the delta's norm, its limit, and the shared weights' fingerprint."""
        norm, weights_norm, fingerprint = self._shared.measure(part)
        limit = self.limits.limit(index, weights_norm)
        self.limits.sync_left(index)
        return norm.nan_to_num(2 * LARGEST_NORM).clamp_max(2 * LARGEST_NORM), limit.nan_to_num(), fingerprint

    def _leave(self, index: int, part: Sequence[Fragment], turn: int, stats: Stats) -> Flight:
        link, topology = self.link, self._layout.topology
        name = f"the sync after step {self.steps} of optimizer {topology.lease.name}"
        message = Message(name, self._header(name, *self._measure(index, part)))
        packed = envelopes(part, turn, self._layout)
        for bits, envelope in packed.items():
            message.put(bits, envelope.pack(self._shared.delta)[None], bits)
        transfer = link.start(message, self.steps % self._delay)

        share, sent = sent_per_byte(max(2, link.nodes)), stats.bytes_by_kind
        payload = sum(envelope.blocks * codec.block_bytes(bits) for bits, envelope in packed.items())
        sent["deltas"] = sent.get("deltas", 0.0) + share * payload
        sent["control"] += max(1, link.nodes - 1) * topology.node_size * message.header.nbytes

        def wait() -> Outcome:
            link.wait(transfer)
            assert message.reply is not None
            header = message.reply.header.tolist()
            require_name(name, header[:NAME_LENGTH])
            highest, negated_lowest, *by_node = header[NAME_LENGTH:]
            shares = {bits: (mean[0], own[0]) for bits in packed for mean, own in [message.read(bits)]}
            return Outcome(by_node[::2], by_node[1::2], highest != -negated_lowest, shares)

        return Flight(self.steps, part, packed, wait, transfer)

    def _header(self, name: str, norm: Tensor, limit: Tensor, fingerprint: Tensor) -> Tensor:
        """Nodes get the largest of each entry, so each puts its norm and its limit in a place of its own."""
        by_node = norm.new_zeros(self.link.nodes, 2)
        by_node[self.link.node] = torch.stack([norm, limit])
        named = upload(name_numbers(name), norm.dtype, norm.device)
        return torch.cat([named, torch.stack([fingerprint, -fingerprint]), by_node.flatten()]).float()

    def _land(self, flight: Flight, stats: Stats) -> None:
        if self._is_sound(flight, self._part_index(flight.step), stats):
            part = [fragment for fragment in flight.part if fragment.name not in flight.replaced]
            self._shared.step(part, self._unpack(flight))

    def _unpack(self, flight: Flight) -> list[Arrived]:
        shares = flight.outcome.shares
        return [each for bits, envelope in flight.envelopes.items() for each in envelope.unpack(*shares[bits])]

    def _is_sound(self, flight: Flight, index: int, stats: Stats) -> bool:
        """If not, all nodes leave the sync out, and mend its cause. The others' deltas stay in their weights."""
        if flight.transfer is not None:
            self.link.wait_as_node(flight.transfer)
        (norms, limits, replicas_differ, _), me = flight.outcome, self.link.node
        outliers = find_outliers(norms, limits)
        if outliers:
            stats.rejected_syncs += 1
        if me in outliers:
            self._drop_outlier(index, f"node {me}")
        else:  # Among three nodes or more, each also takes on what it rounded off the mean of all deltas.
            self.limits.sync_ended(index, norms[me] + (0 if outliers else sum(norms) / 2))
        if replicas_differ:
            self._repair(stats)
        return not outliers and not replicas_differ

    def _drop_outlier(self, index: int, who: str) -> None:
        part = self._plan.parts[index]
        self._shared.drop_delta(part)
        self.limits.sync_ended(index, 0.0)
        self._warn(
            f"some weights of {who}, from {part[0].name} to {part[-1].name}, were not finite, or had moved further "
            "than its optimizer can move them. It goes on from the shared weights there, which are unharmed. Suspect "
            "its devices, or code that changes weights on that node alone."
        )

    def _repair(self, stats: Stats) -> None:
        self.abandon()
        if self.link.node == 0:
            self._shared.begin_from_own(self._shared.weights)
            self._warn(
                "the shared weights differed between nodes, and all go on from the first node's weights. Suspect code "
                "that loads or initializes other weights on each node, or faulty hardware."
            )
        _, sent = self.link.reconcile(self._shared.tensors(), f"the check of shared weights after step {self.steps}")
        self._shared.overwrite_own()
        stats.bytes_by_kind["control"] += sent * self._layout.topology.node_size
        stats.repairs += 1

    def _warn(self, what: str) -> None:
        if self._layout.topology.local_rank == 0:
            warnings.warn(f"At step {self.steps}, {what}", stacklevel=1)
