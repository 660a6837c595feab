"""Muon behind the compressor: what arrives goes into a dense momentum, which is orthogonalised.

Each rank of a node keeps an even share of the momentum. Matrices go whole to an owner only to be orthogonalised, a few
at a time.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from lowrank_core.comm.collectives import position, size
from lowrank_core.comm.owners import Owners
from lowrank_core.method import muon
from lowrank_core.method.momentum import Momentum
from lowrank_core.spans import Span, even_share, pad_to

from .master import MasterWeights
from .node_state import NodeState, State
from .rule import Cores, Hyperparameters, Rule, decay


def matrices_a_round(numel: int, ranks: int, block_elements: int) -> int:
    """At least one for each rank."""
    return ranks * max(1, block_elements // ranks // numel)


class MuonRule(Rule):
    @cached_property
    def own_states(self) -> list[NodeState]:
        return [NodeState(len(self._shards), {muon.MOMENTUM: (self._plan.numel,)}, self._workspace)]

    def momentum(self, owned: State, group: Hyperparameters) -> Momentum:
        """The dense momentum needs no basis, so a new one has only the sketch to span."""
        return Momentum(self._workspace.zeros(self._owners.mine.length, self._plan.rank, self._plan.rank), 0.0)

    def apply(self, owned: State, cores: Cores, step: int, group: Hyperparameters, masters: MasterWeights) -> None:
        node, columns = self._workspace.node, self._plan.columns
        shares = [even_share(self._plan.numel, size(node), rank) for rank in range(size(node))]
        lefts = (cores.left_basis @ cores.values).mul_(cores.live_rows[..., None])
        (lefts,) = self._owners.deal([lefts], [[share.rows(columns) for share in shares]])
        rights = self._owners.broadcast(cores.right_basis)
        for members in self._rounds():
            ahead = self._move_momentum(members, lefts, rights, shares[position(node)], group)
            owners = Owners(members.length, node)
            directions = self._orthogonalize(owners.collect(ahead), group)
            (own_rows,) = owners.deal([directions], [self._weights.windows])
            self._step(members, own_rows, group, masters)

    def _rounds(self) -> Iterator[Span]:
        everyone, workspace = Span(0, len(self._shards)), self._workspace
        at_once = matrices_a_round(self._plan.numel, size(workspace.node), workspace.tactics.block_elements)
        for first in range(0, everyone.stop, at_once):
            yield Span(first, first + at_once).overlap(everyone)

    def _move_momentum(
        self, members: Span, lefts: Tensor, rights: Tensor, share: Span, group: Hyperparameters
    ) -> Tensor:
        """Returns this rank's padded share of what is to be orthogonalised."""
        buffers = self.own_states[0].padded[muon.MOMENTUM][members.slice]
        rows = lefts[members.slice] @ rights[members.slice].mT
        arrived = rows.flatten(1)[:, share.within(share.whole_rows(self._plan.columns)).slice]
        momentum = group["momentum"] ** self._shortening
        ahead = muon.look_ahead(arrived, buffers[:, : share.length], momentum, group["nesterov"])
        dtype = torch.bfloat16 if self._workspace.tensor_cores else ahead.dtype
        return pad_to(ahead.to(dtype), buffers.shape[1])

    def _orthogonalize(self, by_rank: Tensor, group: Hyperparameters) -> Tensor:
        """All ranks' shares (mine, ranks, width) -> directions (mine, m, n)."""
        plan, count = self._plan, len(by_rank)
        assert plan.muon_shape is not None
        experts = plan.rows // plan.muon_shape[0]
        matrices = by_rank.flatten(1)[:, : plan.numel].reshape(count * experts, *plan.muon_shape)
        directions = muon.orthogonalize(matrices, group)
        if self._equalizes:
            muon.even_out(directions)
        return directions.reshape(count, plan.rows, plan.columns)

    def _step(self, members: Span, own_rows: Tensor, group: Hyperparameters, masters: MasterWeights) -> None:
        assert self._plan.muon_shape is not None
        window, columns = self._weights.window, self._plan.columns
        elements = Span(window.start * columns, window.stop * columns)
        step_size = muon.step_size(self._plan.muon_shape, group)
        for shard, direction in zip(self._shards[members.slice], own_rows.flatten(1)):
            if shard.weight_span.length:
                with masters.changing(shard, shard.weight_span) as master:
                    master.mul_(decay(group)).sub_(shard.weight_span.within(elements).of(direction), alpha=step_size)
