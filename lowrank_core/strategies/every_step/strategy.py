"""The strategy that exchanges at every step."""

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from torch import Tensor

from lowrank_core.comm.collectives import world_rank
from lowrank_core.engine.parts import Parts, Role
from lowrank_core.engine.poll import Poll
from lowrank_core.engine.strategy import Fields, Strategy, Update
from lowrank_core.layout.shard import Shard
from lowrank_core.links.link import CHANNELS
from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.log import phase
from lowrank_core.method.norm_sketch import Hashes, bucket_count, draw_hashes
from lowrank_core.planning import chunks
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.planning.schedule import Clock, Schedule

from .batch import CompressedBatch
from .compressor import Task
from .dense import DenseBatch
from .eigen import EigenBatch
from .exchange import Exchange, MessageLayout
from .matrices import MatrixBatch

DENSE_BATCH_ELEMENTS = 1 << 24


class EveryStep(Strategy):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        plan, workspace = parts.plan, parts.workspace
        self.link = self.step_link = parts.new_link(CHANNELS if parts.layout.topology.nodes > 1 else 0)
        by_name, infos = {shard.name: shard for shard in parts.shards}, [shard.info for shard in _in_model_order(parts)]
        kinds = {name: (parts.roles[name], matrix) for name, matrix in plan.matrices.items()}
        first_plan = replace(parts.first_plan, matrices=plan.matrices | parts.first_plan.matrices)
        batches = chunks.make_batches(infos, first_plan, kinds)
        self.matrices: list[CompressedBatch] = []
        with workspace.arithmetic(exact=True):
            for members in batches:
                turn = sum(len(batch.shards) * batch.plan.slabs for batch in self.matrices)
                make = EigenBatch if isinstance(plan.matrices[members[0].name], EigenPlan) else MatrixBatch
                self.matrices.append(make([by_name[each.name] for each in members], parts, turn))
        self.dense = [DenseBatch(shards, parts) for shards in _dense_batches(parts)]
        self.batches: list[CompressedBatch | DenseBatch] = [*self.matrices, *self.dense]

        count = chunks.chunk_count(first_plan) if self.link.nodes > 1 else 1
        self.chunks = [[self.matrices[i] for i in chunk.batches] for chunk in chunks.cut(infos, batches, count)]
        if not any(batch.searches_bases for batch in self.matrices):
            self.early_chunks = [frozenset(s.name for b in chunk for s in b.shards) for chunk in self.chunks[:-1]]
        self.limits_spikes = bool(self.matrices) and parts.settings.residual
        self.schedule = self._new_schedule()

        folds = [0, *accumulate(batch.folds for batch in self.matrices)]
        numels = [matrix.numel for matrix in plan.matrices.values()]
        signs, places = draw_hashes(folds[-1], max(numels, default=1), bucket_count(sum(numels)), parts.settings.seed)
        hashes = Hashes(signs.to(workspace.device, workspace.gradient_dtype), places.to(workspace.device))
        first_folds = dict(zip(self.matrices, folds))
        sketched = [batch for batch in self.matrices if isinstance(batch, MatrixBatch)]
        in_frames = [batch for batch in self.matrices if isinstance(batch, EigenBatch)]
        self._message_layout = MessageLayout(self.chunks, self.dense, hashes, first_folds, sketched, in_frames)

    def new_attempt(self, poll: Poll, factor: float, only_norm: bool) -> Exchange:
        step = self.parts.stats.steps + 1
        tasks = {
            batch: Task(step - self._role(batch.shards).missed, side, factor, clock)
            for batch, side, clock in zip(self.matrices, self.schedule.sides(step), self.schedule.clocks)
        }
        adapts = self.schedule.adapts_at(step)
        return Exchange(self.parts, self._message_layout, poll, {} if only_norm else tasks, factor, adapts)

    def apply(self, update: Update) -> None:
        exchange: Exchange = update.attempt
        stats, self.link.gauge.agreed = self.parts.stats, exchange.reading
        for batch, task in exchange.tasks.items():
            stats.refreshes += 0 if task.side is None else len(batch.shards)
            if any(shard not in update.unused for shard in batch.shards):
                group = update.groups[self._role(batch.shards).group]
                batch.commit(task, exchange.messages[batch], update.factor, group)
        for dense, means in exchange.dense_means.items():
            dense.commit(means.mul_(update.factor / exchange.factor), update.groups[self._role(dense.shards).group])
        self.parts.workspace.offload.end_pass()

        self.schedule.advance(stats.steps, [task.side for task in exchange.tasks.values()])
        if update.figures:
            self._adapt(update.figures)

    def end_step(self, was_applied: bool) -> None:
        if not was_applied:
            return
        every = self.parts.settings.check_every
        if every and self.parts.stats.steps % every == 0:
            with phase("check replicas"):
                self._check_replicas()
        self.parts.share_weights()
        self.parts.after_step()

    def adopt_plan(self) -> None:
        clocks = self.clocks()
        with self.parts.workspace.arithmetic(exact=True):
            for batch in self.matrices:
                batch.adopt_plan()
        self.schedule = self._new_schedule()
        self.resume_clocks(clocks)

    def count_bytes(self, sent: Counter[str]) -> None:
        stats, share, gathers = (
            self.parts.stats,
            sent_per_byte(max(2, self.link.nodes)),
            self.parts.layout.gathers.take(),
        )
        for kind, size in sent.items():
            stats.bytes_by_kind[kind] = stats.bytes_by_kind.get(kind, 0.0) + size * share
        stats.bytes_by_kind["gathers"] += gathers
        stats.dense_bytes += gathers

    def clocks(self) -> dict[str, Clock]:
        return {
            shard.name: clock for batch, clock in zip(self.matrices, self.schedule.clocks) for shard in batch.shards
        }

    def resume_clocks(self, clocks: Mapping[str, Clock]) -> None:
        self.schedule.resume([[clocks[s.name] for s in batch.shards if s.name in clocks] for batch in self.matrices])

    def fields(self) -> dict[Shard, Fields]:
        fields: dict[Shard, Fields] = {shard: {} for shard in self.parts.shards}
        for batch in self.batches:
            fields.update(zip(batch.shards, batch.fields()))
        return fields

    def replicated_state(self) -> list[Tensor]:
        parts = self.parts
        parts.workspace.offload.wait()
        tensors = [parts.counts.values, *(tensor for batch in self.batches for tensor in batch.replicated_state())]
        if parts.layout.replicated:
            tensors += [shard.weight() for shard in parts.shards]
            tensors += parts.masters.remainders.values()
        return tensors

    def _new_schedule(self) -> Schedule:
        kind = self.matrices[0].schedule if self.matrices else Schedule
        missed = [self._role(batch.shards).missed for batch in self.matrices]
        return kind([(batch.plan, len(batch.shards)) for batch in self.matrices], self.parts.plan.fixed_bytes, missed)

    def _role(self, batch: Sequence[Shard]) -> Role:
        return self.parts.roles[batch[0].name]

    def _adapt(self, captured: list[float]) -> None:
        batches = *self._message_layout.sketched, *self._message_layout.in_frames
        shares = dict(zip((shard.name for batch in batches for shard in batch.shards), captured))
        self.parts.stats.captured = shares
        by_batch = [fmean(shares[shard.name] for shard in batch.shards) for batch in self.matrices]
        self.schedule.adapt(by_batch, self.parts.buffers.wire_bytes(self.parts.buffers.changing))

    def _check_replicas(self) -> None:
        stats = self.parts.stats
        differing, sent = self.link.reconcile(
            self.replicated_state(), f"the check of replicas after step {stats.steps}"
        )
        stats.bytes_by_kind["control"] += sent * self.parts.layout.topology.node_size
        if differing:
            stats.repairs += 1
            if self.link.node == 0:
                warnings.warn(
                    f"At step {stats.steps}, {differing} tensors of rank {world_rank()} differed between nodes and "
                    "were copied from the first. Different devices round differently; with equal ones, suspect "
                    "faulty hardware, or code that changes weights on some ranks only.",
                    stacklevel=1,
                )


def _in_model_order(parts: Parts) -> list[Shard]:
    return [shard for shard in parts.layout.shards if shard.name in parts.roles]


def _dense_batches(parts: Parts) -> list[list[Shard]]:
    kinds: dict[Hashable, list[Shard]] = {}
    for shard in parts.shards:
        if shard.name not in parts.plan.matrices:
            rule = parts.plan.rules[shard.name]
            size = shard.info.numel if rule in ("adam", "eigen") else shard.info.shape
            kinds.setdefault((size, rule, shard.weight().dtype, parts.roles[shard.name]), []).append(shard)
    batches, most_elements = [], min(DENSE_BATCH_ELEMENTS, parts.workspace.tactics.block_elements)
    for members in kinds.values():
        count = max(1, most_elements // max(1, members[0].info.numel))
        batches += [members[first : first + count] for first in range(0, len(members), count)]
    return batches
