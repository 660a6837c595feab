"""The parts of `scripts/gpu` that launch other programs: the README's examples, and the GPU tests."""

import re
import sys
import time
from collections.abc import Iterator

import torch

from lowrank_tools.training.backends import has_deepspeed
from lowrank_tools.training.launch import free_port

from .cluster import as_a_host_of_its_own
from .deadline import Command, capture_each_until, capture_until

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
DEEPSPEED = (sys.executable, "-m", "deepspeed.launcher.runner")
TEST_CLUSTERS = {
    "own_gpus": "A GPU for each, over NCCL",
    "2x2": "2 × 2 on one GPU, over Gloo",
    "shared_nccl": "2 × 2 on one GPU, over NCCL",
    "3x2": "3 × 2 on one GPU, over Gloo",
}
"""By their names in tests/test_gpu.py."""


def examples(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    launches = list(_launches())
    failed = False
    for index, (script, ranks, commands) in enumerate(launches):
        status, printed = capture_until(_share_of(deadline, len(launches) - index), commands)
        results = re.findall(r"loss \S+, \S+ fewer bytes", printed)
        is_sound = status == 0 and bool(results) and "nan" not in results[0]
        failed |= not is_sound
        result = results[0] if is_sound else "out of time" if status is None else "FAILED"
        yield {"Example": f"`{script}`", "Ranks": ranks, "Result": result}
    if failed:
        raise SystemExit("An example did not train. What it printed is above.")


def tests(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    """The clusters run side by side. One that runs out of time has failed only if a test has, or none has passed."""
    clusters = {"side_stream and fsdp2 and 2x2": TEST_CLUSTERS["2x2"]} if smoke else TEST_CLUSTERS
    pytest = [sys.executable, "-m", "pytest", "-q", "--all", "tests/test_gpu.py", "-k"]
    outcomes = capture_each_until(deadline, [Command([*pytest, keyword]) for keyword in clusters])
    failed = False
    for ranks, (status, printed) in zip(clusters.values(), outcomes):
        counts = re.findall(r"\d+ (?:passed|failed|skipped|error)", printed.strip().rpartition("\n")[2])
        result = ", ".join([*counts, *(["out of time"] if status is None else [])]) or "FAILED"
        failed |= bool(status) or "passed" not in result or "failed" in result or "error" in result
        yield {"Ranks": ranks, "`tests/test_gpu.py`": result}
    if failed:
        raise SystemExit("The GPU tests failed. Mend that before trusting any figure.")


def _launches() -> Iterator[tuple[str, str, list[Command]]]:
    """Each example on two ranks, as its first line says. With a single GPU, on one rank and then as two machines."""
    gpus = torch.cuda.device_count()
    ranks = "1" if gpus == 1 else "2"
    launchers = {"examples/fsdp_loop.py": [*TORCHRUN, "--nproc-per-node", ranks, "--master-port"]}
    if has_deepspeed():
        launchers["examples/deepspeed_loop.py"] = [*DEEPSPEED, "--num_accelerators", ranks, "--master_port"]
    for script, launcher in launchers.items():
        yield script, ranks, [Command([*launcher, str(free_port()), script])]
    for script in launchers if gpus == 1 else ():
        yield script, "2 machines on one GPU, over NCCL", as_two_machines(script)


def as_two_machines(script: str) -> list[Command]:
    meeting = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [
        Command([*TORCHRUN, *meeting, "--node-rank", str(node), script], as_a_host_of_its_own(node))
        for node in range(2)
    ]


def _share_of(deadline: float, left: int) -> float:
    """Return the deadline of the first of `left` jobs, which have the time until `deadline` between them."""
    now = time.monotonic()
    return now + (deadline - now) / left
