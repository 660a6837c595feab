"""Sites and their lighthouse, each on a machine of its own. The benchmarks and the tests both use them."""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lowrank_core.comm.collectives import world_rank
from lowrank_core.sites import lighthouse, timing

from .cluster import Cluster
from .network import Network

PORT, SECRET = 29510, "not the secret of any real run"
Row = dict[str, Any]
_servers: list[Any] = []


def _prepare(times: dict[str, float]) -> None:
    os.environ["LOWRANK_SECRET"] = SECRET
    vars(timing).update(times)


def _serve(address: str) -> None:
    _servers.append(lighthouse.serve(address))


class Sites(ExitStack):
    """Site k is on node k, and the lighthouse on the node after the last."""

    def __init__(self, count: int, times: dict[str, float] | None = None) -> None:
        """`times` replace those of the protocol."""
        super().__init__()
        self.count, self._times = count, times or {}
        self.network = self.enter_context(Network(count + 1))
        self.lighthouse = f"{self.network.address(count)}:{PORT}"
        self.jobs: dict[int, Cluster] = {}
        self.start_lighthouse()

    def start_lighthouse(self) -> None:
        self.launch(self.count).run(_serve, self.lighthouse)

    def launch(self, node: int, ranks: int = 1) -> Cluster:
        self.jobs[node] = self.enter_context(Cluster(1, ranks, self.network, first_node=node))
        self.jobs[node].run(_prepare, self._times)
        return self.jobs[node]

    def settings(self, node: int) -> dict[str, str]:
        return {"lighthouse": self.lighthouse, "site": f"site {node}"}

    def kill(self, node: int) -> None:
        self.jobs[node].close()

    def freeze(self, node: int, frozen: bool = True) -> None:
        for process in self.jobs[node].processes:
            assert process.pid is not None
            os.kill(process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)

    def cut_off(self, node: int, apart: bool = True, from_lighthouse: bool = True) -> None:
        for other in set(range(self.count + from_lighthouse)) - {node}:
            self.network.separate(node, other, apart)


class Journal:
    """What sites did, as JSON lines that outlive them."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, **row: Any) -> None:
        if world_rank() == 0:
            with self._path.open("a") as file:
                file.write(json.dumps(row | {"time": time.monotonic()}) + "\n")

    def watch(self, optimizer: Any) -> None:
        """Write a fingerprint of all shared weights after every entry that lands."""
        engine = optimizer.engine
        everything = [fragment for part in engine.plan.parts for fragment in part]

        @engine.layout.patches.around(engine.strategy.shared, "step")
        def step(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            fingerprint = int(engine.strategy.shared.measure(everything).fingerprint)
            self.write(site=optimizer.settings.site, entry=engine.strategy.syncs.head.entries, fingerprint=fingerprint)

    def write_step(self, optimizer: Any) -> None:
        stats = optimizer.stats
        self.write(site=optimizer.settings.site, step=stats.run_steps, sites=stats.sites, states=stats.repairs)

    def rows(self, key: str, node: int | None = None) -> list[Row]:
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [row for row in map(json.loads, lines) if key in row and (node is None or row["site"] == f"site {node}")]

    def disagreements(self) -> int:
        """The entries after which two sites had different shared weights."""
        fingerprints: dict[int, set[int]] = {}
        for row in self.rows("entry"):
            fingerprints.setdefault(row["entry"], set()).add(row["fingerprint"])
        return sum(len(found) > 1 for found in fingerprints.values())

    def wait_for(self, nodes: list[int], sites: int, seconds: float = 90) -> None:
        """Until each of these has, from now on, taken a step after a sync of this many sites."""
        began = time.monotonic()
        while not all(any(r["time"] > began and r["sites"] == sites for r in self.rows("step", n)) for n in nodes):
            if time.monotonic() - began > seconds:
                raise TimeoutError(f"The sites {nodes} had no sync of {sites} in {seconds:g} s")
            time.sleep(0.5)
