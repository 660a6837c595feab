"""One step for the whole model, the same on every back end: project, exchange, update, lift."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from . import published
from .collectives import world_rank
from .dense import DenseBatch
from .grad_norm import CountSketch
from .matrices import MatrixBatch
from .plan import make_plan
from .replicas import reconcile
from .schedule import Schedule
from .settings import Settings
from .shard import Layout, Shard
from .spans import BLOCK_ELEMENTS
from .stats import Stats
from .wire import Message, sent_per_byte

ADAPT_EVERY = 16
BATCH_ELEMENTS = 1 << 24
LARGEST_NORM = 1e15
"""Beyond this, squares overflow fp32, so the gradient counts as infinite."""


@dataclass
class Exchanged:
    """A step whose averages have arrived. Nothing has been changed yet, so it can still be dropped."""

    norm: float
    clip: float
    factor: float
    """What local gradients are multiplied by: it undoes the loss scale, and clips."""
    sides: list[int | None]
    header: Message
    cores: Message

    @property
    def finite(self) -> bool:
        return self.norm < LARGEST_NORM


class Engine:
    def __init__(self, layout: Layout, settings: Settings, group_index: Mapping[Tensor, int]) -> None:
        self.layout, self.settings, self._group_index = layout, settings, group_index
        self.shards = sorted((s for s in layout.shards if s.param in group_index), key=lambda s: s.info.name)
        self.plan = make_plan([shard.info for shard in self.shards], settings, layout.element_size)
        self.stats = Stats()
        self._dtype = layout.dtype
        for shard in self.shards:
            shard.keep_master(torch.device("cpu") if settings.offload else layout.device)
        plans = self.plan.matrices
        compressed = [shard for shard in self.shards if shard.info.name in plans]
        numel = sum(shard.info.numel for shard in compressed)
        # A batch refreshes as one, so none may be a large part of the model.
        batches = self._batched(compressed, lambda shard: plans[shard.info.name], min(BATCH_ELEMENTS, numel // 6))
        self.matrices = [MatrixBatch(batch, plans[batch[0].info.name], settings, layout) for batch in batches]
        dense = [shard for shard in self.shards if shard.info.name not in plans]
        self.dense = [
            DenseBatch(batch, layout) for batch in self._batched(dense, lambda s: s.info.numel, BLOCK_ELEMENTS)
        ]
        self.schedule = Schedule([(batch.plan, len(batch.shards)) for batch in self.matrices], self.plan.fixed_bytes)
        self._sketch = CountSketch(numel, settings.seed, layout.device, self._dtype)
        self.recent_norm = math.inf

    def _batched(self, shards: Sequence[Shard], kind: Callable[[Shard], Hashable], most: int) -> Iterator[list[Shard]]:
        alike: dict[Hashable, list[Shard]] = {}
        for shard in shards:
            alike.setdefault((kind(shard), self._group_index[shard.param]), []).append(shard)
        for members in alike.values():
            count = max(1, most // max(1, members[0].info.numel))
            yield from (members[first : first + count] for first in range(0, len(members), count))

    def exchange(self, max_norm: float | None, loss_scale: float) -> Exchanged:
        """Average the step's gradients, in the cores.

        A sketch mixes the gradient with the residual, so it has to be clipped before it is sent, yet the norm is known
        only from an exchange. While clipping is unlikely, norm and cores travel together, and the cores are sent again
        if it was needed after all. Otherwise the norm goes first. Both ways give the same bits.
        """
        if self.layout.collector:
            self.layout.collector.finish()
        step, unscale = self.stats.steps + 1, 1 / loss_scale
        sides = [None] * len(self.matrices) if self.settings.published else self.schedule.sides(step)
        header = self._header(step, unscale)
        together = not self.settings.published and not (max_norm and self.recent_norm > 0.7 * max_norm)
        if together:
            self._project(header, sides, unscale)
        self._send(header)
        norm = self._norm(header)
        clip = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
        exchanged = Exchanged(norm, clip, unscale * clip, sides, header, header)
        if exchanged.finite and (clip < 1 or not together):
            if self.settings.published:
                published.refresh(self.matrices, step, self.settings.seed, self._message, self._send)
            exchanged.cores = self._message()
            self._project(exchanged.cores, sides, exchanged.factor)
            self._send(exchanged.cores)
        return exchanged

    def overflowed(self, loss_scale: float) -> bool:
        """Whether the step will be skipped, for a caller that must know before it says how to clip."""
        if self.layout.collector:
            self.layout.collector.finish()
        header = self._header(self.stats.steps + 1, 1 / loss_scale)
        self._send(header)
        overflowed = not self._norm(header) < LARGEST_NORM
        self.stats.skipped_steps += overflowed
        return overflowed

    def apply(self, exchanged: Exchanged, groups: Sequence[Mapping[str, Any]]) -> None:
        stats = self.stats
        stats.grad_norm = exchanged.norm
        gathers, self.layout.gathered_bytes = self.layout.gathered_bytes, 0.0
        stats.bytes_by_kind["gathers"] += gathers
        stats.dense_bytes += self.plan.all_reduce_bytes * self._sent_per_byte + gathers
        if not exchanged.finite:
            stats.skipped_steps += 1
            return
        stats.steps = step = stats.steps + 1
        self.recent_norm = max(exchanged.norm, 0.95 * self.recent_norm) if step > 1 else exchanged.norm
        for batch, side, clock in zip(self.matrices, exchanged.sides, self.schedule.clocks):
            group = groups[self._group_index[batch.shards[0].param]]
            batch.apply(exchanged.cores, side, exchanged.factor, step, clock, group)
            stats.refreshes += 0 if side is None else len(batch.shards)
        for dense in self.dense:
            gradients = exchanged.header.get(dense) * exchanged.clip
            dense.apply(gradients, step, groups[self._group_index[dense.shards[0].param]])
        self.schedule.advance(step, exchanged.sides)
        if self._adapts_at(step):
            self._adapt(exchanged.header.get("captured")[0].tolist())
        if self.settings.check_every and step % self.settings.check_every == 0:
            self._check_replicas()
        self.layout.weights_changed(False)

    def _header(self, step: int, unscale: float) -> Message:
        """All that does not depend on clipping: the dense gradients, and the sketch that gives the norm."""
        message, start = self._message(), 0
        for dense in self.dense:
            message.put(dense, dense.gradients().mul_(unscale), self.plan.dense_bits, "dense")
        for shard in self.shards:
            if shard.info.name in self.plan.matrices:
                gradient, offset = shard.gradient(), start + shard.gradient_span.start
                for part in () if gradient is None else gradient.split(BLOCK_ELEMENTS):
                    self._sketch.add(part.to(self.layout.device, self._dtype), offset)
                    offset += len(part)
                start += shard.info.numel
        if self.matrices:
            message.put("norm", self._sketch.take()[None].mul_(unscale), self.plan.norm_bits, "control")
        if self._adapts_at(step):
            # Every rank has these already, but other devices may round them otherwise, and decisions must not differ.
            captured = torch.cat([batch.state.gather("captured")["captured"] for batch in self.matrices]).T
            message.put("captured", captured * (self.layout.topology.local_rank == 0), 16, "control")
        return message

    def _project(self, message: Message, sides: Sequence[int | None], factor: float) -> None:
        for batch, side in zip(self.matrices, sides):
            batch.project(message, side, factor)

    def _norm(self, header: Message) -> float:
        """The step's one wait for the device. Ranks must agree on it to the bit, so the sum is taken on the host."""
        keys = [*self.dense, *(["norm"] if self.matrices else [])]
        values = torch.cat([header.get(key).flatten() for key in keys]).cpu().double().numpy()
        return math.sqrt((values * values).sum())

    def _adapts_at(self, step: int) -> bool:
        return step % ADAPT_EVERY == 0 and bool(self.matrices) and not self.settings.published

    def _adapt(self, captured: list[float]) -> None:
        shares = dict(zip((shard.info.name for batch in self.matrices for shard in batch.shards), captured))
        self.stats.captured = shares
        self.schedule.adapt([fmean(shares[shard.info.name] for shard in batch.shards) for batch in self.matrices])

    def shared_state(self) -> list[Tensor]:
        """This rank's tensors that its counterpart on every node should hold too."""
        tensors = [tensor for batch in (*self.matrices, *self.dense) for tensor in batch.state.held()]
        if self.layout.replicated:
            tensors += [t for shard in self.shards for t in (shard.weight(), shard.remainder) if t is not None]
        return tensors

    def _check_replicas(self) -> None:
        differing, sent = reconcile(self.shared_state(), self.layout.topology.slow)
        self.stats.bytes_by_kind["control"] += sent * self.layout.topology.node_size
        if differing:
            self.stats.repairs += 1
            if self.layout.topology.node == 0:
                warnings.warn(
                    f"At step {self.stats.steps}, {differing} tensors of rank {world_rank()} differed between nodes "
                    "and were copied from the first. Different devices round differently; with equal ones, suspect "
                    "faulty hardware, or code that changes weights on some ranks only.",
                    stacklevel=1,
                )

    @property
    def _sent_per_byte(self) -> float:
        return sent_per_byte(max(2, self.layout.topology.nodes))

    def _message(self) -> Message:
        return Message(self.layout.topology, self._dtype)

    def _send(self, message: Message) -> None:
        try:
            message.send()
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {world_rank()} lost a peer in step {self.stats.steps + 1}: another worker died, or did not "
                f"reach this step within the process group's timeout. Restart from the last checkpoint. ({error})"
            ) from error
        for kind, size in message.bytes_by_kind().items():
            self.stats.bytes_by_kind[kind] += size * self._sent_per_byte
