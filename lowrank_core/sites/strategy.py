"""The strategy of a site: local steps, with the whole job as one node."""

from collections.abc import Callable, Sequence

import torch

from lowrank_core.engine.parts import Parts
from lowrank_core.errors import LowRankError
from lowrank_core.rules.rule import Hyperparameters
from lowrank_core.strategies.local_steps.strategy import LocalSteps

from .syncs import SiteSyncs


class SiteSteps(LocalSteps):
    """It joins the run when training begins, so that the script can first load a checkpoint."""

    syncs: SiteSyncs

    def __init__(self, parts: Parts, groups: Callable[[], Sequence[Hyperparameters]]) -> None:
        if (nodes := parts.layout.topology.nodes) > 1:
            raise LowRankError(
                f"A site is one node, but this job has {nodes}. Shard over all its ranks, with no replicas and no "
                "'node_size'; or start each node as a site of its own."
            )
        super().__init__(parts)
        self._groups = groups

    @property
    def has_shared_weights(self) -> bool:
        return bool(self.syncs.saved())

    @property
    def shows_own_weights(self) -> bool:
        return not self.is_level and not self.set_aside

    def before_forward(self) -> None:
        super().before_forward()
        self.join()

    def synchronize(self) -> None:
        if not self.syncs.has_joined:
            self.join()
        else:
            super().synchronize()

    def before_weights_are_loaded(self) -> None:
        """Only the run's log changes the shared weights. What a script loads becomes part of this site's delta."""
        if not self.set_aside:
            self.masters.before_weights_are_loaded()

    def before_parameters_change(self) -> None:
        if self.has_shared_weights:
            raise LowRankError(
                "The parameters to train have changed, and all sites must train the same ones for the whole run. Stop "
                "every site, and found a run in another store from the saved weights."
            )

    def before_letting_go(self) -> None:
        if self.syncs.has_joined:
            self.synchronize()

    def close(self) -> None:
        self.syncs.abandon()

    @torch.no_grad()
    def join(self) -> None:
        if self.syncs.has_joined:
            return
        self.take_own_weights_back()
        with self.parts.workspace.arithmetic():
            self._before_weights_are_used()
            if not self.has_shared_weights:
                self.shared.begin_from_own(self.shards)
            if self.shared.outer is None:
                self.shared.choose_outer_step(self._node_momentum(self._groups()))
            self.syncs.join()
            self.parts.share_weights()

    def _make_syncs(self) -> SiteSyncs:
        return SiteSyncs(self.plan, self.parts, self.shared)

    def _leave_level(self) -> None:
        self.join()
        self.is_level = False
