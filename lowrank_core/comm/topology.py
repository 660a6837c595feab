"""Which ranks share a node, and which are their counterparts on the other nodes."""

import os
import socket
import warnings
from dataclasses import dataclass, field
from itertools import chain, groupby

from lowrank_core.errors import LowRankError
from lowrank_core.spans import Span, even_share

from .agreement import gather_json
from .collectives import Group, position, size, world_rank, world_size
from .groups import Reservation, reserve_groups
from .peers import Peers

GRACE = 1.1
"""A rank waits a little longer for its neighbours than they do for the link, since their error has the cause."""


@dataclass(frozen=True)
class Topology:
    """Dense traffic stays in `fast`, the only group that may use NCCL. Only encoded bytes go to `counterparts`."""

    fast: Group = None
    neighbours: Peers = field(default_factory=Peers)
    """The ranks of `fast` again, for what their hosts tell each other."""
    counterparts: Peers = field(default_factory=Peers)
    reservation: Reservation = field(default_factory=Reservation)
    """While it lives, nobody else is given these groups."""
    holders: tuple[int, ...] = ()
    """The job's ranks that hold these parameters. If it is empty, all do."""

    @property
    def node_size(self) -> int:
        return size(self.fast)

    @property
    def local_rank(self) -> int:
        return position(self.fast)

    @property
    def nodes(self) -> int:
        return self.counterparts.size

    @property
    def node(self) -> int:
        return self.counterparts.position

    def share(self, numel: int) -> Span:
        """This rank's even share of something that its node holds."""
        return even_share(numel, self.node_size, self.local_rank)

    def set_timeout(self, seconds: float | None) -> None:
        """Say for how long another node may be silent. `None` stands for the default process group's timeout."""
        self.counterparts.timeout = seconds or self.counterparts.default_timeout
        self.neighbours.timeout = GRACE * (seconds or self.neighbours.default_timeout)


def hosts() -> list[str]:
    """A name for each rank's machine, as the launcher started them."""
    launcher_node = os.environ.get("GROUP_RANK") or os.environ.get("CROSS_RANK") or os.environ.get("SLURM_NODEID")
    return gather_json(launcher_node or socket.gethostname())


def machines() -> list[int]:
    """The number of ranks on each machine, in rank order."""
    return [len(list(ranks)) for _, ranks in groupby(hosts())]


def from_nodes(nodes: list[list[int]]) -> Topology:
    """`nodes[j][k]` is the global rank at position k of node j. Collective."""
    return from_parts([nodes])


def from_parts(parts: list[list[list[int]]]) -> Topology:
    """For a model whose parts are on different ranks. Each part has its nodes, as for `from_nodes`. Collective."""
    nodes = [ranks for part in parts for ranks in part]
    counterparts = [ranks for part in parts for ranks in zip(*part)]
    (holders,) = (ranks for part in parts if world_rank() in (ranks := tuple(chain(*part))))
    connections, reservation = reserve_groups(nodes, counterparts)
    topology = Topology(*connections, reservation, holders)
    topology.set_timeout(None)
    return topology


def within_nodes(topology: Topology, color: int) -> Topology:
    """Collective. Return a topology of one node: the ranks of this one's that give the same `color`."""
    everyones = [tuple(each) for each in gather_json([topology.node, color])]
    groups = [[rank for rank, its in enumerate(everyones) if its == each] for each in sorted(set(everyones))]
    connections, reservation = reserve_groups(groups, consecutive_nodes(1))
    return Topology(*connections, reservation)


def resolve_node_size(node_size: int | None) -> int:
    """`None` means one node a machine, or one a rank when there is a single machine. Collective."""
    ranks = world_size()
    if node_size is None:
        counts = machines()
        if len(set(counts)) > 1:
            raise LowRankError(
                f"The nodes are of unequal size: they run {counts} ranks. Start as many ranks on each, or set "
                "node_size to a number that divides them all (1 always works)."
            )
        node_size = counts[0] if len(counts) > 1 else 1
    if ranks % node_size:
        raise LowRankError(
            f"node_size is {node_size}, which does not divide the {ranks} ranks. Set it to the ranks on each node."
        )
    return node_size


def from_node_size(node_size: int | None) -> Topology:
    """Nodes of consecutive ranks."""
    return from_nodes(consecutive_nodes(resolve_node_size(node_size)))


def consecutive_nodes(node_size: int) -> list[list[int]]:
    return [list(range(first, first + node_size)) for first in range(0, world_size(), node_size)]


def from_sharding(nodes: list[list[int]], node_size: int | None, fix: str) -> Topology:
    """For a framework that has already chosen the nodes, by sharding the model inside each."""
    if node_size not in (None, len(nodes[0])):
        raise LowRankError(
            f"node_size is {node_size}, but the model is sharded over {len(nodes[0])} ranks. Leave node_size out. {fix}"
        )
    of_rank = hosts()
    of_nodes = [{of_rank[rank] for rank in ranks} for ranks in nodes]
    are_islands = (len(nodes) > 1 or node_size is not None) and sum(map(len, of_nodes)) == len(set(of_rank))
    if max(map(len, of_nodes)) > 1 and not are_islands and world_rank() == 0:
        warnings.warn(
            f"A shard group spans several machines, so dense traffic crosses between them. {fix} A node may be several "
            "whole machines that share a fast link.",
            stacklevel=1,
        )
    return from_nodes(nodes)


def spanning_warning(fix: str) -> str | None:
    """What rank 0 should say about a model that is fully sharded over several machines. Collective."""
    count = len(machines())
    if count == 1 or world_rank():
        return None
    return (
        f"The model is sharded across {count} nodes, so its weights cross the slow link in every forward and backward "
        f"pass and lowrank can save only about a third of the traffic. {fix}"
    )
