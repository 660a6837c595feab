"""How the ranks of a job find each other for lowrank's own Gloo connections. They meet in the default group's store.

No collective of the default group is used, so this works whatever its back end is, and touches no accelerator.
"""

import functools
import json
import os
import socket
import time
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Any

import torch.distributed as dist

from lowrank_core._torch import new_gloo_backend, timeout_of_default_group
from lowrank_core.errors import explaining_first_contact

from .collectives import world_rank, world_size
from .peers import Peers
from .route import address_towards


class _Rendezvous:
    def __init__(self, default_group: dist.ProcessGroup) -> None:
        self.timeout = timeout_of_default_group()
        store, rank, ranks = default_group.get_group_store(), world_rank(), world_size()
        asking = dist.PrefixStore("lowrank", store)
        self.store = dist.PrefixStore(fresh_prefix(asking, rank, ranks, self.timeout.total_seconds()), store)
        self.connections = 0

        master = None if os.environ.get("GLOO_SOCKET_IFNAME") else _host_of(store)
        address = master and address_towards(master)
        self.store.set(f"machine {rank}", json.dumps([socket.gethostname(), address]))
        published = self.store.multi_get([f"machine {other}" for other in range(ranks)])
        self.hosts, addresses = zip(*map(json.loads, published))
        self.interface = _interface(address, addresses)


@functools.cache
def _rendezvous(default_group: dist.ProcessGroup) -> _Rendezvous:
    return _Rendezvous(default_group)


def connect(partition: Sequence[Sequence[int]], member: str = "rank") -> Peers:
    """Connect this rank to the others of its group in `partition`. Every rank of the job calls this.

    With `member="node"`, errors name each one as the node that its position stands for.
    """
    (ranks,) = (ranks for ranks in partition if world_rank() in ranks)
    if len(ranks) == 1:
        return Peers()
    with explaining_first_contact(world_rank()):
        meeting, position = _rendezvous(dist.group.WORLD), ranks.index(world_rank())
        meeting.connections += 1
        store = dist.PrefixStore(f"group {meeting.connections} of rank {ranks[0]}", meeting.store)
        backend = new_gloo_backend(store, position, len(ranks), meeting.interface, meeting.timeout)
    names = [f"rank {rank} on {meeting.hosts[rank]}" for rank in ranks]
    if member != "rank":
        names = [f"{member} {index} ({name})" for index, name in enumerate(names)]
    return Peers(backend, names, position, meeting.timeout.total_seconds())


def fresh_prefix(store: dist.Store, rank: int, ranks: int, seconds: float) -> str:
    """Agree on a name that no earlier start of this job has used.

    torchrun keeps its store over restarts, and with it the addresses of workers that are gone. Its count of restarts
    differs between nodes, so rank 0 hands out a new name, in answer to each rank's random one.
    """
    mine, deadline = os.urandom(8).hex(), time.monotonic() + seconds
    if rank:
        store.set(f"asks {rank}", mine)
        prefix = store.get(f"answer {mine}").decode()
        store.add(f"answered {prefix}", 1)
        return prefix
    answered: set[str] = set()
    while store.add(f"answered {mine}", 0) < ranks - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all {ranks} ranks have come within {seconds:g} s.")
        for theirs in {store.get(f"asks {other}").decode() for other in range(1, ranks)} - answered:
            store.set(f"answer {theirs}", mine)
            answered.add(theirs)
        time.sleep(0.02)
    return mine


def _host_of(store: dist.Store) -> str | None:
    """Return the master's name, or None if the ranks have met in a file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _interface(address: str | None, addresses: Sequence[str | None]) -> Any:
    """Return Gloo's device: the first that the user has named, or else the one that leads to the master.

    The master's own name often stands for its loopback. Its ranks then take the route to another machine's.
    """
    gloo = dist.ProcessGroupGloo
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=named.split(",")[0], lazy_init=False)
    if address is None:
        return gloo.create_default_device(lazy_init=False)
    remote = next((each for each in addresses if each and not ip_address(each).is_loopback), None)
    if remote and ip_address(address).is_loopback:
        address = address_towards(remote)
    return gloo.create_device(hostname=address, lazy_init=False)
