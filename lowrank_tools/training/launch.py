"""Starting workers, joining them in a process group, and ending them with a message instead of a traceback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import all_ranks
from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.rendezvous import fresh_prefix
from lowrank_core.errors import CommunicationError, LostPeer, is_lost_peer

JOIN_SECONDS = 1800
GRACE_SECONDS = 10
"""How long the others may take to stop by themselves once a worker has failed."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn(workers: int, arguments: Sequence[str]) -> int:
    """Run `lowrank ARGUMENTS` in each of `workers` local processes. Returns the exit status."""
    devices = torch.cuda.device_count()
    if 0 < devices < workers:
        raise LowRankError(
            f"--workers is {workers}, and the machine has {devices} GPUs. Lower it, or set CUDA_VISIBLE_DEVICES= to "
            "use the CPU."
        )
    shared = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // workers)), **os.environ}
    shared |= {"WORLD_SIZE": str(workers), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "lowrank_tools", *arguments]
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(workers)
    ]

    def pass_on(number: int, frame: object) -> None:
        for process in processes:
            process.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the workers too.
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        time.sleep(0.1)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        process.kill()
    status = next(filter(None, statuses), 0)
    return 128 - status if status < 0 else status


@contextmanager
def process_group(timeout: float) -> Iterator[None]:
    """Join the launcher's ranks, or be a world of one. `timeout` is the seconds to wait for a peer."""
    joining = not dist.is_initialized()
    if joining:
        _join(timeout)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, LostPeer):
            raise LowRankError(f"{error}\nRun the same command again to carry on from the last checkpoint.") from error
        if _shows_a_lost_peer(error):
            raise LowRankError(
                f"Rank {world_rank()} lost a peer: another worker died, or was silent for longer than --timeout. Run "
                f"the same command again to carry on from the last checkpoint. The cause: {error}"
            ) from error
        if isinstance(error, CommunicationError):
            raise LowRankError(str(error)) from error
        raise
    if joining:
        all_ranks().barrier("the end of the job")
        dist.destroy_process_group()


def _shows_a_lost_peer(error: RuntimeError) -> bool:
    """Return whether a collective of the framework's has failed for that reason."""
    return ("gloo/transport" in str(error) and is_lost_peer(error)) or "NCCL communicator was aborted" in str(error)


def _join(timeout: float) -> None:
    if "RANK" not in os.environ:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        os.environ.update(alone, MASTER_PORT=str(free_port()))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    try:
        store = dist.PrefixStore(fresh_prefix(store, rank, ranks, JOIN_SECONDS), store)
    except dist.DistStoreError as error:
        raise LowRankError(f"Not all {ranks} ranks have joined. Check that every node has started the job.") from error
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), store=store, rank=rank, world_size=ranks)


def rank_device() -> torch.device:
    """Return the device that this rank trains on, which is the one that the default process group sends from."""
    backend = str(dist.get_backend()) if dist.is_initialized() else "gloo"
    accelerator = torch.accelerator.current_accelerator()
    if "gloo" in backend or accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def say(message: str) -> None:
    if world_rank() == 0:
        print(message, flush=True)
