"""The owner of a step. Back ends call `backward_ended`, `prepare`, `commit` and `discard`, through the optimizer."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import fmean
from typing import ClassVar

from torch import Tensor

from lowrank_core.comm.collectives import world_rank
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.log import phase
from lowrank_core.method.clipping import clip_factor, follow_peak, spike_limit
from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.planning.budget import Plan
from lowrank_core.planning.schedule import Schedule
from lowrank_core.settings import Settings
from lowrank_core.stats import Stats

from .compressor import Arrival, Task
from .exchange import Averages, Request
from .parts import Parts, Role
from .passes import Habits
from .pending import PendingStep
from .rule import Hyperparameters
from .vote import Intent


def is_finite(norm: float) -> bool:
    return norm < LARGEST_NORM


class Engine:
    """It averages the gradients over all nodes at every step, so the model's weights are always the shared ones."""

    parts_kind: ClassVar[type[Parts]] = Parts

    def __init__(self, layout: Layout, plan: Plan, settings: Settings, roles: Mapping[str, Role]) -> None:
        """Collective in the node. `roles` names the parameters to train."""
        self.layout, self.plan, self.settings, self.roles = layout, plan, settings, roles
        self.parts = self.parts_kind(layout, plan, settings, roles)
        self.link = self.parts.link
        """To the other nodes."""
        self.shards, self.matrices, self.masters = self.parts.shards, self.parts.matrices, self.parts.masters
        kind = self.matrices[0].compressor.schedule if self.matrices else Schedule
        missed = [self._role(batch.shards).missed for batch in self.matrices]
        self.schedule = kind([(batch.plan, len(batch.shards)) for batch in self.matrices], plan.fixed_bytes, missed)
        self.habits = Habits(roles, layout.passes)
        self.stats = Stats()
        self.expected_clip = self.expected_loss_scale = 1.0
        self.peak_norm = 0.0
        """Of recent gradients, after clipping."""
        self.pending: PendingStep | None = None
        self.arrivals: Counter[str] = Counter()
        """How many gradients each parameter has had on this rank, since they were last used up or dropped."""
        layout.gradients.subscribe(self._gradient_arrived)

    def connect(self) -> None:
        """Collective. Take the first node's weights where they differ."""
        weights = []
        self.layout.fetch_weights()
        if self.layout.replicated:
            weights = [shard.weight() for shard in self.layout.shards if shard.name not in self.roles]
        self.link.reconcile([*self.shared_state(), *weights], "the start-up check of weights")
        self.layout.weights_changed(True)

    @property
    def common_steps(self) -> int:
        """A count that is the same on every node."""
        return self.stats.steps

    def before_forward(self) -> None:
        self.backward_ended()

    def backward_ended(self) -> None:
        """This rank's backward pass, if one was under way, is over or has failed."""
        if self.pending is not None:
            self.pending.backward_ended()

    def prepare(self, intent: Intent) -> Averages:
        """Collective. Average the gradients so far. Nothing is changed yet."""
        self.layout.check()
        from_backward = set(self.arrivals)
        if both := from_backward.intersection(self.layout.gradients.collect()):
            warnings.warn(
                f"{min(both)} has a gradient from backward, and another was assigned to its .grad. lowrank adds the "
                "two. To replace the first, call zero_grad() before assigning.",
                stacklevel=1,
            )
        return self._pending_step().finish(replace(intent, has_gradient=intent.has_gradient or bool(self.arrivals)))

    def commit(self, averages: Averages, groups: Sequence[Hyperparameters]) -> bool:
        """Collective. Apply what `prepare` gave for an intent that commits. Returns False if that was not finite."""
        pending, agreed, stats = self._pending_step(), averages.vote, self.stats
        self.expected_loss_scale = agreed.intent.loss_scale or 1.0
        stats.grad_norm = averages.unscaled_norm
        self.habits.learn(agreed.passes, agreed.any_late, agreed.one_sided_drop, pending.passes.used)
        self._count_bytes(pending)
        applies = is_finite(stats.grad_norm)
        if applies:
            self._apply(pending.request, averages, groups)
        else:
            stats.skipped_steps += 1
        self.end_step()
        return applies

    def commit_nothing(self) -> None:
        """In the place of `commit`, for a step in which no rank had a gradient."""
        self.end_step()

    def synchronize(self) -> None:
        """Collective. Give every node the same weights, with all steps so far in them."""

    def before_parameters_change(self) -> None:
        self.synchronize()

    def before_letting_go(self) -> None:
        self.synchronize()

    def showing_shared_weights(self) -> AbstractContextManager[None]:
        """Collective in the node."""
        return nullcontext()

    def exported(self, shard: Shard) -> Tensor:
        """A copy of this rank's span of a shared weight, at full precision in host memory."""
        return self.masters.read(shard)

    def holds_own(self, shard: Shard) -> bool:
        """Whether the state that was just loaded has this weight, which a checkpoint's must then not replace."""
        return False

    def before_weights_are_loaded(self) -> None:
        self.masters.before_weights_are_loaded()

    def weights_were_restored(self) -> None:
        """From one of lowrank's checkpoints, on every rank."""

    def node_state(self) -> dict[Shard, dict[str, Tensor]]:
        """Writable: the moments that are this node's alone, on this rank's span of each weight."""
        return {}

    def discard(self) -> None:
        """Forget this rank's gradients. Other ranks need not do the same."""
        self.arrivals.clear()
        if self.pending is not None:
            self.pending.discard()

    def expect_loss_scale(self, loss_scale: float) -> None:
        """Between steps, if it is known that the next one has another scale than the last."""
        self.expected_loss_scale = loss_scale

    def abandon_step(self) -> None:
        """Collective. Bring a step that any rank has begun to its end, and apply nothing."""
        self._pending_step().finish(Intent(commits=True))
        self.end_step()

    def end_step(self) -> None:
        """Once no collective of the step is under way. Its gradients are gone."""
        self.pending = None
        self.arrivals.clear()
        self.layout.gradients.drop_own()
        self.layout.gradients.drop_reduced()
        self.layout.topology.lease.set_busy(False)

    def resume(self, stats: Stats, expected_clip: float, expected_loss_scale: float, peak_norm: float) -> None:
        vars(self.stats).update(vars(stats))
        self.peak_norm = peak_norm
        self.expected_clip, self.expected_loss_scale = expected_clip, expected_loss_scale

    def follow(self, old: "Engine") -> None:
        """Go on with the run of the engine that this one replaces."""
        self.stats = old.stats
        self.resume(old.stats, old.expected_clip, old.expected_loss_scale, old.peak_norm)
        self.habits.resume(old.habits.recent_passes, old.habits.holding_steps)

    def close(self) -> None:
        """Let go of the model and of the process groups. The state can still be read."""
        self.layout.patches.close()
        self.layout.topology.lease.end()

    def residuals(self) -> dict[Shard, Tensor]:
        """Flat, writable views of this rank's span of each."""
        self.parts.workspace.offload.wait()
        kept = [(batch.shards, batch.compressor.residual) for batch in self.matrices]
        return {
            shard: share for shards, residual in kept if residual for shard, share in zip(shards, residual.shares())
        }

    def shared_state(self) -> list[Tensor]:
        """This rank's tensors that its counterpart on every node should hold too."""
        self.parts.workspace.offload.wait()
        tensors = [state.held for batch in self.parts.batches for state in batch.states]
        if self.layout.replicated:
            tensors += [shard.weight() for shard in self.shards]
            tensors += self.masters.remainders.values()
        return tensors

    def _gradient_arrived(self, name: str, synced: bool) -> None:
        self.arrivals[name] += 1
        self._pending_step().gradient_arrived(name, synced)

    def _role(self, batch: Sequence[Shard]) -> Role:
        return self.roles[batch[0].name]

    def _pending_step(self) -> PendingStep:
        if self.pending is None:
            self.layout.topology.lease.set_busy(True)
            self.pending = PendingStep(self.parts, self._request(), self.habits)
        return self.pending

    def _request(self) -> Request:
        """The norm arrives with the cores, so they are sent with a forecast of the clipping, and corrected later."""
        step, factor = self.stats.steps + 1, self.expected_clip / self.expected_loss_scale
        sides = zip(self.matrices, self.schedule.sides(step), self.schedule.clocks)
        tasks = {
            batch: Task(step - self._role(batch.shards).missed, side, factor, clock) for batch, side, clock in sides
        }
        name = f"step {step + self.stats.skipped_steps} of optimizer {self.layout.topology.lease.name}"
        return Request(name, tasks, factor, self.schedule.adapts_at(step))

    def _apply(self, request: Request, averages: Averages, groups: Sequence[Hyperparameters]) -> None:
        with phase("update"), self.parts.workspace.arithmetic():
            self._update(request, averages, groups)
        if self.settings.check_every and self.stats.steps % self.settings.check_every == 0:
            with phase("check replicas"):
                self._check_replicas()
        self._after_weights_changed()

    def _update(self, request: Request, averages: Averages, groups: Sequence[Hyperparameters]) -> None:
        stats = self.stats
        stats.steps += 1
        self.layout.fetch_weights()
        self.masters.drop_stale_remainders()
        factor = self._clip(stats.grad_norm, averages.vote.intent.max_norm) / self.expected_loss_scale
        for batch, task in request.tasks.items():
            arrival = Arrival(*averages.carriers[batch].read(batch), factor)
            batch.commit(task, arrival, groups[self._role(batch.shards).group], self.masters)
            stats.refreshes += 0 if task.side is None else len(batch.shards)
        for dense, gradients in averages.dense.items():
            group, missed, _ = self._role(dense.shards)
            dense.commit(gradients.mul_(factor / request.factor), stats.steps - missed, groups[group], self.masters)
        self.parts.workspace.offload.end_pass()

        self.schedule.advance(stats.steps, [task.side for task in request.tasks.values()])
        if request.with_captured:
            self._adapt(averages.captured)

    def _after_weights_changed(self) -> None:
        offload = self.parts.workspace.offload
        if offload.is_elsewhere(self.shards[0].weight()):
            offload.wait()  # The framework knows nothing of our streams.
        with phase("gather weights"):
            self.layout.weights_changed(False)

    def _clip(self, norm: float, limit: float | None) -> float:
        if not limit and self.matrices and self.settings.residual:
            limit = spike_limit(self.peak_norm)
        clip = clip_factor(norm, limit)
        self.expected_clip = max(clip, self.expected_clip / 2)
        self.peak_norm = follow_peak(self.peak_norm, clip * norm)
        return clip

    def _count_bytes(self, pending: PendingStep) -> None:
        share, gathers = sent_per_byte(max(2, self.parts.link.nodes)), self.layout.gathers.take()
        for kind, size in pending.sent.items():
            self.stats.bytes_by_kind[kind] += size * share
        self.stats.bytes_by_kind["gathers"] += gathers
        self.stats.dense_bytes += self.plan.all_reduce_bytes * share + gathers

    def _adapt(self, captured: list[float]) -> None:
        shares = dict(zip((shard.name for batch in self.matrices for shard in batch.shards), captured))
        self.stats.captured = shares
        self.schedule.adapt([fmean(shares[shard.name] for shard in batch.shards) for batch in self.matrices])

    def _check_replicas(self) -> None:
        purpose = f"the check of replicas after step {self.stats.steps}"
        differing, sent = self.parts.link.reconcile(self.shared_state(), purpose)
        self.stats.bytes_by_kind["control"] += sent * self.layout.topology.node_size
        if differing:
            self.stats.repairs += 1
            if self.parts.link.node == 0:
                warnings.warn(
                    f"At step {self.stats.steps}, {differing} tensors of rank {world_rank()} differed between nodes "
                    "and were copied from the first. Different devices round differently; with equal ones, suspect "
                    "faulty hardware, or code that changes weights on some ranks only.",
                    stacklevel=1,
                )
