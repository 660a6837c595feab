"""Experts that are parameters of their own, each held whole by some of a node's ranks.

The layout has a shard for every expert of the model, under the name that it has without expert parallelism. So neither
the plan nor a checkpoint depends on the degree. On a rank that does not hold the expert, the shard is empty.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from lowrank_core.comm.topology import Topology
from lowrank_core.spans import Span

from .shard import Shard


class Expert(NamedTuple):
    """A parameter in whose place each rank of an expert-parallel group has another."""

    names: Sequence[str]
    """By the position in the group."""
    position: int
    copies: Topology
    """Its node is those ranks of the real one that hold the same experts."""


def with_all_experts(shards: Iterable[Shard], experts: Mapping[Tensor, Expert]) -> list[Shard]:
    """Add the other ranks' experts to this rank's shards, in the order of a model that has them all."""
    every: list[Shard] = []
    for are_experts, run in groupby(shards, lambda shard: shard.param in experts):
        by_shard = [_with_its_peers(shard, experts[shard.param]) if are_experts else [shard] for shard in run]
        every += sorted((each for peers in by_shard for each in peers), key=lambda shard: shard.member)
    return every


def _with_its_peers(own: Shard, expert: Expert) -> list[Shard]:
    nothing = Span(0, 0)
    elsewhere = Shard(own.info, own.param, nothing, lambda: own.weight()[:0], nothing, is_elsewhere=True)
    return [
        replace(
            own if position == expert.position else elsewhere,
            info=replace(own.info, name=name, aliases=()),
            member=position,
        )
        for position, name in enumerate(expert.names)
    ]
