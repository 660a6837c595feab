"""A Llama on random tokens, kept alive on a cluster's ranks between calls, for the benchmarks to step and measure."""

import time
from dataclasses import replace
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
        self._shape, self._vocabulary = (sequences, preset.sequence_length + 1), preset.vocabulary
        self._generator = torch.Generator().manual_seed(dist.get_rank())

    def backward(self) -> None:
        windows = torch.randint(self._vocabulary, self._shape, generator=self._generator)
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


def own_bytes(name: str) -> dict[str, float]:
    trainee = _jobs[name].trainee
    return {} if trainee.setup.dense else dict(trainee.optimizer.stats.bytes_by_kind)


def stop(name: str) -> None:
    _jobs.pop(name).trainee.close()
