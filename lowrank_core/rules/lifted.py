"""Any rule behind the compressor: what arrives is lifted to a whole matrix, and goes into dense moments.

Each rank of a node keeps an even share of the moments. Matrices go whole to an owner only to be transformed, a few at a
time.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from lowrank_core.comm.collectives import position, size
from lowrank_core.comm.owners import Owners
from lowrank_core.engine.node_state import NodeState, State
from lowrank_core.method import muon
from lowrank_core.method.momentum import Momentum
from lowrank_core.spans import Span, ceil_div, even_share, pad_to

from .cores import Cores, CoreUpdate
from .rule import Hyperparameters, decay


def matrices_a_round(numel: int, ranks: int, block_elements: int) -> int:
    """Return how many matrices a node transforms at once: at least one for each rank."""
    return ranks * max(1, block_elements // ranks // numel)


class LiftedUpdate(CoreUpdate):
    @cached_property
    def own_states(self) -> list[NodeState]:
        return [NodeState(len(self._shards), dict.fromkeys(self._rule.moments, (self._plan.numel,)), self._workspace)]

    def momentum(self, owned: State, group: Hyperparameters) -> Momentum:
        """The dense momentum needs no basis, so a new one has only the sketch to span."""
        return Momentum(self._workspace.zeros(self._owners.mine.length, self._plan.rank, self._plan.rank), 0.0)

    def apply(self, owned: State, cores: Cores, group: Hyperparameters) -> None:
        node, columns = self._workspace.node, self._plan.columns
        shares = [even_share(self._plan.numel, size(node), rank) for rank in range(size(node))]
        lefts = (cores.left_basis @ cores.values).mul_(cores.live_rows[..., None])
        (lefts,) = self._owners.deal([lefts], [[share.rows(columns) for share in shares]])
        rights = self._owners.broadcast(cores.right_basis)
        for members in self._rounds():
            own_shares = self._move_moments(members, lefts, rights, shares[position(node)], group)
            owners = Owners(members.length, node)
            directions = self._transform(owners.collect(own_shares), group)
            (own_rows,) = owners.deal([directions], [self._weights.windows])
            self._step(members, own_rows, group)

    def _rounds(self) -> Iterator[Span]:
        everyone, workspace = Span(0, len(self._shards)), self._workspace
        at_once = matrices_a_round(self._plan.numel, size(workspace.node), workspace.tactics.block_elements)
        for first in range(0, everyone.stop, at_once):
            yield Span(first, first + at_once).overlap(everyone)

    def _move_moments(
        self, members: Span, lefts: Tensor, rights: Tensor, share: Span, group: Hyperparameters
    ) -> Tensor:
        """Return this rank's share of the directions, padded."""
        moments = [padded[members.slice, : share.length] for padded in self.own_states[0].padded.values()]
        rows = lefts[members.slice] @ rights[members.slice].mT
        arrived = rows.flatten(1)[:, share.within(share.whole_rows(self._plan.columns)).slice]
        step, shortened = self._counts.of(self._shards[members.slice]), self._rule.shortened(group, self._shortening)
        directions = self._rule.direction(arrived, moments, step, shortened)
        dtype = torch.bfloat16 if self._workspace.tensor_cores else directions.dtype
        return pad_to(directions.to(dtype), ceil_div(self._plan.numel, size(self._workspace.node)))

    def _transform(self, by_rank: Tensor, group: Hyperparameters) -> Tensor:
        """Turn all ranks' shares (mine, ranks, width) into directions (mine, m, n)."""
        plan, count, shape = self._plan, len(by_rank), self._shards[0].info.muon_shape
        matrices = by_rank.flatten(1)[:, : plan.numel].reshape(count * plan.rows // shape[0], *shape)
        directions = self._rule.transform(matrices, group)
        if self._equalizes:
            muon.even_out(directions)
        return directions.reshape(count, plan.rows, plan.columns)

    def _step(self, members: Span, own_rows: Tensor, group: Hyperparameters) -> None:
        window, columns = self._weights.window, self._plan.columns
        elements = Span(window.start * columns, window.stop * columns)
        step_size = self._rule.step_size(self._shards[0].info.muon_shape, group)
        for shard, direction in zip(self._shards[members.slice], own_rows.flatten(1)):
            if shard.weight_span.length:
                with self._masters.changing(shard, shard.weight_span) as master:
                    master.mul_(decay(group)).sub_(shard.weight_span.within(elements).of(direction), alpha=step_size)
