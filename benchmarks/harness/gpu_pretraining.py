"""Pretraining on one device beside AdamW, on the Python source that is installed. The clock sets the steps."""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer

from lowrank_tools import units
from lowrank_tools.data.corpus import Windows
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, Trainee, prepare
from lowrank_tools.training.launch import process_group, rank_device

from .python_source import write_source

CONTESTANTS: dict[str, dict[str, Any] | None] = {
    "AdamW": None,
    "lowrank": {},
    "lowrank, `adam`": {"rule": "adam"},
    "lowrank, Muon": {"rule": "muon"},
}
SETTINGS = {"betas": (0.9, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0}
PLANNED_SHARE = 0.8
"""Of the time that is left once the pace is known."""
TOKENIZER_SHARE = 8
"""The tokenizer learns from one document in this many."""


@dataclass(frozen=True)
class Size:
    preset: models.Preset
    dtype: str
    characters: int
    most_steps: int
    trial_steps: int
    rates: tuple[float, ...]


FULL = Size(replace(models.PRESETS["60m"], batch_size=128), "bf16", 120_000_000, 800, 12, (1e-3, 3e-3))
SMOKE = Size(replace(models.PRESETS["micro"], vocabulary=300, batch_size=2), "fp32", 200_000, 3, 2, (1e-3,))


def table(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    size = SMOKE if smoke else FULL
    train, valid = _tokenized_source(size)
    with process_group(timeout=600):
        steps = _steps_that_fit(size, train, deadline)
        for rate in size.rates:
            for name, settings in CONTESTANTS.items():
                trainee = _trainee(size, settings, rate)
                seconds = sum(_train(trainee, size, train, rate, steps))
                yield {
                    "Optimizer": name,
                    "Rate": f"{rate:g}",
                    "Tokens": f"{steps * size.preset.batch_size * size.preset.sequence_length:,}",
                    "Validation loss": f"{_validation_loss(trainee, size, valid):.3f}",
                    "Saving": f"{1 if settings is None else trainee.optimizer.stats.saving:.0f}×",
                    "Time": units.duration(seconds),
                }
                trainee.close()


def _tokenized_source(size: Size) -> tuple[Windows, Windows]:
    """Return the windows for training, and the last fiftieth for validation."""
    with tempfile.TemporaryDirectory() as folder:
        write_source(path := Path(folder, "source.jsonl"), size.characters)
        documents = [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(documents[::TOKENIZER_SHARE], size.preset.vocabulary, show_progress=False)
    runs = (documents[first : first + 256] for first in range(0, len(documents), 256))
    tokens = np.concatenate([np.array(each.ids, np.int32) for run in runs for each in tokenizer.encode_batch(run)])
    held_out, length = len(tokens) // 50, size.preset.sequence_length
    return Windows(tokens[:-held_out], length, 0), Windows(tokens[-held_out:], length, 0)


def _steps_that_fit(size: Size, train: Windows, deadline: float) -> int:
    """Time a few steps of each contestant. All runs get the same number of steps."""
    pace = start_up = 0.0
    for settings in CONTESTANTS.values():
        began = time.monotonic()
        trainee = _trainee(size, settings, size.rates[0])
        start_up += time.monotonic() - began
        pace += fmean(_train(trainee, size, train, size.rates[0], size.trial_steps)[size.trial_steps // 2 :])
        trainee.close()
    seconds_a_rate = PLANNED_SHARE * (deadline - time.monotonic()) / len(size.rates) - start_up
    return max(1, min(size.most_steps, int(seconds_a_rate / pace)))


def _trainee(size: Size, settings: dict[str, Any] | None, rate: float) -> Trainee:
    model = models.build_llama(models.llama_config(size.preset), 0)
    setup = Setup("fsdp2", SETTINGS | (settings or {}) | {"lr": rate}, dense=settings is None, dtype=size.dtype)
    return prepare(model, setup, partial(models.parameter_groups, lr=rate, embedding_lr_factor=1.0))


def _train(trainee: Trainee, size: Size, train: Windows, rate: float, steps: int) -> list[float]:
    """Return the seconds of each step."""
    seconds, batch_size, device = [], size.preset.batch_size, rank_device()
    for step in range(steps):
        began = time.monotonic()
        for group in trainee.optimizer.param_groups:
            group["lr"] = rate * models.lr_factor(step, steps)
        windows = train.take(range(step * batch_size, (step + 1) * batch_size)).to(device)
        trainee.backward(partial(models.next_token_loss, windows=windows))
        trainee.step()
        torch.get_device_module(device).synchronize()
        seconds.append(time.monotonic() - began)
    return seconds


@torch.no_grad()
def _validation_loss(trainee: Trainee, size: Size, valid: Windows) -> float:
    batch_size = size.preset.batch_size
    batches = (valid.take(range(first, first + batch_size)) for first in range(0, 8 * batch_size, batch_size))
    return fmean(float(models.next_token_loss(trainee, windows.to(rank_device()))) for windows in batches)
