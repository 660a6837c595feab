"""Whole runs of `lowrank train` on the novels between two nodes, with start-up and evaluation, by the kernel's
count."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.network import Network
from benchmarks.harness.panel.workload import TOKENS
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units

MODEL = "tiny"


def _train(data: Path, output: Path, flags: str) -> list[str]:
    places = [data / "train.txt.gz", "--valid", data / "valid.txt.gz", "--token-cache", TOKENS, "--output", output]
    return [*map(str, places), "--model", MODEL, *flags.split()]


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
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        publish("end to end", under_launchers(data, Path(folder)))


if __name__ == "__main__":
    main()
