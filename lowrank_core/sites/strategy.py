"""The strategy of a site: local steps, with the whole job as one node."""

import torch

from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.engine.parts import Parts
from lowrank_core.errors import LowRankError
from lowrank_core.method.outer import SHORT_MOMENTUM
from lowrank_core.strategies.local_steps.strategy import LocalSteps

from . import addresses, lighthouse
from .syncs import SiteSyncs


class SiteSteps(LocalSteps):
    """It joins the run when training begins, so that the script can first load a checkpoint."""

    syncs: SiteSyncs

    def __init__(self, parts: Parts) -> None:
        layout = parts.layout
        with on_every_rank():
            if layout.topology.nodes > 1:
                raise LowRankError(
                    f"A site is one node, but this job has {layout.topology.nodes}. Shard over all its ranks, with no "
                    "replicas and no 'node_size'; or start each node as a site of its own."
                )
            if layout.topology.local_rank == 0:
                lighthouse.coordination()
                addresses.read_secret()
        super().__init__(parts)
        # A site that joins late lands the run's syncs before its own first step.
        self.shared.choose_outer_step(SHORT_MOMENTUM)

    @property
    def has_shared_weights(self) -> bool:
        """Once they are the run's, only its log may change them."""
        return self.syncs.run is not None

    def before_forward(self) -> None:
        super().before_forward()
        self._join()

    def synchronize(self) -> None:
        if self.syncs.has_joined:
            super().synchronize()
        else:
            self._join()

    def before_parameters_change(self) -> None:
        if self.syncs.run is not None:
            raise LowRankError(
                "The parameters to train have changed, and all sites must train the same ones for the whole run. Stop "
                "every site, and begin a new run from the saved weights."
            )

    def before_letting_go(self) -> None:
        if self.syncs.has_joined:
            self.synchronize()

    def close(self) -> None:
        self.syncs.abandon()

    def _make_syncs(self) -> SiteSyncs:
        return SiteSyncs(self.plan, self.parts, self.shared)

    def _leave_level(self) -> None:
        self._join()
        self.is_level = False

    @torch.no_grad()
    def _join(self) -> None:
        if self.syncs.has_joined:
            return
        self.take_own_weights_back()
        with self.parts.workspace.arithmetic():
            self._before_weights_are_used()
            if not self.has_shared_weights:
                self.shared.begin_from_own(self.shards)
            self.syncs.join(self.parts.stats)
            self.parts.share_weights()
