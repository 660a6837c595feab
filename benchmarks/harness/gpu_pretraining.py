"""Pretraining on four nodes that share one device, beside tuned AdamW."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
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
from .search import best_trial

NODES = 4
SETTINGS = {"weight_decay": 0.1, "max_grad_norm": 1.0, "node_size": 1}
BETA2 = 0.95
TOKENIZER_SHARE = 8
"""The tokenizer learns from one document in this many."""
VALIDATION_BATCHES = 8


@dataclass(frozen=True)
class Size:
    preset: models.Preset
    dtype: str
    characters: int
    steps: int


FULL = Size(replace(models.PRESETS["60m"], batch_size=128), "bf16", 160_000_000, 450)
SMOKE = Size(replace(models.PRESETS["micro"], vocabulary=300, batch_size=NODES), "fp32", 200_000, 2)


@dataclass(frozen=True)
class Trial:
    lr: float
    embedding_lr: float
    """The rate of the embedding, the head and the norms."""
    beta1: float


class Result(NamedTuple):
    loss: float
    bits: float


Contestants = Mapping[str, dict[str, Any]]


def pretraining(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    ours: Contestants = {"lowrank": {}, "lowrank, 0.32 bits": {"bits": 0.32}, "lowrank, `adam`": {"rule": "adam"}}
    return _contest(SMOKE if smoke else FULL, Trial(1e-3, 4e-3, 0.9), ("lr", "embedding_lr"), 4, ours)


def tuning(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    """A longer search for AdamW. It goes on in the direction in which that of `pretraining` stops."""
    knobs = ("embedding_lr", "beta1", "lr")
    return _contest(SMOKE if smoke else FULL, Trial(1e-3, 1.6e-2, 0.9), knobs, 9, {"lowrank": {}})


def _contest(
    size: Size, start: Trial, knobs: Sequence[str], trials: int, ours: Contestants
) -> Iterator[dict[str, str]]:
    """Tune AdamW, and then give lowrank its best trial and no other.

    A dense all-reduce gives the whole batch's gradient, so AdamW takes the whole batch in this process.
    """
    cluster = Cluster(NODES, gpus="one over Gloo" if torch.cuda.is_available() else None)
    with tempfile.TemporaryDirectory() as folder, cluster, process_group(timeout=600):
        train = partial(_train, size, _tokenized_source(size, Path(folder)))
        adamw: dict[Trial, Result] = {}

        def loss_of(trial: Trial) -> float:
            if trial not in adamw:
                adamw[trial] = train(trial, None)
            return adamw[trial].loss

        best = best_trial(loss_of, start, knobs, trials)
        for trial, result in adamw.items():
            yield _row("AdamW", trial, result, adamw[best])
        for name, settings in ours.items():
            yield _row(name, best, cluster.run(train, best, settings)[0], adamw[best])


def _row(name: str, trial: Trial, result: Result, best: Result) -> dict[str, str]:
    return {
        "Optimizer": name,
        "Rate, embedding rate, β1": f"{trial.lr:g}, {trial.embedding_lr:g}, {trial.beta1:g}",
        "Bits": f"{result.bits:.2f}",
        "Validation loss": f"{result.loss:.3f}",
        "Against the best AdamW": f"{result.loss / best.loss - 1:+.1%}",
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


def _train(size: Size, tokens_file: Path, trial: Trial, settings: dict[str, Any] | None) -> Result:
    """Collective. With no `settings` it is AdamW. The last fiftieth of the tokens is for validation."""
    preset, tokens = size.preset, np.load(tokens_file)
    train, valid = (Windows(part, preset.sequence_length, 0) for part in np.split(tokens, [-len(tokens) // 50]))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = SETTINGS | {"betas": (trial.beta1, BETA2)} | (settings or {})
    setup = Setup("fsdp2", chosen, dense=settings is None, dtype=size.dtype, replicate=True, device=device)
    groups = partial(models.parameter_groups, lr=trial.lr, embedding_lr_factor=trial.embedding_lr / trial.lr)
    trainee = prepare(models.build_llama(models.llama_config(preset), 0), setup, groups)
    rates = [(group, group["lr"]) for group in trainee.optimizer.param_groups]

    def batch(windows: Windows, index: int) -> torch.Tensor:
        return windows.take(range(index * preset.batch_size, (index + 1) * preset.batch_size)).to(device)

    for step in range(size.steps):
        for group, rate in rates:
            group["lr"] = rate * models.lr_factor(step, size.steps)
        trainee.backward(partial(models.next_token_loss, windows=batch(train, step).chunk(world_size())[world_rank()]))
        trainee.step()
    with torch.no_grad():
        parts = (part for index in range(VALIDATION_BATCHES) for part in batch(valid, index).chunk(NODES))
        loss = fmean(float(models.next_token_loss(trainee, part)) for part in parts)
    bits = 8 * DTYPES[size.dtype].itemsize / (1 if settings is None else trainee.optimizer.stats.saving)
    trainee.close()
    return Result(loss, bits)
