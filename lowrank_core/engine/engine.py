"""One step for the whole model, the same on every back end: project, exchange, update, lift."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.message import Message, sent_per_byte
from lowrank_core.comm.replicas import reconcile
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.planning.budget import make_plan
from lowrank_core.planning.schedule import Schedule
from lowrank_core.settings import Settings
from lowrank_core.spans import BLOCK_ELEMENTS
from lowrank_core.stats import Stats

from . import published
from .compressor import MatrixBatch
from .dense import DenseBatch
from .pending import Averages, Exchange, Request

ADAPT_EVERY = 16
BATCH_ELEMENTS = 1 << 24


def is_finite(norm: float) -> bool:
    """Beyond this, squares overflow fp32."""
    return norm < 1e15


def _natural_order(shard: Shard) -> list[str]:
    """Layer 2 before layer 10, and the same order on every back end."""
    return [part.zfill(9) if part.isdigit() else part for part in shard.info.name.split(".")]


class Engine:
    def __init__(self, layout: Layout, settings: Settings, group_index: Mapping[Tensor, int]) -> None:
        self.layout, self.settings, self._group_index = layout, settings, group_index
        trained = [shard for shard in layout.shards if shard.param in group_index]
        self.shards = sorted(trained, key=_natural_order)
        self.plan = make_plan([shard.info for shard in self.shards], settings, layout.element_size)
        self.stats = Stats()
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
        self.batches: list[MatrixBatch | DenseBatch] = [*self.matrices, *self.dense]
        self.schedule = Schedule([(batch.plan, len(batch.shards)) for batch in self.matrices], self.plan.fixed_bytes)
        self.expected_clip = self.expected_loss_scale = 1.0
        self.exchange = Exchange(layout, self.plan, self.matrices, self.dense, self._request, settings.seed)
        if layout.collector and not settings.published:
            layout.collector.on_arrival = lambda index: self.exchange.gradient_arrived(trained[index])

    def _batched(self, shards: Sequence[Shard], kind: Callable[[Shard], Hashable], most: int) -> Iterator[list[Shard]]:
        alike: dict[Hashable, list[Shard]] = {}
        for shard in shards:
            alike.setdefault((kind(shard), self._group_index[shard.param]), []).append(shard)
        for members in alike.values():
            count = max(1, most // max(1, members[0].info.numel))
            yield from (members[first : first + count] for first in range(0, len(members), count))

    def _request(self) -> Request:
        step = self.stats.steps + 1
        sides = [None] * len(self.matrices) if self.settings.published else self.schedule.sides(step)
        factor = self.expected_clip / self.expected_loss_scale
        return Request(dict(zip(self.matrices, sides)), factor, self._adapts_at(step))

    def average(self) -> Averages:
        """Project and exchange. Collective."""
        if self.settings.published:
            if self.layout.collector:
                self.layout.collector.finish()
            published.refresh(self.matrices, self.stats.steps + 1, self.settings.seed, self.exchange)
        return self.exchange.finish()

    def apply(
        self, averages: Averages, groups: Sequence[Mapping[str, Any]], max_norm: float | None, loss_scale: float
    ) -> bool:
        """Update and lift, unless the gradient is not finite. Returns whether it was.

        The norm arrives with the cores, so they were sent with a forecast of the clipping, and are corrected here.
        """
        stats, request, rest = self.stats, averages.request, averages.messages[-1]
        stats.grad_norm, self.expected_loss_scale = averages.norm / loss_scale, loss_scale
        self._count_bytes()
        if not is_finite(stats.grad_norm):
            stats.skipped_steps += 1
            return False
        stats.steps = step = stats.steps + 1
        clip = min(1.0, max_norm / (stats.grad_norm + 1e-6)) if max_norm else 1.0
        self.expected_clip = max(clip, self.expected_clip / 2)
        factor = clip / loss_scale
        for batch, clock in zip(self.matrices, self.schedule.clocks):
            group, side = groups[self._group_index[batch.shards[0].param]], request.sides[batch]
            mean = averages.read(batch, Message.get)
            sent = averages.read(batch, Message.own) if self.settings.residual else None
            batch.apply(mean, sent, side, factor, factor / request.factor, step, clock, group)
            stats.refreshes += 0 if side is None else len(batch.shards)
        for dense in self.dense:
            gradients = rest.get(dense) * (factor / request.factor)
            dense.apply(gradients, step, groups[self._group_index[dense.shards[0].param]])
        self.schedule.advance(step, list(request.sides.values()))
        if request.captured:
            self._adapt(rest.get("captured")[0].tolist())
        if self.settings.check_every and step % self.settings.check_every == 0:
            self._check_replicas()
        self.layout.weights_changed(False)
        return True

    def _count_bytes(self) -> None:
        share = sent_per_byte(max(2, self.layout.topology.nodes))
        for kind, size in self.exchange.sent.items():
            self.stats.bytes_by_kind[kind] += size * share
        self.exchange.sent.clear()
        gathers, self.layout.gathered_bytes = self.layout.gathered_bytes, 0.0
        self.stats.bytes_by_kind["gathers"] += gathers
        self.stats.dense_bytes += self.plan.all_reduce_bytes * share + gathers

    def _adapts_at(self, step: int) -> bool:
        return step % ADAPT_EVERY == 0 and bool(self.matrices) and not self.settings.published

    def _adapt(self, captured: list[float]) -> None:
        shares = dict(zip((shard.info.name for batch in self.matrices for shard in batch.shards), captured))
        self.stats.captured = shares
        self.schedule.adapt([fmean(shares[shard.info.name] for shard in batch.shards) for batch in self.matrices])

    def shared_state(self) -> list[Tensor]:
        """This rank's tensors that its counterpart on every node should hold too."""
        tensors = [tensor for batch in self.batches for tensor in batch.state.held()]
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
