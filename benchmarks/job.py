"""A Llama on random tokens, kept alive on a cluster's ranks between calls, for the benchmarks to step and measure."""

import ctypes
import gc
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lowrank_tools import models
from lowrank_tools.backends import Setup, prepare

_jobs: dict[str, "Job"] = {}


class Job:
    def __init__(self, setup: Setup, preset: models.Preset, sequences: int) -> None:
        model = models.build_llama(models.llama_config(preset), 0)
        self.parameters = sum(param.numel() for param in model.parameters())
        self.trainee: Any = prepare(model, replace(setup, settings={"lr": 1e-3} | setup.settings))
        self.sequences, self._length, self._vocabulary = sequences, preset.sequence_length + 1, preset.vocabulary
        self._generator = torch.Generator().manual_seed(dist.get_rank())

    def backward(self) -> None:
        windows = torch.randint(self._vocabulary, (self.sequences, self._length), generator=self._generator)
        self.trainee.backward(lambda model: models.next_token_loss(model, windows))

    def step(self) -> float:
        began = time.perf_counter()
        self.backward()
        self.trainee.step()
        return time.perf_counter() - began


def start(name: str, kind: type[Job], *args: Any) -> int:
    _jobs[name] = kind(*args)
    return _jobs[name].parameters


def steps(name: str, count: int) -> list[float]:
    """Each step's seconds."""
    return [_jobs[name].step() for _ in range(count)]


def warm_up(name: str) -> None:
    """The first steps, in which frameworks set themselves up, on one sequence to save time."""
    job = _jobs[name]
    sequences, job.sequences = job.sequences, 1
    steps(name, 3)
    job.sequences = sequences


def own_bytes(name: str) -> dict[str, float]:
    trainee = _jobs[name].trainee
    return {} if trainee.setup.dense else dict(trainee.optimizer.stats.bytes_by_kind)


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def peak_memory(kind: type[Job], *args: Any) -> int:
    """How far this rank's resident memory rises, at most, in the third step of a new job. For a fresh process."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: a freed tensor goes back to the system at once.
    kind(args[0], models.PRESETS["micro"], 1).step()  # Pages in the libraries' code.
    before, job = resident("VmRSS"), kind(*args)
    sequences, job.sequences = job.sequences, 1
    for _ in range(2):
        job.step()
    job.sequences = sequences
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    job.step()
    return resident("VmHWM") - before


def stop(name: str) -> None:
    _jobs.pop(name).trainee.close()
