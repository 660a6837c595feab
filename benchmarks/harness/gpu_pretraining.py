"""Pretraining on four nodes that share one device, beside tuned AdamW. The clock sets the steps."""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer

from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_tools.data.corpus import Windows
from lowrank_tools.training import models
from lowrank_tools.training.backends import DTYPES, Setup, prepare
from lowrank_tools.training.launch import process_group

from .cluster import Cluster
from .python_source import write_source

NODES = 4
OURS: dict[str, dict[str, Any]] = {
    "lowrank": {},
    "lowrank, 0.32 bits": {"bits": 0.32},
    "lowrank, `adam`": {"rule": "adam"},
}
SETTINGS = {"betas": (0.9, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0, "node_size": 1}
ADAMW_TRIALS = 4
PLANNED_SHARE = 0.9
"""Of the time that is left once the pace is known."""
TOKENIZER_SHARE = 8
"""The tokenizer learns from one document in this many."""
VALIDATION_BATCHES = 8


@dataclass(frozen=True)
class Size:
    preset: models.Preset
    dtype: str
    characters: int
    most_steps: int
    trial_steps: int


FULL = Size(replace(models.PRESETS["60m"], batch_size=128), "bf16", 160_000_000, 1000, 12)
SMOKE = Size(replace(models.PRESETS["micro"], vocabulary=300, batch_size=NODES), "fp32", 200_000, 3, 2)


@dataclass(frozen=True)
class Trial:
    size: Size
    tokens: Path
    steps: int
    rate: float = 1e-3
    embedding_rate: float = 4e-3
    """Of the embedding, the head and the norms."""


class Result(NamedTuple):
    loss: float
    bits: float
    pace: float
    """The seconds of a step, in the second half of the run."""


def table(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    """A dense all-reduce gives the whole batch's gradient, so AdamW takes the whole batch in this process."""
    size = SMOKE if smoke else FULL
    cluster = Cluster(NODES, gpus="one over Gloo" if torch.cuda.is_available() else None)
    with tempfile.TemporaryDirectory() as folder, cluster, process_group(timeout=600):
        first = Trial(size, _tokenized_source(size, Path(folder)), size.trial_steps)
        first = replace(first, steps=_steps_that_fit(first, cluster, deadline))
        tried: dict[Trial, Result] = {}
        while len(tried) < ADAMW_TRIALS:
            trial = _next_trial(tried) if tried else first
            tried[trial] = _train(trial, None)
            yield _row("AdamW", trial, tried[trial], "")
        best = _best(tried)
        for name, settings in OURS.items():
            result = cluster.run(_train, best, settings)[0]
            yield _row(name, best, result, f"{result.loss / tried[best].loss - 1:+.1%}")


def _best(tried: dict[Trial, Result]) -> Trial:
    return min(tried, key=lambda trial: tried[trial].loss)


def _next_trial(tried: dict[Trial, Result]) -> Trial:
    """Return an untried neighbour of the best trial. The hidden matrices' rate is settled first."""
    best = _best(tried)
    neighbours = [replace(best, rate=best.rate * factor) for factor in (2, 0.5)]
    neighbours += [replace(best, embedding_rate=best.embedding_rate * factor) for factor in (2, 0.5)]
    return next(trial for trial in neighbours if trial not in tried)


def _row(name: str, trial: Trial, result: Result, gap: str) -> dict[str, str]:
    preset = trial.size.preset
    return {
        "Optimizer": name,
        "Rate, embedding rate": f"{trial.rate:g}, {trial.embedding_rate:g}",
        "Steps × tokens": f"{trial.steps:,} × {preset.batch_size * preset.sequence_length:,}",
        "Bits": f"{result.bits:.2f}",
        "Validation loss": f"{result.loss:.3f}",
        "Against the best AdamW": gap,
    }


def _tokenized_source(size: Size, folder: Path) -> Path:
    write_source(source := folder / "source.jsonl", size.characters)
    documents = [json.loads(line)["text"] for line in source.read_text(encoding="utf-8").splitlines()]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(documents[::TOKENIZER_SHARE], size.preset.vocabulary, show_progress=False)
    runs = (documents[first : first + 256] for first in range(0, len(documents), 256))
    tokens = np.concatenate([np.array(each.ids, np.int32) for run in runs for each in tokenizer.encode_batch(run)])
    np.save(path := folder / "tokens.npy", tokens)
    return path


def _steps_that_fit(short: Trial, cluster: Cluster, deadline: float) -> int:
    """Time a few steps of AdamW and of the default, which is the slowest. All runs get the same number of steps."""
    pace = ADAMW_TRIALS * _train(short, None).pace + len(OURS) * cluster.run(_train, short, {})[0].pace
    return max(2, min(short.size.most_steps, int(PLANNED_SHARE * (deadline - time.monotonic()) / pace)))


def _train(trial: Trial, settings: dict[str, Any] | None) -> Result:
    """Collective. With no `settings` it is AdamW. The last fiftieth of the tokens is for validation."""
    preset, tokens = trial.size.preset, np.load(trial.tokens)
    train, valid = (Windows(part, preset.sequence_length, 0) for part in np.split(tokens, [-len(tokens) // 50]))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    setup = Setup("fsdp2", SETTINGS | (settings or {}), dense=settings is None, replicate=True)
    setup = replace(setup, dtype=trial.size.dtype, device=device)
    groups = partial(models.parameter_groups, lr=trial.rate, embedding_lr_factor=trial.embedding_rate / trial.rate)
    trainee = prepare(models.build_llama(models.llama_config(preset), 0), setup, groups)
    rates = [(group, group["lr"]) for group in trainee.optimizer.param_groups]

    def batch(windows: Windows, index: int) -> torch.Tensor:
        return windows.take(range(index * preset.batch_size, (index + 1) * preset.batch_size)).to(device)

    times = []
    for step in range(trial.steps):
        for group, rate in rates:
            group["lr"] = rate * models.lr_factor(step, trial.steps)
        trainee.backward(partial(models.next_token_loss, windows=batch(train, step).chunk(world_size())[world_rank()]))
        trainee.step()
        torch.get_device_module(device).synchronize()
        times.append(time.monotonic())
    with torch.no_grad():
        parts = (part for index in range(VALIDATION_BATCHES) for part in batch(valid, index).chunk(NODES))
        loss = fmean(float(models.next_token_loss(trainee, part)) for part in parts)
    bits = 8 * DTYPES[trial.size.dtype].itemsize / (1 if settings is None else trainee.optimizer.stats.saving)
    trainee.close()
    return Result(loss, bits, float(np.diff(times)[(trial.steps - 1) // 2 :].mean()))
