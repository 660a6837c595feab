"""What an engine and its strategy share for as long as the parameters to train stay the same."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch.optim import Optimizer

from lowrank_core.choices import class_of
from lowrank_core.comm.background import Background
from lowrank_core.comm.collectives import over_gloo
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.links.link import Link
from lowrank_core.log import phase
from lowrank_core.planning.budget import Plan
from lowrank_core.planning.chunks import natural_order
from lowrank_core.rules.rule import Rule
from lowrank_core.settings import Settings
from lowrank_core.stats import Stats

from .buffers import Buffers
from .counts import UpdateCounts
from .master import MasterWeights
from .workspace import Workspace


class Role(NamedTuple):
    """Besides a shape and a rule, what the parameters of one batch have in common."""

    group: int
    """The index of the optimizer's parameter group."""
    missed: int = 0
    """The steps of the run for which the parameter was frozen, or not yet there."""
    optimizer: Optimizer | None = None
    """With local steps, the script's own, if that steps the parameter."""


class Parts:
    def __init__(
        self, layout: Layout, plan: Plan, settings: Settings, roles: Mapping[str, Role], first_plan: Plan | None = None
    ) -> None:
        """`roles` names the parameters to train."""
        self.layout, self.plan, self.settings, self.roles = layout, plan, settings, roles
        self.first_plan = first_plan or plan
        """It decides the batches and chunks, which a change of the budget leaves as they are."""
        self.after_step: Callable[[], None] = lambda: None
        """The strategy calls it after each step that all nodes count. It may change the plan."""
        trained = [shard for shard in layout.shards if shard.name in roles]
        self.shards = sorted(trained, key=lambda shard: natural_order(shard.info))
        self.stats = Stats()
        self.workspace = Workspace(layout, plan.bits, settings.offload)
        self.background = Background(layout.device, threads=int(over_gloo(self.workspace.node, layout.device)))
        """For the node's collectives during backward, and the work between them."""
        large = [shard for shard in self.shards if plan.is_large(shard.info)]
        small = [shard for shard in self.shards if not plan.is_large(shard.info)]
        self.masters = MasterWeights(large, small, self.workspace)
        self.counts = UpdateCounts(self.shards, layout.device)
        self.buffers = Buffers(layout)

    def rule_of(self, shard: Shard) -> Rule:
        return class_of("rule", self.plan.rules[shard.name])()

    def share_weights(self) -> None:
        """Hand the shards that have been written to the framework, or to the node's other ranks."""
        if self.workspace.offload.is_elsewhere(self.shards[0].weight()):
            self.workspace.offload.wait()  # The framework knows nothing of our streams.
        with phase("gather weights"):
            self.layout.weights_changed(False)

    def new_link(self, channels: int) -> Link:
        """Make the link to the other nodes, of the kind that the settings name."""
        return class_of("link", self.settings.link)(
            self.layout.topology, self.layout.device, self.layout.dtype, channels
        )
