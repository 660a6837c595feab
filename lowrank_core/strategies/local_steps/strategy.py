"""The strategy of local steps. A step stays inside the node, and a sync of the weights follows it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowrank_core.comm.replicas import checksum
from lowrank_core.comm.topology import Topology
from lowrank_core.engine.parts import Parts
from lowrank_core.engine.poll import Ballot, Poll
from lowrank_core.engine.strategy import Attempt, Fields, Strategy, Update
from lowrank_core.engine.vote import Vote
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.links.message import Message
from lowrank_core.links.process_group import ProcessGroupLink
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.rules.rule import UNBOUNDED, Hyperparameters, StepBound

from .script import momentum_in, rule_like
from .shared import SharedWeights
from .syncs import Syncs
from .updates import node_updates

REGULAR_DROPS = 8


class _NodeNorm(Attempt):
    """The node has its mean gradient already, so only its norm is left to find."""

    def __init__(self, parts: Parts, poll: Poll, factor: float) -> None:
        self._parts, self._poll, self._factor = parts, poll, factor

    def last_message(self, first_chunk: int, ballot: Ballot) -> tuple[Message, int]:
        return self._poll.new_message("the norm", ballot), 0

    def figures(self) -> list[Tensor]:
        layout = self._parts.layout
        shares = (layout.gradients.share(shard.name) for shard in self._parts.shards)
        norms = [torch.linalg.vector_norm(share, dtype=layout.dtype) for share in shares if share is not None]
        stacked = torch.stack(norms).to(layout.device) if norms else self._parts.workspace.zeros(1)
        return [torch.linalg.vector_norm(stacked * self._factor, dtype=torch.float64)[None]]


class LocalSteps(Strategy):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        assert isinstance(parts.plan, SyncPlan)
        self.plan, self.layout, self.masters, self.shards = parts.plan, parts.layout, parts.masters, parts.shards
        self._updates = node_updates(parts)
        self._rules = {
            shard: parts.rule_of(shard) if optimizer is None else rule_like(optimizer)
            for shard in parts.shards
            for optimizer in [parts.roles[shard.name].optimizer]
        }
        self.shared = SharedWeights(parts)
        self.syncs = self._make_syncs()
        self.link = self.syncs.link
        self.step_link = ProcessGroupLink(Topology(), self.layout.device, self.layout.dtype, 0)
        self.is_level = True
        """Whether the model's weights are the shared ones, as before the first step. A script may still edit them."""
        self.set_aside: dict[Shard, Tensor] = {}
        """The node's own weights, in host memory, while the model may hold others."""
        self._syncs_owed = self._steps_with_drops = 0
        self._shows_shared = self._has_dropped = False
        self._checksums: dict[Shard, Tensor] = {}
        """They are taken of the node's own weights, once someone may have loaded others."""

    @property
    def common_steps(self) -> int:
        return self.syncs.steps

    @property
    def is_busy(self) -> bool:
        return bool(self.syncs.in_flight)

    @property
    def has_shared_weights(self) -> bool:
        """Return whether `shared` is in use. If not, the next step fills it from the model."""
        return not self.is_level

    @property
    def shows_own_weights(self) -> bool:
        return not self.is_level and not self.set_aside and self.link.nodes > 1

    def new_attempt(self, poll: Poll, factor: float, only_norm: bool) -> Attempt:
        return _NodeNorm(self.parts, poll, factor)

    def counts_as_a_step(self, vote: Vote) -> bool:
        """A dropped step has its sync, since the other nodes may have taken that step.

        A loop that drops finite gradients before every step, as a GAN's does, does so on all nodes, and needs none.
        """
        if not vote.all_skip:
            self._steps_with_drops = self._steps_with_drops + 1 if self._has_dropped else 0
        self._has_dropped = vote.all_skip
        if vote.all_skip and not vote.overflowed and self._steps_with_drops >= REGULAR_DROPS:
            return False
        self._syncs_owed += 1
        return not vote.intent.vetoes

    def begin_step(self, groups: Sequence[Hyperparameters]) -> None:
        if self._shows_shared:
            self._syncs_owed -= 1
            raise LowRankError("optimizer.step() was called inside shared_weights(). Train outside that block.")
        if self.shared.outer is None:
            self.shared.choose_outer_step(self._node_momentum(groups))
        self.take_own_weights_back()
        with self.parts.workspace.arithmetic():
            self._before_weights_are_used()
            self._leave_level()

    def apply(self, update: Update) -> None:
        has_caught_up = self.shared.idle.note_step(self.syncs.steps + 1, self.shards, update.unused)
        for each in self._updates:
            each.commit(update.factor, update.groups[self.parts.roles[each.shards[0].name].group])
        self.parts.workspace.offload.end_pass()
        self.syncs.limits.add_step({shard.name: self._bound(shard, update.groups) for shard in self.shards})
        if not self._updates:  # The script's optimizer is about to step.
            if has_caught_up:
                self.parts.share_weights()
            self.layout.hand_back([shard for shard in self.shards if shard not in update.unused])
            if update.clip != 1:
                self.layout.gradients.scale(update.clip)

    def end_step(self, was_applied: bool) -> None:
        """A step that is skipped has its sync all the same, since the other nodes do not know of it."""
        with self.parts.workspace.arithmetic():
            if not self._updates:
                self.layout.fetch_weights()
            while self._syncs_owed:
                self._syncs_owed -= 1
                self.syncs.advance(self.parts.stats)
                self.parts.share_weights()
                self.parts.after_step()

    def adopt_plan(self) -> None:
        assert isinstance(self.parts.plan, SyncPlan)
        if self._shows_shared:
            self.syncs.abandon()
        elif self.syncs.in_flight:
            self.take_own_weights_back()
            with self.parts.workspace.arithmetic():
                self._before_weights_are_used()
                self.syncs.land_all(self.parts.stats)
                self.parts.share_weights()
        self.plan = self.parts.plan
        self.syncs.adopt(self.plan)

    @torch.no_grad()
    def catch_up(self) -> None:
        if self._syncs_owed and not self.is_level:
            self.take_own_weights_back()
            self.end_step(was_applied=False)

    def fields(self) -> dict[Shard, Fields]:
        states = {shard: state for update in self._updates for shard, state in update.state.items()}
        return {s: {name: (s.weight_span, each) for name, each in states.get(s, {}).items()} for s in self.shards}

    def replicated_state(self) -> list[Tensor]:
        if self.has_shared_weights:
            return self.shared.tensors()
        self.parts.workspace.offload.wait()
        return [*(shard.weight() for shard in self.shards), *self.masters.remainders.values()]

    def follow(self, old: Strategy) -> None:
        assert isinstance(old, LocalSteps)
        self.syncs.steps, self.shared.outer = old.syncs.steps, old.shared.outer

    @torch.no_grad()
    def synchronize(self) -> None:
        self.take_own_weights_back()
        self.catch_up()
        if self.is_level:
            return
        with self.parts.workspace.arithmetic():
            self._before_weights_are_used()
            self.syncs.finish(self.parts.stats)
            self.parts.share_weights()
        self.is_level = True
        self.layout.topology.reservation.set_busy(self.is_busy)

    @contextmanager
    def showing_shared_weights(self) -> Iterator[None]:
        if self._shows_shared or (self.is_level and not self.set_aside):
            yield
            return
        with torch.no_grad():
            self.take_own_weights_back()
            self._before_weights_are_used()
            self.set_aside = {shard: shard.weight().to("cpu", copy=True) for shard in self.shards}
            self._show(self.shared.weights)
        self._shows_shared = True
        try:
            yield
        finally:
            self._shows_shared = False
            self.take_own_weights_back()

    def exported(self, shard: Shard) -> Tensor:
        if not self.has_shared_weights or shard not in self.shared.weights:
            return super().exported(shard)
        self.follow_loads()
        return self.shared.weights[shard].to("cpu", copy=True)

    def holds_own(self, shard: Shard) -> bool:
        return shard in self.set_aside

    def before_forward(self) -> None:
        if not self._shows_shared:
            self.take_own_weights_back()

    def before_weights_are_loaded(self) -> None:
        if not self.set_aside:
            super().before_weights_are_loaded()
            if not self._checksums and self.has_shared_weights:
                self._checksums = {shard: checksum(shard.weight()) for shard in self.shards}

    def weights_were_restored(self) -> None:
        if self.set_aside:
            self.take_own_weights_back()
        else:
            self.syncs.abandon()
            self.syncs.resume({})
            self.is_level, self._checksums = True, {}

    def resume_from(self, own_weights: dict[Shard, Tensor], is_level: bool) -> None:
        """Collective in the node. A script may load the model's weights after these, so they are put in twice."""
        self.is_level, self._checksums = is_level, {}
        self._show(own_weights)
        self.set_aside = own_weights if self.has_shared_weights else {}

    @torch.no_grad()
    def take_own_weights_back(self) -> None:
        """Collective in the node, if any are set aside."""
        own, self.set_aside = self.set_aside, {}
        if own:
            self._show(own)

    @torch.no_grad()
    def follow_loads(self) -> None:
        """Weights that a script has loaded become the shared ones."""
        checksums, self._checksums = self._checksums, {}
        self.parts.workspace.offload.wait()
        if not checksums:
            return
        differ = torch.stack([checksum(shard.weight()) != before for shard, before in checksums.items()]).tolist()
        loaded = [shard for shard, differs in zip(checksums, differ) if differs]
        self.masters.drop_stale_remainders()
        self.shared.begin_from_own(loaded)
        for sync in self.syncs.in_flight:
            sync.replaced.update(shard.name for shard in loaded)

    def _make_syncs(self) -> Syncs:
        return Syncs(self.plan, self.parts, self.shared)

    def _leave_level(self) -> None:
        if self.is_level:
            self.shared.begin_from_own(self.shards)
            self.is_level = False

    def _bound(self, shard: Shard, groups: Sequence[Hyperparameters]) -> StepBound:
        rule = self._rules[shard]
        return rule.bound(shard.info.muon_shape, groups[self.parts.roles[shard.name].group]) if rule else UNBOUNDED

    def _node_momentum(self, groups: Sequence[Hyperparameters]) -> float:
        """Return the momentum that most of the weights have."""
        weights = Counter[float]()
        for shard, rule in self._rules.items():
            group = groups[self.parts.roles[shard.name].group]
            weights[rule.momentum(group) if rule else momentum_in(group)] += shard.info.numel
        return max(weights, key=weights.__getitem__)

    def _before_weights_are_used(self) -> None:
        self.parts.background.wait()
        self.layout.reshard()
        self.layout.fetch_weights()
        if self._checksums:
            self.follow_loads()
        self.masters.drop_stale_remainders()

    def _show(self, weights: Mapping[Shard, Tensor]) -> None:
        self.layout.reshard()
        self.parts.workspace.offload.wait()
        for shard, values in weights.items():
            shard.weight().copy_(values)
        self.parts.share_weights()
