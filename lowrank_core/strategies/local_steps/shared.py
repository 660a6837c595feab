"""The weights that all nodes agree on, beside this node's own. Each rank keeps the span that it has of the model."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.comm.collectives import all_gather
from lowrank_core.engine.parts import Parts
from lowrank_core.layout.shard import Shard
from lowrank_core.method.outer import outer_defaults, outer_step
from lowrank_core.planning.syncs import Fragment
from lowrank_core.spans import Span

from .idle import IdleWeights

FINGERPRINTS = (1 << 24) - 3
"""A prime that a header's fp32 holds exactly."""


class Arrived(NamedTuple):
    """What has arrived of one window, on this rank's span."""

    name: str
    span: Span
    mean: Tensor
    sent: Tensor
    """What arrived of this node's delta."""


class Measurement(NamedTuple):
    """Three numbers on the device, which describe one part of the model for the whole node."""

    delta_norm: Tensor
    weights_norm: Tensor
    fingerprint: Tensor
    """It is taken of the shared weights, and no sharding changes it."""


class SharedWeights:
    """A node's *delta* is the shared weights less its own: all that it has learnt and not yet sent."""

    def __init__(self, parts: Parts) -> None:
        self._masters, self._workspace, self._settings = parts.masters, parts.workspace, parts.settings
        self._shards, self._offload = {shard.name: shard for shard in parts.shards}, parts.workspace.offload
        me, spans = parts.layout.topology.local_rank, parts.layout.node_spans
        self._on_an_earlier_rank = {s.name for s in parts.shards if s.weight_span in spans[s.name].weight[:me]}
        """Tensor parallelism gives several ranks the same span of some weights."""
        dtype = parts.workspace.dtype
        self.weights = {shard: self._offload.zeros((shard.weight_span.length,), dtype) for shard in parts.shards}
        half = dtype if dtype == torch.float64 else torch.bfloat16
        self.momenta = {shard: self._offload.zeros((shard.weight_span.length,), half) for shard in parts.shards}
        self.idle = IdleWeights(parts)
        self.outer: tuple[float, float] | None = None
        """The outer rate and momentum, where the settings give none."""

    def choose_outer_step(self, node_momentum: float) -> None:
        """What the settings leave open follows from the momentum of the node's optimizer at its first step."""
        self.outer = outer_defaults(node_momentum)

    def outer_step_in_use(self) -> tuple[float, float]:
        assert self.outer is not None
        settings, (lr, momentum) = self._settings, self.outer
        return settings.outer_lr or lr, momentum if settings.outer_momentum is None else settings.outer_momentum

    def wait_for_copies(self) -> None:
        """Before `weights` and `momenta` are used from outside."""
        self._offload.wait()

    def tensors(self) -> list[Tensor]:
        self._offload.wait()
        return [*self.weights.values(), *self.momenta.values()]

    def begin_from_own(self, shards: Iterable[Shard]) -> None:
        self._offload.wait()
        for shard in shards:
            for block in self._blocks(shard.weight_span):
                block.within(shard.weight_span).of(self.weights[shard]).copy_(self._masters.value(shard, block))
            self.momenta[shard].zero_()
            self.idle.deferred.pop(shard, None)

    def overwrite_own(self) -> None:
        self.idle.deferred.clear()
        for shard, shared in self.weights.items():
            self._masters.write(shard, shared)

    def delta(self, name: str, span: Span) -> Tensor:
        """Return the delta on this rank's part of `span`."""
        shard = self._shards[name]
        mine = shard.weight_span.overlap(span)
        with self._offload.on_device(mine.within(shard.weight_span).of(self.weights[shard]), False) as shared:
            return shared - self.idle.weight(shard, mine)

    def read(self, of_momentum: bool, name: str, span: Span) -> Tensor:
        """Return a copy of the shared weights, or of the outer momentum, on this rank's part of `span`."""
        shard = self._shards[name]
        local = shard.weight_span.overlap(span).within(shard.weight_span)
        with self._offload.on_device(local.of((self.momenta if of_momentum else self.weights)[shard]), False) as values:
            return values.to(self._workspace.dtype, copy=True)

    def replace(self, name: str, span: Span, weights: Tensor, momentum: Tensor) -> None:
        """Take these shared weights for a span of this rank's, and keep the delta."""
        shard = self._shards[name]
        for block in self._blocks(span):
            local, new = block.within(shard.weight_span), block.within(span)
            with (
                self._offload.on_device(local.of(self.weights[shard])) as shared,
                self._masters.changing(shard, block) as master,
            ):
                master.sub_(shared).add_(shared.copy_(new.of(weights)))
            with self._offload.on_device(local.of(self.momenta[shard])) as buffer:
                buffer.copy_(new.of(momentum))
        self._offload.end_pass()

    def hide_delta(self, step: int) -> None:
        """Give the model the shared weights. The delta comes back into it at the node's next step."""
        deltas = {shard: self.delta(name, shard.weight_span) for name, shard in self._shards.items()}
        self.overwrite_own()
        self.idle.deferred |= deltas
        self.idle.last_used = dict.fromkeys(self._shards, step) | self.idle.last_used

    def measure(self, part: Sequence[Fragment]) -> Measurement:
        """Collective in the node."""
        squares = torch.zeros(2, dtype=torch.float64, device=self._workspace.device)
        bits = torch.zeros(1, dtype=torch.int64, device=self._workspace.device)
        for shard, block in self._blocks_of(part):
            if shard.name in self._on_an_earlier_rank:
                continue
            with self._offload.on_device(block.within(shard.weight_span).of(self.weights[shard]), False) as shared:
                delta_norm = torch.linalg.vector_norm(shared - self.idle.weight(shard, block))
                squares += torch.stack([delta_norm, torch.linalg.vector_norm(shared)]).double().square()
                bits += shared.view(torch.int32).sum() % FINGERPRINTS
        totals = all_gather(torch.cat([squares, bits.double()]), self._workspace.node).sum(0)
        return Measurement(totals[0].sqrt(), totals[1].sqrt(), totals[2] % FINGERPRINTS)

    def drop_delta(self, part: Sequence[Fragment]) -> None:
        """Give the node the shared weights of this part, and leave the rest of its weights alone."""
        for shard, block in self._blocks_of(part):
            with (
                self._offload.on_device(block.within(shard.weight_span).of(self.weights[shard]), False) as shared,
                self._masters.changing(shard, block) as master,
            ):
                master.copy_(shared)
            if shard in self.idle.deferred:
                block.within(shard.weight_span).of(self.idle.deferred[shard]).zero_()
        self._offload.end_pass()

    def step(
        self, part: Sequence[Fragment], arrived: Sequence[Arrived], plain: bool = False, idle: Container[str] = ()
    ) -> None:
        """Take the outer step; or if `plain`, just the mean. The node keeps what it has not sent, and has learnt since.

        The model does not show the change of the parameters in `idle` yet.
        """
        for shard, block in self._blocks_of(part):
            change = self._step_block(shard, block, [each for each in arrived if each.name == shard.name], plain)
            if shard.name in idle:
                self.idle.defer(shard, block, change)
                continue
            with self._masters.changing(shard, block) as master:
                master.sub_(change)
        self._offload.end_pass()

    def _step_block(self, shard: Shard, block: Span, windows: Sequence[Arrived], plain: bool) -> Tensor:
        """Change the shared weights, and return what to subtract from the node's own."""
        local, change = block.within(shard.weight_span), self._workspace.zeros(block.length)
        overlaps = [(common, each) for each in windows if (common := each.span.overlap(block)).length]
        for common, window in overlaps:
            common.within(block).of(change).copy_(common.within(window.span).of(window.mean))
        if not plain:
            with self._offload.on_device(local.of(self.momenta[shard])) as buffer:
                change = outer_step(change, buffer, *self.outer_step_in_use())
        with self._offload.on_device(local.of(self.weights[shard])) as shared:
            shared.sub_(change)
        for common, window in overlaps:
            common.within(block).of(change).sub_(common.within(window.span).of(window.sent))
        return change

    def _blocks_of(self, part: Sequence[Fragment]) -> Iterator[tuple[Shard, Span]]:
        """Go through all that this rank holds of a part."""
        for name, span, *_ in part:
            shard = self._shards[name]
            for block in self._blocks(span.overlap(shard.weight_span)):
                yield shard, block

    def _blocks(self, span: Span) -> Iterator[Span]:
        return span.blocks(self._workspace.tactics.block_elements)
