"""A Llama on random tokens, kept alive on a cluster's ranks between calls, for the benchmarks to step and measure."""

import ctypes
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
"""glibc's `mallopt` parameters."""
_jobs: dict[str, "Job"] = {}


class Step(NamedTuple):
    seconds: float
    busy: float
    """Processor time, of all threads."""


class Job:
    def __init__(self, setup: Setup, preset: models.Preset, sequences: int) -> None:
        model = models.build_llama(models.llama_config(preset), 0)
        self.parameters = sum(param.numel() for param in model.parameters())
        self.trainee: Any = prepare(model, replace(setup, settings={"lr": 1e-3} | setup.settings))
        self.sequences, self._length, self._vocabulary = sequences, preset.sequence_length + 1, preset.vocabulary
        self._generator = torch.Generator().manual_seed(dist.get_rank())

    def backward(self) -> None:
        """`sequences` in each micro-batch."""
        for left in reversed(range(self.trainee.setup.accumulation)):
            windows = torch.randint(self._vocabulary, (self.sequences, self._length), generator=self._generator)
            self.trainee.backward(partial(models.next_token_loss, windows=windows), last=not left)

    def step(self) -> Step:
        began, worked = time.perf_counter(), time.process_time()
        self.backward()
        self.trainee.step()
        return Step(time.perf_counter() - began, time.process_time() - worked)


def start(name: str, kind: type[Job], *args: Any) -> int:
    _jobs[name] = kind(*args)
    return _jobs[name].parameters


def steps(name: str, count: int) -> list[Step]:
    return [_jobs[name].step() for _ in range(count)]


def finish_sending(name: str) -> None:
    """Syncs of local steps travel on after their step. Wait for them before the kernel's counters are read."""
    trainee = _jobs[name].trainee
    if not trainee.setup.dense:
        trainee.optimizer.engine.link.wait()


def whole_steps(name: str, count: int) -> None:
    steps(name, count)
    finish_sending(name)


def side_by_side(name: str, base: str, count: int) -> list[float]:
    """For each step, the processor time of a job over that of a job that does not communicate.

    Both step at once on one core, so that the machine's changes of pace reach them alike.
    """
    cores = sorted(os.sched_getaffinity(0))

    def step_base() -> float:
        began = time.thread_time()
        _jobs[base].step()
        return time.thread_time() - began

    def step_both() -> float:
        began, other = time.process_time(), pool.submit(step_base)
        _jobs[name].step()
        alone = other.result()
        return (time.process_time() - began - alone) / alone

    os.sched_setaffinity(0, [cores[dist.get_rank() % len(cores)]])
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        ratios = [step_both() for _ in range(1 + count)]
    os.sched_setaffinity(0, cores)
    return ratios[1:]


def resize(name: str, sequences: int) -> None:
    _jobs[name].sequences = sequences


def reserve_memory(size: int) -> None:
    """Page in a heap and keep it, as a GPU's allocator does. Page faults would pad the compute, and hide overheads."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    torch.ones(size, dtype=torch.uint8)


def own_bytes(name: str) -> dict[str, float]:
    trainee = _jobs[name].trainee
    return {} if trainee.setup.dense else dict(trainee.optimizer.stats.bytes_by_kind)


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def peak_memory(setup: Setup, preset: models.Preset) -> int:
    """How far this rank's resident memory rises, at most, in the third step of a new job. For a fresh process."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)  # A freed tensor goes back to the system at once.
    Job(setup, models.PRESETS["micro"], 1).step()  # Pages in the libraries' code.
    before, job = resident("VmRSS"), Job(setup, preset, 1)
    for _ in range(2):
        job.step()
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    job.step()
    return resident("VmHWM") - before


def stop(name: str) -> None:
    _jobs.pop(name).trainee.close()
