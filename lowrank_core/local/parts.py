"""The parts of an engine whose steps stay inside the node."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from lowrank_core.comm.collectives import size
from lowrank_core.comm.topology import Topology
from lowrank_core.engine.dense import DenseBatch
from lowrank_core.engine.muon_rule import matrices_a_round
from lowrank_core.engine.parts import Parts, Role
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.planning.budget import Plan
from lowrank_core.settings import Settings

from .rules import LargeAdam, NodeMuon, NodeRule, SmallAdam
from .script_rule import ScriptRule

LARGE = 1 << 16
"""The elements from which a parameter is worked on by itself, and its state can be offloaded."""


class LocalParts(Parts):
    def __init__(self, layout: Layout, plan: Plan, settings: Settings, roles: Mapping[str, Role]) -> None:
        super().__init__(layout, plan, settings, roles)
        self.script_rules = [
            ScriptRule(
                optimizer, {s: roles[s.name] for s in self.shards if roles[s.name].optimizer is optimizer}, layout
            )
            for optimizer in dict.fromkeys(roles[shard.name].optimizer for shard in self.shards)
            if optimizer is not None
        ]
        alike: dict[tuple[type[NodeRule], Role, Hashable], list[Shard]] = {}
        for shard in (shard for shard in self.shards if roles[shard.name].optimizer is None):
            kind, likeness = self._rule_of(shard)
            alike.setdefault((kind, roles[shard.name], likeness), []).append(shard)
        self.rules = [
            kind(batch, layout, self.workspace, self.masters)
            for (kind, _, _), shards in alike.items()
            for batch in (self._rounds(shards) if kind is NodeMuon else [shards])
        ]

    def exact_norms(self) -> list[Tensor]:
        layout = self.layout
        shares = [share for shard in self.shards if (share := layout.gradients.share(shard.name)) is not None]
        norms = [torch.linalg.vector_norm(share, dtype=layout.dtype) for share in shares]
        return [torch.stack(norms).to(layout.device) if norms else self.workspace.zeros(1)]

    def _averaging_nodes(self) -> Topology:
        return Topology()

    def _dense_batches(self, shards: Sequence[Shard], roles: Mapping[str, Role]) -> list[DenseBatch]:
        return []

    def _is_large(self, shard: Shard) -> bool:
        return shard.info.numel >= LARGE

    def _rule_of(self, shard: Shard) -> tuple[type[NodeRule], Hashable]:
        """With what the parameters of one such rule must have in common."""
        if shard.name in self.plan.muon:
            return NodeMuon, shard.info.shape
        return (LargeAdam, None) if self._is_large(shard) else (SmallAdam, shard.weight().dtype)

    def _rounds(self, shards: list[Shard]) -> list[list[Shard]]:
        count = matrices_a_round(shards[0].info.numel, size(self.workspace.node), self.workspace.tactics.block_elements)
        return [shards[first : first + count] for first in range(0, len(shards), count)]
