"""Sites and their store, each on a machine of its own. The benchmarks and the tests both use them."""

import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import world_rank
from lowrank_core.sites import identity, store, syncs
from lowrank_core.sites.weights import SiteWeights

from .cluster import Cluster, RankError
from .network import Network
from .stores import BUCKET, Delayed, S3Server

SECRET = "not the secret of any real run"
STEPS_IN_A_ROW = 12
Row = dict[str, Any]


def prepare_site(environment: dict[str, str], request_seconds: float) -> None:
    os.environ.update(environment, LOWRANK_SECRET=SECRET)
    vars(syncs)["connect"] = lambda url: Delayed(store.connect(url), request_seconds)


def meet(folder: Path, name: str, count: int) -> None:
    """Return once this many sites have come here. Collective in each site."""
    (folder / f"{name} {gather_json(os.getpid())[0]}").touch()
    while len(list(folder.glob(f"{name} *"))) < count:
        time.sleep(0.01)


class Sites(ExitStack):
    """With a folder, the sites share this machine. Without, site k is on node k, and an S3 server on the last node."""

    def __init__(self, count: int, folder: Path | None = None, round_trip_ms: float = 0) -> None:
        """The round trip is added to the link of site 0."""
        super().__init__()
        self.count, self.store, self._environment = count, str(folder), dict[str, str]()
        self.founder = 0
        self.request_seconds = 0.0
        """It is added to each request of the sites that are launched from then on."""
        self.jobs: dict[int, Cluster] = {}
        self._has_network = folder is None
        if self._has_network:
            self.network = self.enter_context(Network(count + 1, round_trip_ms))
            self.server = self.enter_context(S3Server(self.network.address(count), self.network.inside(count)))
            self.store, self._environment = f"s3://{BUCKET}/runs/first", self.server.environment

    def launch(self, node: int, ranks: int = 1) -> Cluster:
        cluster = Cluster(1, ranks, self.network if self._has_network else None, first_node=node)
        self.jobs[node] = self.enter_context(cluster)
        cluster.run(prepare_site, self._environment, self.request_seconds)
        return cluster

    def settings(self, node: int) -> dict[str, Any]:
        return {"store": self.store, "site": f"site {node}", "founder": f"site {self.founder}"}

    def results(self, nodes: Sequence[int], seconds: float = 120) -> list[Any]:
        """A site that fails may leave the others waiting, so its error comes first."""
        found: dict[int, Any] = {}
        deadline = time.monotonic() + seconds
        while waiting := [node for node in nodes if node not in found]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The sites {waiting} have not ended in {seconds:g} s")
            for node in (node for node in waiting if self.jobs[node].has_result(0, 0.05)):
                found[node] = self.jobs[node].result(0)
                if isinstance(found[node], RankError):
                    raise found[node]
        return [found[node] for node in nodes]

    def kill(self, node: int) -> None:
        self.jobs[node].close()

    def freeze(self, node: int, frozen: bool = True) -> None:
        for process in self.jobs[node].processes:
            assert process.pid is not None
            os.kill(process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)

    def cut_off(self, node: int, apart: bool = True) -> None:
        self.network.separate(node, self.count, apart)


class Journal:
    """What sites did, as JSON lines that outlive them."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, **row: Any) -> None:
        if world_rank() == 0:
            with self._path.open("a") as file:
                file.write(json.dumps(row | {"time": time.monotonic()}) + "\n")

    def watch(self, optimizer: Any) -> None:
        """Write a checksum of a part's shared weights and momentum after every sync that lands in it."""
        engine, shared = optimizer.engine, optimizer.engine.strategy.shared
        shards = {shard.name: shard for shard in engine.shards}

        @engine.layout.patches.around(SiteWeights, "land")
        def land(stock: Callable[..., None], weights: Any, slot: Any, part: int, mean: Any, sent: Any) -> None:
            stock(weights, slot, part, mean, sent)
            sums = []
            for tensors in (shared.weights, shared.momenta) if mean is not None else ():
                spans = {shards[each.name]: tensors[shards[each.name]] * 0 for each in engine.plan.parts[part]}
                for name, span, *_ in engine.plan.parts[part]:
                    own = span.overlap(shards[name].weight_span).within(shards[name].weight_span)
                    own.of(spans[shards[name]]).copy_(own.of(tensors[shards[name]]))
                sums += identity.checksums({shard: each + 0 for shard, each in spans.items()}, engine.layout)
            if sums:
                self.write(site=optimizer.settings.site, sync=str([*slot, part]), checksum=sum(sums))

    def write_step(self, optimizer: Any) -> None:
        stats = optimizer.stats
        self.write(site=optimizer.settings.site, step=stats.run_steps, sites=stats.sites, repairs=stats.repairs)

    def rows(self, key: str, node: int | None = None) -> list[Row]:
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [row for row in map(json.loads, lines) if key in row and (node is None or row["site"] == f"site {node}")]

    def disagreements(self) -> int:
        """Return after how many syncs two sites had different shared weights."""
        checksums: dict[str, set[int]] = {}
        for row in self.rows("sync"):
            checksums.setdefault(row["sync"], set()).add(row["checksum"])
        return sum(len(found) > 1 for found in checksums.values())

    def wait_for(self, nodes: list[int], sites: int, seconds: float = 90) -> float:
        """Wait until each of these has, from now on, taken several steps in a row after syncs of this many sites.

        Return the seconds until the last of those rows began. One step would not do, since syncs land late.
        """
        began = time.monotonic()
        while time.monotonic() - began < seconds:
            latest = [self.rows("step", node)[-STEPS_IN_A_ROW:] for node in nodes]
            good = [[row for row in rows if row["time"] > began and row["sites"] == sites] for rows in latest]
            if all(len(rows) == STEPS_IN_A_ROW for rows in good):
                return max(rows[0]["time"] for rows in good) - began
            time.sleep(0.3)
        raise TimeoutError(f"The sites {nodes} had no sync of {sites} in {seconds:g} s")
