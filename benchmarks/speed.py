"""Step time on shaped links, for lowrank and its rivals: two nodes of one rank. It needs both cores to itself."""

import argparse
import json
from collections.abc import Collection
from statistics import fmean, median
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from lowrank_tools.backends import Setup
from lowrank_tools.estimate import plan_for
from lowrank_tools.models import PRESETS
from lowrank_tools.shapes import describe_model

from . import job
from .cluster import Cluster
from .network import Network
from .speed_report import LIMIT, OURS, write_report
from .tables import RESULTS

MODEL, ROUND_TRIP_MS = "10m", 60
TOKENS_PER_RANK = 32
STEPS = {0.1: 2, 1: 1, 10: 1}
"""A dense all-reduce's time as a multiple of the compute, and the steps of a dense contestant that are timed there."""


class NoCommunication(job.Job):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trainee.model.register_comm_hook(None, debugging_hooks.noop_hook)
        self.trainee.model.require_backward_grad_sync = False


class SixteenBits(job.Job):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trainee.model.register_comm_hook(None, default_hooks.fp16_compress_hook)


class PowerSGD(job.Job):
    """At the rank that saves as much as lowrank does. On Gloo the hook works only with a single bucket."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trainee.model = DistributedDataParallel(self.trainee.model.module, bucket_cap_mb=4096, init_sync=False)
        shapes = [param.shape for param in self.trainee.model.parameters() if param.ndim == 2]
        rank = max(1, sum(map(torch.Size.numel, shapes)) // (30 * sum(map(sum, shapes))))
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        self.trainee.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


CLIP = {"max_grad_norm": 1.0}
CONTESTANTS: dict[str, tuple[type[job.Job], Setup]] = {
    LIMIT: (NoCommunication, Setup("ddp", CLIP, dense=True)),
    OURS[0]: (job.Job, Setup("zero2", CLIP)),
    OURS[1]: (job.Job, Setup("fsdp2", CLIP, replicate=True)),
    "DDP, PowerSGD": (PowerSGD, Setup("ddp", CLIP, dense=True)),
    "DDP, 16-bit hook": (SixteenBits, Setup("ddp", CLIP, dense=True)),
    "stock HSDP": (job.Job, Setup("fsdp2", CLIP, dense=True, replicate=True)),
    "stock ZeRO-2": (job.Job, Setup("zero2", CLIP, dense=True)),
}


def _seconds(cluster: Cluster, name: str, steps: int) -> list[float]:
    return [fmean(ranks) for ranks in zip(*cluster.run(job.steps, name, steps))]


def on_links(sequences: int, names: Collection[str] = tuple(CONTESTANTS)) -> dict[str, Any]:
    preset = PRESETS[MODEL]
    with Network(2) as network, Cluster(2, 1, network, timeout=600) as cluster:
        for name in names:
            parameters = cluster.run(job.start, name, *CONTESTANTS[name], preset, sequences)[0]
            cluster.run(job.warm_up, name)
        # Taking turns evens out the machine's changes of pace.
        turns = [{name: _seconds(cluster, name, 1)[0] for name in (LIMIT, *OURS)} for _ in range(6)]
        times = {"unshaped": {name: [turn[name] for turn in turns] for name in turns[0]}}
        compute, rates = median(times["unshaped"][LIMIT]), {}
        for multiple, steps in STEPS.items():
            rates[str(multiple)] = rate = 4 * parameters / (multiple * compute)
            network.limit(rate)
            times[str(multiple)] = {
                name: _seconds(cluster, name, 2 if name in OURS or "PowerSGD" in name else steps)
                for name in names
                if name != LIMIT
            }
    return {"times": times, "rates": rates}


def _round_trips() -> dict[str, dict[str, float]]:
    """What a delay adds, with steps short enough for it to stand out. The base goes through the same slow relay."""
    seconds = {}
    for delay in (0.01, ROUND_TRIP_MS):
        with Network(2, delay) as network, Cluster(2, 1, network) as cluster:
            for name in OURS:
                cluster.run(job.start, name, *CONTESTANTS[name], PRESETS[MODEL], 2)
                for restart in (0, 1):
                    network.restart_idle_connections(restart)
                    seconds[name, restart, delay] = fmean(_seconds(cluster, name, 6 if restart else 12)[-6:])
    return {
        str(restart): {
            name: (seconds[name, restart, delay] - seconds[name, restart, 0.01]) * 1000 / delay for name in OURS
        }
        for restart in (1, 0)
    }


def _memory(sequences: int) -> dict[str, list[int]]:
    peaks = {}
    for name, (kind, setup) in CONTESTANTS.items():
        with Cluster(2) as cluster:
            peaks[name] = cluster.run(job.peak_memory, kind, setup, PRESETS[MODEL], sequences)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report-only", action="store_true", help="redraw from the stored results")
    path = RESULTS / "speed.json"
    if not parser.parse_args().report_only:
        rank = max(matrix.rank for matrix in plan_for(describe_model(MODEL), {}, 4).matrices.values())
        sequences = -(-TOKENS_PER_RANK * rank // PRESETS[MODEL].sequence_length)
        results = {"model": MODEL, "tokens": sequences * PRESETS[MODEL].sequence_length} | on_links(sequences)
        results |= {"round_trips": _round_trips(), "memory": _memory(sequences)}
        path.write_text(json.dumps(results, indent=1) + "\n")
    write_report(json.loads(path.read_text()))


if __name__ == "__main__":
    main()
