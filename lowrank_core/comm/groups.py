"""Process groups. Each optimizer has its own, so that its collectives can never meet another's.

Groups cost sockets and threads, so those of an optimizer that is gone are given to the next.
"""

import functools
import gc
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from lowrank_core._torch import timeout_of_default_group
from lowrank_core.errors import explaining_first_contact

from .agreement import gather_json
from .collectives import Group, world, world_rank
from .peers import Peers
from .rendezvous import connect

Partition = Sequence[Sequence[int]]
"""The world's ranks, in groups of equal size."""


class Connections(NamedTuple):
    fast: Group
    """The devices of this rank's node."""
    neighbours: Peers
    """The same ranks, from host memory."""
    counterparts: Peers
    """The ranks with this one's position on every node."""


ALONE = Connections(None, Peers(), Peers())


@dataclass
class _Groups:
    connections: Connections = ALONE
    holder: "weakref.ref[Reservation] | None" = None
    busy: bool = False
    reservations: int = 0

    @property
    def is_free(self) -> bool:
        return not self.busy and (self.holder is None or self.holder() is None)


class Reservation:
    def __init__(self, groups: _Groups | None = None, index: int = 0) -> None:
        self._groups = groups or _Groups()
        self._groups.holder = weakref.ref(self)
        self._groups.reservations += 1
        self.name = f"{index}.{self._groups.reservations}"
        """The same on every rank, and different for each reservation of these groups."""

    def set_busy(self, busy: bool) -> None:
        """Groups that are left with unfinished collectives are never used again."""
        self._groups.busy = busy

    def end(self) -> None:
        if self._groups.holder is not None and self._groups.holder() is self:
            self._groups.holder = None


_pools: dict[object, list[_Groups]] = {}


def keep_launch_order() -> None:
    """Have NCCL start the kernels of all communicators in the order in which the host has launched them.

    Only then does it promise that lowrank's and the framework's cannot deadlock. It reads the variable once, so the
    back ends call this when they are imported.
    """
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def reserve_groups(nodes: Partition, counterparts: Partition) -> tuple[Connections, Reservation]:
    """This rank's connections among these nodes, for nobody else's use. Collective."""
    if world() is None:
        return ALONE, Reservation()
    pool = _pools.setdefault((world(), _frozen(nodes), _frozen(counterparts)), [])
    if pool and not any(each.is_free for each in pool):
        gc.collect()  # A model and its optimizer refer to each other.
    free = gather_json([index for index, each in enumerate(pool) if each.is_free])
    index = min(set.intersection(*map(set, free)), default=len(pool))
    if index == len(pool):
        fast = _new_group(nodes) if len(nodes[0]) > 1 else None
        pool.append(_Groups(Connections(fast, *_connect_hosts(nodes, counterparts))))
    return pool[index].connections, Reservation(pool[index], index)


def shared_peers(nodes: Partition) -> tuple[Peers, Peers]:
    """This rank's neighbours and counterparts, for work that belongs to no optimizer. Collective."""
    return _shared_peers(dist.group.WORLD, _frozen(nodes))


@functools.cache
def _shared_peers(default_group: Group, nodes: Partition) -> tuple[Peers, Peers]:
    return _connect_hosts(nodes, list(zip(*nodes)))


def _connect_hosts(nodes: Partition, counterparts: Partition) -> tuple[Peers, Peers]:
    return connect(nodes), connect(counterparts, member="node")


def shared_group(partition: Partition) -> dist.ProcessGroup:
    """This rank's group in a partition, for a framework's own collectives. Collective."""
    return _shared_group(dist.group.WORLD, _frozen(partition))


@functools.cache
def _shared_group(default_group: Group, partition: Partition) -> dist.ProcessGroup:
    return _new_group(partition)


def group_of_one() -> dist.ProcessGroup:
    """This rank alone. Every rank calls it, and makes only its own."""
    return _group_of_one(dist.group.WORLD)


@functools.cache
def _group_of_one(default_group: Group) -> dist.ProcessGroup:
    return dist.new_group([world_rank()], use_local_synchronization=True)


def _new_group(partition: Partition) -> dist.ProcessGroup:
    # A new group would otherwise wait the back end's default time for a dead peer, not the user's.
    timeout = timeout_of_default_group()
    with explaining_first_contact(world_rank()):
        group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], timeout=timeout)
    return group


def _frozen(partition: Partition) -> Partition:
    return tuple(map(tuple, partition))
