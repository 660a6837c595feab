"""Real ranks over Gloo, which run one function after another. The benchmarks and the tests both use them."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

import torch
import torch.distributed as dist

from lowrank_tools.training.launch import free_port

from .network import INTERFACE, Network

# Ranks are forked from a process that has done the imports, which take ten seconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.harness.preload"])

Gpus = Literal["own", "one over NCCL", "one over Gloo"] | None
"""A GPU for each rank, over NCCL; or the first GPU for all of them."""


def as_a_host_of_its_own(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks of one host on one GPU. With this environment it takes each rank for another host.

    NCCL does not support that, so whatever uses it needs a timeout.
    """
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}


class RankError(Exception):
    pass


def _serve(pipe: Connection, environment: dict[str, str], namespace: str | None, timeout: float, gpus: Gpus) -> None:
    if namespace:
        with open(namespace) as file:
            if ctypes.CDLL(None).setns(file.fileno(), 0):
                raise OSError(f"Cannot enter {namespace}")
    gc.freeze()  # DeepSpeed collects garbage often, and would walk through all the imports each time.
    os.environ.update(environment)
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    if int(environment["WORLD_SIZE"]) > len(os.sched_getaffinity(0)):
        # Gloo's threads spin on each other's locks. Where they must share cores, one that wakes should wait its turn.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if gpus:
        torch.cuda.set_device(int(environment["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpus in ("own", "one over NCCL") else "gloo", timeout=timedelta(seconds=timeout))
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*args)
        except BaseException:
            result = RankError(traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))  # `send` would put tensors in shared memory.


class Cluster:
    def __init__(
        self,
        nodes: int,
        node_size: int = 1,
        network: Network | None = None,
        timeout: float = 120,
        gpus: Gpus = None,
        first_node: int = 0,
    ) -> None:
        """With a `network`, the nodes are machines on it, from `first_node` on. Without, all ranks share one."""
        self.size, self.network, self._pipes, self.processes = nodes * node_size, network, [], []
        shared = {
            "WORLD_SIZE": self.size,
            "MASTER_PORT": free_port(),
            "GLOO_SOCKET_IFNAME": INTERFACE if network else "lo",
        }
        shared |= {"MASTER_ADDR": network.address(first_node) if network else "127.0.0.1"}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(self.size))))
        shared |= {"CUDA_VISIBLE_DEVICES": visible if gpus else ""}
        for rank in range(self.size):
            node, local = divmod(rank, node_size) if network else (0, rank if gpus in (None, "own") else 0)
            own = {
                key: str(value)
                for key, value in (shared | {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node}).items()
            }
            own |= as_a_host_of_its_own(rank) if gpus == "one over NCCL" else {}
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(
                target=_serve, args=(theirs, own, network and network.namespace(first_node + node), timeout, gpus)
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        for rank, pipe in enumerate(self._pipes):
            with self._naming_a_death(rank):
                pipe.send((function, args))

    def has_result(self, rank: int, seconds: float) -> bool:
        return self._pipes[rank].poll(seconds)

    def result(self, rank: int, seconds: float = 600) -> Any:
        if not self.has_result(rank, seconds):
            raise RankError(f"Rank {rank} gave no answer in {seconds:g} s")
        with self._naming_a_death(rank):
            return self._pipes[rank].recv()

    def run(self, function: Callable[..., Any], *args: Any, seconds: float = 600) -> list[Any]:
        """Each rank's result of `function(*args)`. A failure on any rank closes the cluster."""
        results: dict[int, Any] = {}
        deadline = time.monotonic() + seconds
        try:
            self.start(function, *args)
            while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
                if not (ready := wait(waiting, deadline - time.monotonic())):
                    raise RankError(f"Only ranks {sorted(results)} answered in {seconds:g} s")
                rank = self._pipes.index(ready[0])  # type: ignore[arg-type]
                results[rank] = self.result(rank)
                if isinstance(results[rank], RankError):
                    raise RankError(f"On rank {rank}: {results[rank]}")
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    def count(self, function: Callable[..., Any], *args: Any) -> tuple[float, list[Any]]:
        """The bytes that a node sent while the function ran, by the kernel's counters, and the results."""
        assert self.network is not None
        before, results = self.network.sent(), self.run(function, *args)
        return self.network.sent() - before, results

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []

    @contextmanager
    def _naming_a_death(self, rank: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            self.processes[rank].join()
            raise RankError(f"Rank {rank} has ended, with the exit code {self.processes[rank].exitcode}") from error

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
