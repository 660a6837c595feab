"""The parts of an engine that last for the run, and how they are put together."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lowrank_core.comm.background import Background
from lowrank_core.comm.collectives import over_gloo
from lowrank_core.comm.topology import Topology
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.links.link import CHANNELS, Link
from lowrank_core.links.process_group import ProcessGroupLink
from lowrank_core.method.norm_sketch import CountSketch, Hashes, bucket_count, draw_hashes
from lowrank_core.planning import parcels
from lowrank_core.planning.budget import Plan
from lowrank_core.settings import Settings

from .dense import DenseAdam, DenseBatch, DenseMuon
from .master import MasterWeights
from .matrices import MatrixBatch
from .workspace import Workspace

DENSE_BATCH_ELEMENTS = 1 << 24


class Role(NamedTuple):
    """Besides a shape, what the parameters of one batch have in common."""

    group: int
    """The index of the optimizer's parameter group."""
    missed: int = 0
    """The steps of the run for which it was frozen, or not yet there."""
    optimizer: Optimizer | None = None
    """With local steps, the script's own, if that is to step it."""


class Parts:
    def __init__(self, layout: Layout, plan: Plan, settings: Settings, roles: Mapping[str, Role]) -> None:
        """Collective in the node. `roles` names the parameters to train."""
        self.layout, self.plan = layout, plan
        trained = [shard for shard in layout.shards if shard.name in roles]
        self.shards = sorted(trained, key=lambda shard: parcels.natural_order(shard.info))
        self.workspace = workspace = Workspace(layout, plan.bits, settings.offload)
        topology = self._averaging_nodes()
        self.link: Link = ProcessGroupLink(topology, layout.device, layout.dtype, CHANNELS if topology.nodes > 1 else 0)
        self.background = Background(layout.device, threads=int(over_gloo(workspace.node, layout.device)))
        """For the node's collectives during backward, and the work between them."""

        by_name, infos = {shard.name: shard for shard in trained}, [shard.info for shard in trained]
        batches = parcels.make_batches(infos, plan, roles)
        self.matrices: list[MatrixBatch] = []
        with workspace.arithmetic(exact=True):
            for members in batches:
                turn = sum(len(batch.shards) for batch in self.matrices)
                shards, its_plan = [by_name[each.name] for each in members], plan.matrices[members[0].name]
                self.matrices.append(MatrixBatch(shards, its_plan, settings, layout, workspace, turn))
        count = parcels.parcel_count(plan) if self.link.nodes > 1 else 1
        self.parcels = [[self.matrices[i] for i in parcel.batches] for parcel in parcels.cut(infos, batches, count)]

        compressed = [shard for shard in self.shards if shard.name in plan.matrices]
        self.dense = self._dense_batches([shard for shard in self.shards if shard.name not in plan.matrices], roles)
        self.batches: list[MatrixBatch | DenseBatch] = [*self.matrices, *self.dense]
        small = [shard for shard in self.shards if not self._is_large(shard)]
        self.masters = MasterWeights(list(filter(self._is_large, self.shards)), small, workspace)

        folds = [0, *accumulate(batch.folds for batch in self.matrices)]
        self.first_folds = dict(zip(self.matrices, folds))
        numels = [shard.info.numel for shard in compressed]
        signs, places = draw_hashes(folds[-1], max(numels, default=1), bucket_count(sum(numels)), settings.seed)
        self._hashes = Hashes(signs.to(workspace.device, workspace.gradient_dtype), places.to(workspace.device))

    def new_norm_sketch(self) -> CountSketch:
        return CountSketch(self._hashes, self.workspace.dtype)

    def exact_norms(self) -> list[Tensor]:
        """Of this rank's shares of the gradients that are not sent."""
        return []

    def _averaging_nodes(self) -> Topology:
        """Return the nodes over which a step's gradients are averaged."""
        return self.layout.topology

    def _dense_batches(self, shards: Sequence[Shard], roles: Mapping[str, Role]) -> list[DenseBatch]:
        most = min(DENSE_BATCH_ELEMENTS, self.workspace.tactics.block_elements)
        return [
            (DenseMuon if batch[0].name in self.plan.muon else DenseAdam)(batch, self.layout.gradients, self.workspace)
            for batch in _alike(shards, roles, self.plan, most)
        ]

    def _is_large(self, shard: Shard) -> bool:
        return shard.name in self.plan.matrices


def _alike(shards: Sequence[Shard], roles: Mapping[str, Role], plan: Plan, most_elements: int) -> list[list[Shard]]:
    kinds: dict[Hashable, list[Shard]] = {}
    for shard in shards:
        size = shard.info.shape if shard.name in plan.muon else shard.info.numel
        kinds.setdefault((size, shard.weight().dtype, roles[shard.name]), []).append(shard)
    batches = []
    for members in kinds.values():
        count = max(1, most_elements // max(1, members[0].info.numel))
        batches += [members[first : first + count] for first in range(0, len(members), count)]
    return batches
