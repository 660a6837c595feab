"""Kills `lowrank train` again and again at random moments, and runs bf16 for thousands of steps."""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.job import resident
from benchmarks.harness.tables import markdown, publish
from lowrank_core.comm.replicas import checksum
from lowrank_core.metrics import FILE_NAME, read_metrics
from lowrank_tools import units
from lowrank_tools.cli import main as lowrank
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch, train_step

SAVE_EVERY = 2


def _last_step(run: Path) -> int:
    rows = read_metrics(run).rows if (run / FILE_NAME).exists() and (run / FILE_NAME).stat().st_size else []
    return rows[-1]["step"] if rows else 0


def wait_for_step(run: Path, step: int, seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while _last_step(run) < step:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{run} did not reach step {step}")
        time.sleep(0.02)


def kill_repeatedly(text: Path, folder: Path, kills: int) -> dict[str, Any]:
    """Every other kill waits until a save is under way."""
    flags = (
        f"--model micro --batch-size 4 --sequence-length 16 --eval-sequences 4 --log-every 1 --save-every {SAVE_EVERY}"
    )
    command = ["train", str(text), *flags.split(), "--steps", str(12 * kills), "--dtype", "bf16", "--output"]
    run, chance, reached, in_saves, lost = folder / "killed", random.Random(0), 0, 0, 0

    def saving() -> bool:
        return not all((save / "complete").exists() for save in sorted(run.glob("checkpoints/step-*"))[-1:])

    for kill in range(kills + 1):
        with Cluster(2) as cluster:
            if kill == kills:
                cluster.run(lowrank, [*command, str(run)])
                cluster.run(lowrank, [*command, str(folder / "unbroken")])
            else:
                cluster.start(lowrank, [*command, str(run)])
                wait_for_step(run, reached + 1)
                time.sleep(chance.uniform(0, 0.1))
                while kill % 2 and not saving() and _last_step(run) < reached + 8:
                    time.sleep(0.001)
        # A step is logged before it is saved, so the save of the last logged step may not have finished.
        lost += read_metrics(run).facts["start"] < (reached - 1) // SAVE_EVERY * SAVE_EVERY
        reached, in_saves = _last_step(run), in_saves + saving()
    weights = {(folder / name / "model/model.safetensors").read_bytes() for name in ("killed", "unbroken")}
    return {
        "kills": kills,
        "during a save": in_saves,
        "lost beyond the last save": lost,
        "same as an unbroken run": len(weights) == 1,
    }


def endure(steps: int) -> dict[str, Any]:
    trainee, memory = prepare(Probe(), Setup("zero2", {"lr": 2e-3, "check_every": 0}, dtype="bf16")), []
    for step in range(steps):
        loss = train_step(trainee, batch(step, 8))
        if step + 1 in (steps // 10, steps):
            memory.append(resident("VmRSS"))
    sums = torch.stack([checksum(tensor) for tensor in trainee.optimizer.engine.shared_state()]).tolist()
    return {"sums": sums, "growth": memory[1] - memory[0], "loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        publish("kills", markdown([kill_repeatedly(parser.parse_args().text, Path(folder), 50)]))
    with Cluster(2) as cluster:
        first, second = cluster.run(endure, steps := 5000)
    row = {"steps in bf16": steps, "replicas bit-identical, with repair off": first["sums"] == second["sums"]}
    row |= {"growth of memory after step 500": units.size(max(first["growth"], second["growth"]))}  # type: ignore[dict-item]
    publish("endurance", markdown([row]))


if __name__ == "__main__":
    main()
