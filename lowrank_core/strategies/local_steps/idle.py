"""Keeps a parameter that no node is training as it is, as AdamW would. Syncs still land, but not in the model."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from lowrank_core.engine.parts import Parts
from lowrank_core.layout.shard import Shard
from lowrank_core.spans import Span


class IdleWeights:
    def __init__(self, parts: Parts) -> None:
        self._masters, self._workspace = parts.masters, parts.workspace
        self.last_used: dict[str, int] = {}
        """For each parameter that had no gradient in this node's last step, the last step in which any node is known to
        have had one."""
        self.deferred: dict[Shard, Tensor] = {}
        """What syncs would have subtracted from this rank's span of those weights."""

    def note_step(self, step: int, shards: Iterable[Shard], unused: Collection[Shard]) -> bool:
        """Call it before the node's update. Return whether any parameter has come back into use."""
        idle_before = set(self.last_used)
        for shard in shards:
            if shard in unused:
                self.last_used.setdefault(shard.name, step - 1)
            elif self.last_used.pop(shard.name, None) is not None:
                self._catch_up(shard)
        return not idle_before <= self.last_used.keys()

    def take_news(self, last_used_anywhere: Mapping[str, int]) -> set[str]:
        """Return the parameters that no node has trained since the last news. A sync lands in the others as usual."""
        trained = {name for name, step in last_used_anywhere.items() if step > self.last_used.get(name, step)}
        self.last_used |= {name: last_used_anywhere[name] for name in trained}
        for shard in [shard for shard in self.deferred if shard.name in trained]:
            self._catch_up(shard)
        return self.last_used.keys() - trained

    def defer(self, shard: Shard, span: Span, change: Tensor) -> None:
        if shard not in self.deferred:
            self.deferred[shard] = self._workspace.zeros(shard.weight_span.length)
        span.within(shard.weight_span).of(self.deferred[shard]).add_(change)

    def weight(self, shard: Shard, span: Span) -> Tensor:
        """Return these elements of the node's weight as if every sync had landed in it."""
        master = self._masters.value(shard, span)
        return master - span.within(shard.weight_span).of(self.deferred[shard]) if shard in self.deferred else master

    @torch.no_grad()
    def _catch_up(self, shard: Shard) -> None:
        deferred = self.deferred.pop(shard, None)
        if deferred is None:
            return
        for block in shard.weight_span.blocks(self._workspace.tactics.block_elements):
            with self._masters.changing(shard, block) as master:
                master.sub_(block.within(shard.weight_span).of(deferred))
        self._workspace.offload.end_pass()
