"""The engine of local steps. A step is prepared as ever, but inside the node; a sync follows it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowrank_core.comm.replicas import checksum
from lowrank_core.engine.engine import Engine
from lowrank_core.engine.exchange import Averages, Request
from lowrank_core.engine.parts import Role
from lowrank_core.engine.pending import PendingStep
from lowrank_core.engine.rule import Hyperparameters
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.log import phase
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.settings import Settings

from .limits import UNBOUNDED
from .parts import LocalParts
from .shared import SharedWeights
from .syncs import Syncs


class LocalEngine(Engine):
    parts_kind = LocalParts
    parts: LocalParts
    plan: SyncPlan

    def __init__(self, layout: Layout, plan: SyncPlan, settings: Settings, roles: Mapping[str, Role]) -> None:
        super().__init__(layout, plan, settings, roles)
        self.shared = SharedWeights(self.parts, settings)
        self.syncs = self._make_syncs()
        self.link = self.syncs.link
        self.is_level = True
        """Whether the model's weights are the shared ones, as before the first step. A script may still edit them."""
        self.set_aside: dict[Shard, Tensor] = {}
        """The node's own weights, in host memory, while the model may hold others."""
        self._shows_shared = False
        self._checksums: dict[Shard, Tensor] = {}
        """Of the node's own weights, once someone may have loaded others."""

    @property
    def common_steps(self) -> int:
        return self.syncs.steps

    @property
    def has_shared_weights(self) -> bool:
        """Whether `shared` is in use. If not, the next step fills it from the model."""
        return not self.is_level

    def commit(self, averages: Averages, groups: Sequence[Hyperparameters]) -> bool:
        """Collective in the node."""
        with self._as_a_step():
            return super().commit(averages, groups)

    def commit_nothing(self) -> None:
        with self._as_a_step():
            super().commit_nothing()

    def follow(self, old: Engine) -> None:
        super().follow(old)
        self.syncs.steps = old.common_steps

    def close(self) -> None:
        self._update_lease()
        super().close()

    def shared_state(self) -> list[Tensor]:
        return self.shared.tensors() if self.has_shared_weights else super().shared_state()

    def node_state(self) -> dict[Shard, dict[str, Tensor]]:
        self.parts.workspace.offload.wait()
        return {shard: state for rule in self.parts.rules for shard, state in rule.state.items()}

    @torch.no_grad()
    def synchronize(self) -> None:
        self.take_own_weights_back()
        if self.is_level:
            return
        with self.parts.workspace.arithmetic():
            self._before_weights_are_used()
            self.syncs.finish(self.stats)
            self._after_weights_changed()
        self.is_level = True
        self._update_lease()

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
        super().before_forward()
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
        for flight in self.syncs.in_flight:
            flight.replaced.update(shard.name for shard in loaded)

    @contextmanager
    def _as_a_step(self) -> Iterator[None]:
        """A step that is skipped has its sync all the same, since the other nodes do not know of it."""
        if self._shows_shared:
            self.end_step()
            raise LowRankError("optimizer.step() was called inside shared_weights(). Train outside that block.")
        self.take_own_weights_back()
        with self.parts.workspace.arithmetic():
            self._before_weights_are_used()
            self._begin_step()
        yield
        with self.parts.workspace.arithmetic():
            self.syncs.advance(self.stats)
            self._after_weights_changed()
        self._update_lease()

    def _make_syncs(self) -> Syncs:
        assert self.settings.sync_delay is not None
        return Syncs(self.plan, self.settings.sync_delay, self.layout, self.shared)

    def _begin_step(self) -> None:
        if self.is_level:
            self.shared.begin_from_own(self.shards)
            self.is_level = False

    def _apply(self, request: Request, averages: Averages, groups: Sequence[Hyperparameters]) -> None:
        stats = self.stats
        stats.steps += 1
        factor = self._clip(stats.grad_norm, averages.vote.intent.max_norm) / self.expected_loss_scale
        with phase("update"):
            for script_rule in self.parts.script_rules:  # They run under the script's own precision and autocast.
                script_rule.commit(factor, groups)
            if self.parts.script_rules:
                self.layout.fetch_weights()
            with self.parts.workspace.arithmetic():
                self._step_own_rules(factor, groups)

    def _step_own_rules(self, factor: float, groups: Sequence[Hyperparameters]) -> None:
        bounds = dict.fromkeys(self.roles, UNBOUNDED)
        for rule in self.parts.rules:
            role = self._role(rule.shards)
            rule.commit(factor, self.stats.steps - role.missed, groups[role.group])
            bounds |= dict.fromkeys((shard.name for shard in rule.shards), rule.step_bound(groups[role.group]))
        self.syncs.limits.add_step(bounds)
        self.parts.workspace.offload.end_pass()

    def _count_bytes(self, pending: PendingStep) -> None:
        self.stats.dense_bytes += self.plan.all_reduce_bytes * sent_per_byte(max(2, self.link.nodes))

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
        self._after_weights_changed()

    def _update_lease(self) -> None:
        self.layout.topology.lease.set_busy(self.pending is not None or bool(self.syncs.in_flight))
