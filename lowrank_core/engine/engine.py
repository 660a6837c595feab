"""The owner of a step. Back ends call `backward_ended`, `prepare` and `commit`, through the optimizer."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.move import move
from lowrank_core.layout.shard import Shard
from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.log import phase
from lowrank_core.method.clipping import clip_factor, follow_peak, spike_damping, spike_limit
from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.method.projection import RESIDUAL
from lowrank_core.planning.budget import Plan
from lowrank_core.rules.rule import Hyperparameters
from lowrank_core.spans import Span
from lowrank_core.stats import Stats

from . import buffers
from .mirror import Mirror
from .passes import LoopForecast
from .pending import Averages, PendingStep
from .poll import Ballot
from .strategy import Fields, Strategy, Update
from .vote import Intent

REMAINDER = "remainder"


def is_finite(norm: float) -> bool:
    return norm < LARGEST_NORM


class Engine:
    """It collects a step's gradients, has the ranks vote, clips, and has its strategy apply what they agreed on."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.parts, self.link = strategy, strategy.parts, strategy.link
        parts = strategy.parts
        self.layout, self.settings, self.roles = parts.layout, parts.settings, parts.roles
        self.shards, self.masters = parts.shards, parts.masters
        self.forecast = LoopForecast(self.roles, self.layout.passes, [s.name for s in self.shards if s.is_elsewhere])
        self.expected_clip = self.expected_loss_scale = 1.0
        self.peak_norm = 0.0
        """The largest norm of recent gradients, after clipping."""
        self.pending: PendingStep | None = None
        self.arrivals = 0
        """How many gradients this rank's backward passes have made."""
        self.mirror = Mirror(self.layout, strategy.fields()) if self.layout.is_saved_by_one_rank else None
        self.last_update: tuple[float, Sequence[Hyperparameters]] | None = None
        """The factor on the gradients and the groups of the last step, unless that was skipped."""
        self._counts_as_a_step = False
        self.layout.gradients.subscribe(self._gradient_arrived)

    @property
    def stats(self) -> Stats:
        return self.parts.stats

    @property
    def plan(self) -> Plan:
        return self.parts.plan

    @torch.no_grad()
    def adopt(self, plan: Plan) -> None:
        """Collective, between steps. Go on with another budget's plan, which compresses the same matrices."""
        has_other_ranks, self.parts.plan = plan.ranks != self.plan.ranks, plan
        self.strategy.adopt_plan()
        if has_other_ranks and self.mirror is not None:
            self.mirror = Mirror(self.layout, self.strategy.fields())
            self.state_changed()

    def connect(self) -> None:
        """Collective. Take the first node's weights where they differ."""
        weights = []
        self.layout.fetch_weights()
        if self.layout.replicated:
            weights = [shard.weight() for shard in self.layout.shards if shard.name not in self.roles]
        self.link.reconcile([*self.strategy.replicated_state(), *weights], "the start-up check of weights")
        self.link.measure_latency()
        self.layout.weights_changed(True)
        self.state_changed()

    def before_forward(self) -> None:
        self.backward_ended()
        self.layout.gradients.drop_spent()
        self.strategy.before_forward()

    def backward_ended(self) -> None:
        """This rank's backward pass, if one was under way, is over or has failed."""
        if self.pending is not None:
            self.pending.backward_ended()

    def prepare(self, intent: Intent) -> Averages:
        """Collective. Average the gradients so far. Nothing is changed yet."""
        self.layout.gradients.collect()
        self.layout.check()
        return self.pending_step().finish(intent)

    def clip(self, averages: Averages) -> None:
        """Clip `.grad` now, to the limit that the ranks have voted for, unless some of them are in `commit` already."""
        pending, intent = self.pending_step(), averages.vote.intent
        if is_finite(averages.norm) and not intent.commits:
            factor = clip_factor(averages.norm, intent.max_norm)
            pending.scale(factor)
            pending.clipped_by = (pending.clipped_by or 1.0) * factor

    def unscale(self, averages: Averages) -> None:
        """Take the loss scale out of `.grad`."""
        pending, loss_scale = self.pending_step(), averages.vote.intent.loss_scale or 1.0
        pending.scale(1 / loss_scale)
        pending.unscaled_by *= loss_scale

    def commit(self, averages: Averages, groups: Sequence[Hyperparameters]) -> None:
        """Collective. Apply what `prepare` gave for an intent that commits, unless that is to be skipped."""
        self.begin_commit(averages, groups)
        self.end_commit()

    def begin_commit(self, averages: Averages, groups: Sequence[Hyperparameters]) -> None:
        """This is the first half of `commit`. A script's own optimizer steps between the two."""
        pending, vote, stats = self.pending_step(), averages.vote, self.stats
        self.last_update = None
        self._counts_as_a_step = self.strategy.counts_as_a_step(vote)
        try:
            if self._counts_as_a_step:
                self.strategy.begin_step(groups)
        except Exception:
            self.forget_step()
            raise
        if vote.intent.skips:
            self.forecast.learn_of_a_skip()
        if vote.all_skip:
            stats.skipped_steps += vote.overflowed
        elif vote.has_gradient:
            self.expected_loss_scale = (vote.intent.loss_scale or 1.0) * pending.unscaled_by
            stats.grad_norm = averages.norm / (pending.clipped_by or 1.0)
            self.forecast.learn(vote.passes, vote.irregular, pending.was_edited_after_norm, pending.passes.used)
            if is_finite(averages.norm):
                self._apply(averages, groups)
            else:
                stats.skipped_steps += 1
        self.strategy.count_bytes(pending.sent)
        if vote.has_gradient and not vote.all_skip:
            stats.dense_bytes += self.plan.all_reduce_bytes * sent_per_byte(max(2, self.link.nodes))

    def end_commit(self) -> None:
        if self._counts_as_a_step:
            self.strategy.end_step(self.last_update is not None)
        if self.last_update is not None:
            self.state_changed()
        self.layout.gradients.mark_spent()
        self.forget_step()

    def abandon_step(self) -> None:
        """Collective. Bring a step that any rank has begun to its end, and drop its gradients."""
        self.pending_step().finish(Intent(commits=True, skips=True, vetoes=True))
        self.layout.gradients.mark_spent()
        self.layout.gradients.drop_spent()
        self.forget_step()

    def forget_step(self) -> None:
        """Call it only once no collective of the step is under way."""
        self.pending = None
        self.layout.gradients.forget_step()
        self.layout.topology.reservation.set_busy(self.strategy.is_busy)

    def pending_step(self) -> PendingStep:
        if self.pending is None:
            reservation, step = self.layout.topology.reservation, self.stats.steps + self.stats.skipped_steps + 1
            reservation.set_busy(True)
            name, factor = f"step {step} of optimizer {reservation.name}", self.expected_clip / self.expected_loss_scale
            self.pending = PendingStep(self.strategy, self.forecast, name, factor)
        return self.pending

    def node_gradient(self, shard: Shard) -> Tensor:
        """Between backward and the step, return the node's whole mean gradient. Collective in the node."""
        gradients, spans = self.layout.gradients, self.layout.node_spans[shard.name].gradient
        self.backward_ended()
        self.parts.background.wait()
        if gradients.buckets:
            gradients.take([shard.name])()
        share = gradients.share_or_zeros(shard, self.layout.device).to(self.layout.dtype, copy=True)
        (whole,) = move([share], [spans], [[Span(0, shard.info.numel)] * len(spans)], self.layout.topology.fast)
        return whole.view(shard.info.shape)

    def state_changed(self) -> None:
        """Collective in the node."""
        if self.mirror is not None:
            self.mirror.refresh(self.parts.workspace.offload)

    def resume(self, stats: Stats, expected_clip: float, expected_loss_scale: float, peak_norm: float) -> None:
        vars(self.stats).update(vars(stats))
        self.peak_norm = peak_norm
        self.expected_clip, self.expected_loss_scale = expected_clip, expected_loss_scale

    def follow(self, old: "Engine") -> None:
        """Go on with the run of the engine that this one replaces."""
        self.parts.stats, self.arrivals = old.stats, old.arrivals
        self.resume(old.stats, old.expected_clip, old.expected_loss_scale, old.peak_norm)
        self.forecast.resume(old.forecast.recent_passes)
        self.parts.buffers.add_changing(old.parts.buffers.changing)
        self.strategy.follow(old.strategy)

    def close(self) -> None:
        """Let go of the model and of the process groups. The state can still be read."""
        self.strategy.close()
        self.layout.gradients.drop_spent()
        self.layout.topology.reservation.set_busy(self.pending is not None or self.strategy.is_busy)
        self.layout.patches.close()
        self.layout.topology.reservation.end()

    def fields(self) -> dict[Shard, Fields]:
        """Return all that this rank keeps for each parameter. With offload, this waits for the device."""
        self.parts.workspace.offload.wait()
        fields = self.strategy.fields()
        for shard, remainder in self.masters.remainders.items():
            fields[shard][REMAINDER] = shard.weight_span, remainder
        return fields

    def residuals(self) -> dict[Shard, Tensor]:
        return {shard: fields[RESIDUAL][1] for shard, fields in self.fields().items() if RESIDUAL in fields}

    def _gradient_arrived(self, name: str, synced: bool) -> None:
        self.arrivals += 1
        self.pending_step().gradient_arrived(name, synced)

    def _apply(self, averages: Averages, groups: Sequence[Hyperparameters]) -> None:
        unused, groups = self._settle_differences(averages, groups)
        self.stats.steps += 1
        self.parts.counts.advance(unused)
        clip, loss_scale = self._clip(averages), averages.vote.intent.loss_scale or 1.0
        update = Update(averages.attempt, averages.figures, clip, loss_scale, groups, unused)
        with phase("update"), self.parts.workspace.arithmetic():
            self.layout.fetch_weights()
            self.masters.drop_stale_remainders()
            with self._leaving_alone(unused):
                self.strategy.apply(update)
            if averages.buffers is not None:
                self.parts.buffers.write(self.parts.buffers.changing, *averages.buffers)
        self.last_update = update.factor, groups

    def _settle_differences(
        self, averages: Averages, groups: Sequence[Hyperparameters]
    ) -> tuple[set[Shard], Sequence[Hyperparameters]]:
        """Return the parameters that no rank has used, and the groups with rates that all ranks have.

        That takes another round trip, but only in a step whose vote has shown a difference.
        """
        gradients, own_buffers, vote = self.layout.gradients, self.parts.buffers, averages.vote
        if not vote.ranks_differ and not vote.buffers_changed:
            return {shard for shard in self.shards if gradients.lacks(shard.name)}, groups
        rates = [float(group["lr"]) for group in groups]
        used = [gradients.has(shard.name) or not gradients.skips_unused for shard in self.shards]
        changed = own_buffers.changed() if vote.buffers_changed else []
        ballot = Ballot([*used, *rates, *(-rate for rate in rates), *changed])
        answers = iter(self.pending_step().new_poll().ask("the differences between ranks", ballot))
        unused = {shard for shard in self.shards if not next(answers)}
        highest, lowest = [next(answers) for _ in rates], [-next(answers) for _ in rates]
        if highest != lowest:
            groups = [{**group, "lr": rate} for group, rate in zip(groups, lowest)]
            if world_rank() == 0:
                warnings.warn("Ranks have different learning rates, and all use the lowest.", stacklevel=1)
        if vote.buffers_changed:
            own_buffers.add_changing([name for name, has_changed in zip(own_buffers.names, answers) if has_changed])
            averages.buffers = self._send_buffers()
        return unused, groups

    def _send_buffers(self) -> tuple[Tensor, Tensor]:
        poll, own_buffers = self.pending_step().new_poll(), self.parts.buffers
        message, own_values = poll.new_message("the buffers"), own_buffers.read(own_buffers.changing)
        message.put(buffers.KEY, own_buffers.term(own_values, poll.link), buffers.BITS)
        poll.sent["buffers"] += own_buffers.wire_bytes(own_buffers.changing)
        poll.link.wait_as_node(poll.link.start(message, 0))
        return own_values, message.read(buffers.KEY)[0]

    def _clip(self, averages: Averages) -> float:
        limit, clipped_by = averages.vote.intent.max_norm, self.pending_step().clipped_by
        limits_spikes = not limit and clipped_by is None and self.strategy.limits_spikes
        clip = clip_factor(averages.norm, spike_limit(self.peak_norm) if limits_spikes else limit)
        self.peak_norm = follow_peak(self.peak_norm, clip * averages.norm)
        if limits_spikes and self.settings.rule == "eigen":
            clip *= spike_damping(clip)
        self.expected_clip = max(clip * (clipped_by or 1.0), self.expected_clip / 2)
        return clip

    @contextmanager
    def _leaving_alone(self, shards: Collection[Shard]) -> Iterator[None]:
        """Parameters are updated in stacks, so an unused one is put back afterwards."""
        shards = [shard for shard in shards if self.roles[shard.name].optimizer is None]
        fields = self.fields() if shards else {}
        tensors = [shard.weight() for shard in shards]
        tensors += [values for shard in shards for _, values in fields[shard].values()]
        copies = [tensor.clone() for tensor in tensors]
        yield
        if tensors:
            self.parts.workspace.offload.wait()
        for tensor, copy in zip(tensors, copies):
            tensor.copy_(copy)
