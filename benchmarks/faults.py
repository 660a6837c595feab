"""Kills `lowrank train`, and ranks that save into one folder, at random moments. Runs bf16 for thousands of steps."""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.job import resident
from benchmarks.harness.tables import markdown, publish
from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.replicas import checksum
from lowrank_core.metrics import FILE_NAME, read_metrics
from lowrank_core.storage.folders import SUFFIX, drafts_in
from lowrank_tools import units
from lowrank_tools.cli import main as lowrank
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch, train_step

SAVE_EVERY = 2
DAY = 86400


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
    run, chance = folder / "killed", random.Random(0)
    reached = saved = in_saves = lost = 0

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
        lost += read_metrics(run).facts["start"] < saved
        saved = max((int(mark.parent.name[len("step-") :]) for mark in run.glob("checkpoints/*/complete")), default=0)
        reached, in_saves = _last_step(run), in_saves + saving()
    weights = {(folder / name / "model/model.safetensors").read_bytes() for name in ("killed", "unbroken")}
    return {
        "kills": kills,
        "during a save": in_saves,
        "lost beyond the last save": lost,
        "same as an unbroken run": len(weights) == 1,
    }


def _probe_from(folder: Path, backend: str) -> Any:
    trainee = prepare(Probe(), Setup(backend, {"lr": 2e-3}))
    if any(folder.glob(f"*{SUFFIX}")):
        trainee.load(folder)
    return trainee


def _fingerprint(trainee: Any) -> list[int]:
    return [int(checksum(weight)) for weight in trainee.weights().values()]


def save_for_ever(folder: Path, backend: str, wait: bool, clock_errors: list[float]) -> None:
    """Beside the folder, rank 0 notes the weights of each step before its save, and marks the step after it."""
    now, error = time.time, clock_errors[world_rank()]
    time.time, time.time_ns = lambda: now() + error, lambda: int(1e9 * (now() + error))
    trainee = _probe_from(folder, backend)
    for step in itertools.count(trainee.optimizer.stats.steps + 1):
        train_step(trainee, batch(step, 8))
        fingerprint = _fingerprint(trainee)
        if world_rank() == 0:
            folder.with_name(f"{step}.weights").write_text(json.dumps(fingerprint))
        if save := trainee.save(folder, {}, wait):
            save.wait()
        for file in folder.glob(f"*rank_{world_rank()}_*{SUFFIX[1:]}"):
            os.utime(file, (time.time(), time.time()))
        folder.with_name(f"{step}.saved").touch()


def _loaded(folder: Path, backend: str) -> tuple[int, list[int]]:
    trainee = _probe_from(folder, backend)
    return trainee.optimizer.stats.steps, _fingerprint(trainee)


def kill_while_saving(parent: Path, kills: int) -> dict[str, int]:
    """Ranks save into one folder again and again, with clocks up to a day apart that change with every start."""
    folder, chance, with_drafts, whole = parent / "save", random.Random(0), 0, 0

    def last_saved() -> int:
        return max((int(mark.stem) for mark in parent.glob("*.saved")), default=0)

    cluster = Cluster(2)
    for kill in range(kills):
        backend, before, deadline = ("zero2", "fsdp2")[kill // 2 % 2], last_saved(), time.monotonic() + 120
        with cluster:
            cluster.start(save_for_ever, folder, backend, kill % 2, [chance.uniform(-DAY, DAY) for _ in range(2)])
            while last_saved() < before + 2 or not drafts_in(folder):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"No save was made: {cluster.result(0, 1)}")
                time.sleep(0.001)
            time.sleep(0.02 * 100 ** -chance.random())  # From 0.2 to 20 ms, so as to hit saves of any length.
        with_drafts, cluster = with_drafts + bool(drafts_in(folder)), Cluster(2)
        step, fingerprint = cluster.run(_loaded, folder, backend)[0]
        whole += step >= last_saved() and fingerprint == json.loads((parent / f"{step}.weights").read_text())
    cluster.close()
    return {"kills": kills, "that left drafts": with_drafts, "newest whole save loaded": whole}


def endure(steps: int) -> dict[str, Any]:
    trainee, memory = prepare(Probe(), Setup("zero2", {"lr": 2e-3, "check_every": 0}, dtype="bf16")), []
    for step in range(steps):
        loss = train_step(trainee, batch(step, 8))
        if step + 1 in (steps // 10, steps):
            memory.append(resident("VmRSS"))
    sums = torch.stack([checksum(tensor) for tensor in trainee.optimizer.engine.strategy.replicated_state()]).tolist()
    return {"sums": sums, "growth": memory[1] - memory[0], "loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        publish("kills", markdown([kill_repeatedly(parser.parse_args().text, Path(folder), 50)]))
    with tempfile.TemporaryDirectory() as folder:
        publish("kills in one folder", markdown([kill_while_saving(Path(folder), 50)]))
    with Cluster(2) as cluster:
        first, second = cluster.run(endure, steps := 5000)
    row = {"steps in bf16": steps, "replicas bit-identical, with repair off": first["sums"] == second["sums"]}
    row |= {"growth of memory after step 500": units.size(max(first["growth"], second["growth"]))}  # type: ignore[dict-item]
    publish("endurance", markdown([row]))


if __name__ == "__main__":
    main()
