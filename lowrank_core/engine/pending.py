"""Gets a step's cores and sketches averaged, beginning while the backward pass still runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.message import Message
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method.norm_sketch import CountSketch
from lowrank_core.planning.budget import Plan
from lowrank_core.planning.parcels import cut
from lowrank_core.spans import Span, block_elements

from .compressor import MatrixBatch
from .dense import DenseBatch


class Run(NamedTuple):
    """Neighbours in a batch that travel in one parcel."""

    batch: MatrixBatch
    members: Span

    @property
    def shards(self) -> Sequence[Shard]:
        return self.batch.shards[self.members.start : self.members.stop]


@dataclass
class Request:
    """What a step sends. It is known before the step's backward pass."""

    sides: dict[MatrixBatch, int | None]
    factor: float
    """Gradients are multiplied by this: a forecast of the clipping and the loss scale."""
    captured: bool
    """Whether the captured shares go along."""


@dataclass
class Averages:
    """A step's averages. Nothing has been changed yet, so the step can still be dropped."""

    request: Request
    norm: float = math.nan
    """Of the averaged gradient as backward made it, with any loss scale."""
    messages: list[Message] = field(default_factory=list)
    """The last also holds the dense gradients."""
    carriers: dict[MatrixBatch, dict[Run, Message]] = field(default_factory=dict)

    def read(self, batch: MatrixBatch, how: Callable[[Message, Run], Tensor]) -> Tensor:
        """The batch's cores or sketches, by `Message.get` or `Message.own`. Collective in the node."""
        parts = [how(self.carriers[batch][run], run) for run in sorted(self.carriers[batch])]
        return torch.cat(parts) if parts[1:] else parts[0]


class Exchange:
    """Parcels leave in a fixed order, each once its gradients have come as often as they ever did in a step.

    That is a guess. If more comes after all, on any rank, a flag in the last parcel makes every rank send again. So
    all ranks issue the same collectives, and the result does not depend on when a parcel left.
    """

    def __init__(
        self,
        layout: Layout,
        plan: Plan,
        matrices: Sequence[MatrixBatch],
        dense: Sequence[DenseBatch],
        request: Callable[[], Request],
        seed: int,
    ) -> None:
        self._layout, self._plan, self._matrices, self._dense, self._request = layout, plan, matrices, dense, request
        self._parcels = _runs(matrices, layout, plan)
        self._parcel_of = {s: i for i, parcel in enumerate(self._parcels) for run in parcel for s in run.shards}
        numel = sum(shard.info.numel for shard in self._parcel_of)
        self._sketch = CountSketch(numel, seed, layout.device, layout.dtype)
        self._arrivals: Counter[Shard] = Counter()
        self._expected: Counter[Shard] = Counter()
        self._averages: Averages | None = None
        self._stale = self._finishing = False
        self.sent: Counter[str] = Counter()
        """Message bytes by kind, for the reader to clear."""

    @property
    def begun(self) -> bool:
        return self._averages is not None

    def gradient_arrived(self, shard: Shard) -> None:
        if shard not in self._parcel_of:
            return
        self._arrivals[shard] += 1
        self._stale |= self._parcel_of[shard] < self._gone
        while self._expected and not self._finishing and self._gone < len(self._parcels) - 1:
            waited_for = (shard for run in self._parcels[self._gone] for shard in run.shards)
            if any(self._arrivals[shard] < self._expected[shard] for shard in waited_for):
                break
            self._send_next()

    def gradients_dropped(self) -> None:
        self._arrivals.clear()
        self._stale = self.begun

    def finish(self) -> Averages:
        """Collective."""
        self._finishing = True
        if self._layout.collector:
            self._layout.collector.finish()
        self._expected |= self._arrivals
        while True:
            while self._gone < len(self._parcels):
                self._send_next()
            averages, self._averages, self._stale = self._averages, None, False
            assert averages is not None
            self.complete(averages.messages)
            # The step's one wait for the device. Ranks must agree to the bit, so the sum is taken on the host.
            keys = [*self._dense, *(["norm"] if self._matrices else []), *(["stale"] if self._parcels[1:] else [])]
            values = torch.cat([averages.messages[-1].get(key).flatten() for key in keys]).cpu().double().numpy()
            if not (self._parcels[1:] and values[-1]):
                break
        averages.norm = math.sqrt((values * values).sum()) / averages.request.factor
        self._finishing = False
        return averages

    def message(self) -> Message:
        return Message(self._layout.topology, self._layout.dtype)

    def complete(self, messages: Sequence[Message]) -> None:
        with _naming_lost_peers():
            for stage in (Message.start, Message.relay, Message.wait):
                for message in messages:
                    stage(message)
        for message in messages:
            self.sent += message.bytes_by_kind()

    @property
    def _gone(self) -> int:
        return len(self._averages.messages) if self._averages else 0

    @torch.no_grad()
    def _send_next(self) -> None:
        averages = self._averages = self._averages or Averages(self._request())
        message, request = self.message(), averages.request
        with torch.autocast(self._layout.device.type, enabled=False):
            for run in self._parcels[self._gone]:
                side = request.sides[run.batch]
                shares = run.batch.project(run.members, side, request.factor)
                message.put(run, shares, run.batch.plan.bits, "cores" if side is None else "refresh")
                averages.carriers.setdefault(run.batch, {})[run] = message
            averages.messages.append(message)
            if self._gone == len(self._parcels):
                self._put_rest(message, request)
        with _naming_lost_peers():
            message.start()

    def _put_rest(self, message: Message, request: Request) -> None:
        layout, start = self._layout, 0
        for dense in self._dense:
            message.put(dense, dense.gradients().mul_(request.factor), self._plan.dense_bits, "dense")
        for shard in (shard for batch in self._matrices for shard in batch.shards):
            gradient, offset = shard.gradient(), start + shard.gradient_span.start
            for part in () if gradient is None else gradient.split(block_elements(layout.device)):
                self._sketch.add(part.to(layout.device, layout.dtype), offset)
                offset += len(part)
            start += shard.info.numel
        if self._matrices:
            message.put("norm", self._sketch.take()[None].mul_(request.factor), self._plan.norm_bits, "control")
        if self._parcels[1:]:
            message.put("stale", torch.full((1, 1), float(self._stale), device=layout.device), 16, "control")
        if request.captured:
            # Every rank has these already, but other devices may round them otherwise, and decisions must not differ.
            captured = torch.cat([batch.state.gather("captured")["captured"] for batch in self._matrices]).T
            message.put("captured", captured * (layout.topology.local_rank == 0), 16, "control")


def _runs(batches: Sequence[MatrixBatch], layout: Layout, plan: Plan) -> list[list[Run]]:
    """What each parcel holds. A batch spans layers, so it may be spread over several."""
    infos = [shard.info for shard in layout.shards]
    pieces = [parcel.matrices for parcel in cut(infos, plan)] if layout.topology.nodes > 1 else [list(plan.matrices)]
    parcel_of = {name: index for index, names in enumerate(pieces) for name in names}
    runs: list[list[Run]] = [[] for _ in pieces]
    for batch in batches:
        members = Span(0, 0)
        for index, alike in groupby(parcel_of[shard.info.name] for shard in batch.shards):
            members = Span(members.stop, members.stop + len(list(alike)))
            runs[index].append(Run(batch, members))
    return runs


@contextmanager
def _naming_lost_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RuntimeError(
            f"Rank {world_rank()} lost a peer: another worker died, or did not reach this step within the process "
            f"group's timeout. Restart from the last checkpoint. ({error})"
        ) from error
