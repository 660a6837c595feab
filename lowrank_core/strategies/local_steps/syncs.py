"""The syncs of local steps. One leaves after every step, travels in the background, and lands a fixed time later."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowrank_core.devices import upload
from lowrank_core.engine import buffers
from lowrank_core.engine.parts import Parts
from lowrank_core.engine.vote import NAME_LENGTH, name_numbers, require_name
from lowrank_core.links.link import Transfer
from lowrank_core.links.message import Message
from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.log import phase
from lowrank_core.method.outliers import LARGEST_NORM, find_outliers
from lowrank_core.planning.syncs import Fragment, SyncPlan
from lowrank_core.stats import Stats

from .limits import DeltaLimits
from .packing import Packing, packings
from .shared import Arrived, SharedWeights


class Outcome(NamedTuple):
    """What a sync has brought. But for the tensors, it is the same on every rank."""

    norms: list[float]
    """The norm of each node's delta."""
    limits: list[float]
    """The most that each node's optimizer can have made of that norm."""
    replicas_differ: bool
    shares: dict[int, tuple[Tensor, Tensor]]
    """For each packing, this rank's share of the mean, and of what arrived of this node's delta."""
    last_used: Sequence[float]
    """For each fragment, the last step in which any node had a gradient for it."""
    changed_buffers: Sequence[str] = ()
    """Those that any node has seen change, if the sync has asked."""
    first_buffers: Tensor | None = None
    """This rank's share of the first node's values of the sync's buffers."""


@dataclass
class Sync:
    step: int
    """The step after which it left."""
    part: Sequence[Fragment]
    packings: dict[int, Packing]
    wait: Callable[[], Outcome] | None
    buffers: Sequence[str]
    """Those that were known to change when it left. The first part's syncs carry them."""
    own_buffers: Tensor | None = None
    transfer: Transfer | None = None
    message: Message | None = None
    """Both are None if the outcome came from a checkpoint."""
    replaced: set[str] = field(default_factory=set)
    """Parameters that have been given other weights since."""

    @cached_property
    def outcome(self) -> Outcome:
        """Wait for the other nodes, with no collective in this one."""
        assert self.wait is not None
        return self.wait()


class Syncs:
    def __init__(self, plan: SyncPlan, parts: Parts, shared: SharedWeights) -> None:
        assert parts.settings.sync_delay is not None
        self._plan, self._delay, self._layout, self._shared = plan, parts.settings.sync_delay, parts.layout, shared
        self.link, self._buffers = parts.new_link(channels=self._delay), parts.buffers
        self.changing_buffers: Sequence[str] = ()
        """All nodes know that these change."""
        self.steps = 0
        """It counts skipped steps too, so it is the same on every node."""
        self.limits = DeltaLimits(plan.parts)
        self.in_flight: deque[Sync] = deque()

    def advance(self, stats: Stats) -> None:
        """After every step. Collective in the node."""
        self.steps += 1
        while self.in_flight and self.in_flight[0].step + self._delay <= self.steps:
            with phase("land sync"):
                self._land(self.in_flight.popleft(), stats)
        part, turn = self._plan.part_after(self.steps, self._buffers.wire_bytes(self.changing_buffers))
        if part:
            with phase("send sync"):
                self.in_flight.append(self._leave(self._plan.index_after(self.steps), part, turn, stats))

    def land_all(self, stats: Stats) -> None:
        while self.in_flight:
            self._land(self.in_flight.popleft(), stats)

    def adopt(self, plan: SyncPlan) -> None:
        """Its parts overlap the old ones, so a sync that was still in flight would count some deltas twice."""
        assert not self.in_flight
        self._plan, self.limits = plan, DeltaLimits(plan.parts)
        self.limits.resume(None)

    def finish(self, stats: Stats) -> None:
        """Collective. Lands all that is in flight, and then gives every node the mean of all nodes' weights."""
        self.land_all(stats)
        if self._buffers.names:  # An empty sync tells all nodes which buffers the first part's has to carry.
            self._take_buffers(self._leave(0, [], 0, stats))
        for index, part in enumerate(self._plan.whole_parts()):
            # An outlier has been dropped when its sync is over, so the second try loses nothing of the other nodes'.
            for _ in range(2 if part else 0):
                sync = self._leave(index, part, 0, stats)
                if self._is_sound(sync, index, stats):
                    self._shared.step(part, self._unpack(sync), plain=True)
                    break
        self._shared.overwrite_own()

    def abandon(self) -> None:
        """Give up the syncs in flight. Nothing is lost: a delta stays in the node's weights until its sync lands."""
        self.link.wait()
        for sync in self.in_flight:
            self.limits.sync_ended(self._plan.index_after(sync.step), LARGEST_NORM)
        self.in_flight.clear()

    def saved(self) -> dict[str, Any]:
        """For a checkpoint: this node's place in a run of sites."""
        return {}

    def resume(self, saved: dict[str, Any]) -> None:
        """Go on from what `saved` gave."""

    def saved_sync(self, step: int, changing_buffers: Sequence[str]) -> Sync:
        """Return a sync that was in flight when a checkpoint was saved. The caller sets its outcome."""
        part, turn = self._plan.part_after(step, self._buffers.wire_bytes(changing_buffers))
        return Sync(step, part, packings(part, turn, self._layout), None, changing_buffers)

    def _measure(self, index: int, part: Sequence[Fragment]) -> tuple[Tensor, Tensor, Tensor]:
        """For a sync that leaves now: the delta's norm, its limit, and the shared weights' fingerprint."""
        norm, weights_norm, fingerprint = self._shared.measure(part)
        limit = self.limits.limit(index, weights_norm)
        if part:
            self.limits.sync_left(index)
        return norm.nan_to_num(2 * LARGEST_NORM).clamp_max(2 * LARGEST_NORM), limit.nan_to_num(), fingerprint

    def _leave(self, index: int, part: Sequence[Fragment], turn: int, stats: Stats) -> Sync:
        link, topology = self.link, self._layout.topology
        name = f"the sync after step {self.steps} of optimizer {topology.reservation.name}"
        asked = self._buffers.names if index == 0 else []
        news: list[float] = [each in self._buffers.changing for each in asked]
        news += [self._shared.idle.last_used.get(fragment.name, self.steps) for fragment in part]
        message = Message(name, self._header(name, news, *self._measure(index, part)), self._plan.codec)
        packed = packings(part, turn, self._layout)
        for bits, packing in packed.items():
            message.put(bits, packing.pack(self._shared.delta)[None], bits)
        share, sent = sent_per_byte(max(2, link.nodes)), stats.bytes_by_kind
        own_buffers = self._buffers.read(self.changing_buffers) if asked and self.changing_buffers else None
        if own_buffers is not None:
            message.put(buffers.KEY, self._buffers.term(own_buffers, link), buffers.BITS)
            sent["buffers"] = sent.get("buffers", 0.0) + share * self._buffers.wire_bytes(self.changing_buffers)
        transfer = link.start(message, self.steps % self._delay)

        payload = sum(packing.blocks * self._plan.codec.block_bytes(bits) for bits, packing in packed.items())
        sent["deltas"] = sent.get("deltas", 0.0) + share * payload
        sent["control"] += max(1, link.nodes - 1) * topology.node_size * message.header.nbytes

        def wait() -> Outcome:
            link.wait(transfer)
            assert message.reply is not None
            header = message.reply.header.tolist()
            require_name(name, header[:NAME_LENGTH])
            changed_anywhere = [each for each, flag in zip(asked, header[NAME_LENGTH:]) if flag]
            last_used = header[NAME_LENGTH + len(asked) : NAME_LENGTH + len(news)]
            highest, negated_lowest, *by_node = header[NAME_LENGTH + len(news) :]
            shares = {bits: (mean[0], own[0]) for bits in packed for mean, own in [message.read(bits)]}
            first_buffers = None if own_buffers is None else message.read(buffers.KEY)[0][0]
            differ = highest != -negated_lowest
            return Outcome(by_node[::2], by_node[1::2], differ, shares, last_used, changed_anywhere, first_buffers)

        return Sync(self.steps, part, packed, wait, self.changing_buffers, own_buffers, transfer, message)

    def _header(self, name: str, news: list[float], norm: Tensor, limit: Tensor, fingerprint: Tensor) -> Tensor:
        """Nodes get the largest of each entry, so each puts its norm and its limit in a place of its own."""
        by_node = norm.new_zeros(self.link.nodes, 2)
        by_node[self.link.node] = torch.stack([norm, limit])
        named = upload([*name_numbers(name), *news], norm.dtype, norm.device)
        return torch.cat([named, torch.stack([fingerprint, -fingerprint]), by_node.flatten()]).float()

    def _land(self, sync: Sync, stats: Stats) -> None:
        if self._is_sound(sync, self._plan.index_after(sync.step), stats):
            part = [fragment for fragment in sync.part if fragment.name not in sync.replaced]
            last_used = {fragment.name: int(step) for fragment, step in zip(sync.part, sync.outcome.last_used)}
            self._shared.step(part, self._unpack(sync), idle=self._shared.idle.take_news(last_used))
        if sync.message is not None and sync.message.reply is not None:
            self.link.gauge.agreed = sync.message.reply.reading

    def _unpack(self, sync: Sync) -> list[Arrived]:
        shares = sync.outcome.shares
        return [each for bits, packing in sync.packings.items() for each in packing.unpack(*shares[bits])]

    def _take_buffers(self, sync: Sync) -> None:
        """Wait for the sync, and take the first node's buffers if it has them. Collective in the node."""
        if sync.transfer is not None:
            self.link.wait_as_node(sync.transfer)
        *_, changed_buffers, first_buffers = sync.outcome
        if sync.own_buffers is not None and first_buffers is not None:
            self._buffers.write(sync.buffers, sync.own_buffers, first_buffers)
        self.changing_buffers = changed_buffers or self.changing_buffers

    def _is_sound(self, sync: Sync, index: int, stats: Stats) -> bool:
        """Return whether the sync may land. If not, mend the cause. The nodes' deltas then stay in their weights."""
        self._take_buffers(sync)
        (norms, limits, replicas_differ, *_), me = sync.outcome, self.link.node
        outliers = find_outliers(norms, limits)
        if outliers:
            stats.rejected_syncs += 1
        if me in outliers:
            self._shared.drop_delta(self._plan.parts[index])
            self.limits.sync_ended(index, 0.0)
            self._warn_of_outlier(index, f"node {me}")
        else:  # Among three nodes or more, each also takes on what it rounded off the mean of all deltas.
            self.limits.sync_ended(index, norms[me] + (0 if outliers else sum(norms) / 2))
        if replicas_differ:
            self._repair(stats)
        return not outliers and not replicas_differ

    def _warn_of_outlier(self, index: int, who: str) -> None:
        part = self._plan.parts[index]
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
