"""Whole runs of `lowrank train` on the novels between two nodes, with start-up and evaluation, by the kernel's
count."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.contestants import CLIP, CORES
from benchmarks.harness.network import Network
from benchmarks.harness.panel.workload import TOKENS
from benchmarks.harness.speed_report import crossing, steps_to_a_common_loss
from benchmarks.harness.tables import markdown, publish
from lowrank_core.metrics import read_metrics
from lowrank_tools import units
from lowrank_tools.cli import main as lowrank
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.models import PRESETS

from .harness import job

MODEL, LINK = "tiny", 200e6 / 8


def _train(data: Path, output: Path, flags: str) -> list[str]:
    places = [data / "train.txt.gz", "--valid", data / "valid.txt.gz", "--token-cache", TOKENS, "--output", output]
    rule = [] if "adamw" in flags else ["--set", "rule=adam"]
    return [*map(str, places), "--model", MODEL, "--set", "weight_decay=0", *rule, *flags.split()]


def under_zero_2(data: Path, folder: Path) -> str:
    """The preset's rates were tuned for AdamW."""
    runs: dict[str, Any] = {}
    with Network(2) as network, Cluster(2, 1, network) as cluster:
        network.limit(LINK)
        for name in ("adamw", "lowrank"):
            cluster.run(job.start, name, job.Job, Setup("zero2", CLIP | CORES, name == "adamw"), PRESETS[MODEL], 8)
            step_seconds = fmean(step.seconds for step in cluster.run(job.steps, name, 32)[0][2:])
            command = _train(data, folder / name, f"--optimizer {name} --steps 600 --eval-every 60 --save-every 0")
            kernel, _ = cluster.count(lowrank, ["train", *command])
            runs[name] = kernel, step_seconds, [row for row in read_metrics(folder / name).rows if "valid_loss" in row]
    target, needed = max(rows[-1]["valid_loss"] for *_, rows in runs.values()), steps_to_a_common_loss(runs)
    adamw_steps = crossing([[row["step"], row["valid_loss"]] for row in runs["adamw"][2]], target)
    traffic, times = [], []
    for name, (kernel, step_seconds, rows) in runs.items():
        row = {
            "Optimizer": name,
            "Validation loss": f"{rows[-1]['valid_loss']:.3f}",
            "Kernel's count": units.size(kernel),
        }
        own = f"{rows[-1]['bytes_sent'] / kernel - 1:+.1%}" if name == "lowrank" else ""
        traffic.append(row | {"Saving": f"{runs['adamw'][0] / kernel:.1f}×", "Own count": own})
        seconds = crossing([[row["seconds"], row["valid_loss"]] for row in rows], target)
        times.append(
            {
                "Optimizer": name,
                "Measured": units.duration(seconds),
                "Predicted": units.duration(step_seconds * needed[name] * adamw_steps),
            }
        )
    publish("time to loss", markdown(times))
    return markdown(traffic)


def _launched(launcher: str, command: list[str], hostfile: Path) -> float:
    with Network(2) as network:
        hostfile.write_text("".join(f"{network.address(node)} slots=2\n" for node in range(2)))
        start = {
            "deepspeed": ["--hostfile", str(hostfile), "--no_ssh", "--master_addr", network.address(0)],
            "torchrun": ["--nnodes", "2", "--nproc_per_node", "2", "--master_addr", network.address(0)],
        }[launcher]
        program, environment = str(Path(sys.executable).with_name(launcher)), os.environ | {"OMP_NUM_THREADS": "1"}
        module = ["--module", "lowrank_tools.train", *command]
        nodes = [
            subprocess.Popen(
                [*network.inside(node), program, *start, "--node_rank", str(node), *module], env=environment
            )
            for node in range(2)
        ]
        if any([node.wait() for node in nodes]):
            raise SystemExit(f"{launcher} failed")
        return network.sent()


def under_launchers(data: Path, folder: Path) -> str:
    rows = []
    for launcher, backend, twin, stock in (
        ("deepspeed", "zero3", "ZeRO-3", "--node-size 1"),
        ("torchrun", "fsdp2", "HSDP", ""),
    ):
        ours, dense = (
            _launched(
                launcher,
                _train(
                    data,
                    folder / f"{backend}{len(flags)}",
                    f"--backend {backend} --steps 40 --eval-sequences 16 {flags}",
                ),
                folder / "hosts",
            )
            for flags in ("", f"--optimizer adamw {stock}")
        )
        row = {"Launcher": f"`{launcher}`", "Stock layout": twin, "Stock": units.size(dense)}
        rows.append(row | {"lowrank": units.size(ours), "Saving": f"{dense / ours:.1f}×"})
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--only", choices=("zero2", "launchers"))
    args = parser.parse_args()
    for name, measure in (("zero2", under_zero_2), ("launchers", under_launchers)):
        if args.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                publish(f"end to end: {name}", measure(args.data, Path(folder)))


if __name__ == "__main__":
    main()
