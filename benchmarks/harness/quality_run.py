"""One training run of the quality benchmark, and the file that remembers finished runs."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fsdp_lowrank
from lowrank_tools.data.tokens import Corpus, cache_tokens
from lowrank_tools.training import models

from . import peers
from .ledger import Ledger
from .tables import RESULTS

VALIDATION_WINDOWS = 1024
TOKENS = Path("runs/tokens")
PEERS = {
    "adamw": peers.Peer,
    "muon": peers.Muon,
    "powersgd": peers.PowerSGD,
    "galore": peers.GaLore,
    "diloco": peers.DiLoCo,
}


@dataclass(frozen=True)
class Run:
    contestant: str
    model: str
    lr: float
    beta1: float
    embedding_lr_factor: float
    budget: float | None = None
    steps: int = 600
    seed: int = 0
    batch_size: int = 16
    settings: str = "{}"
    """More of lowrank's settings, as JSON."""


class Ours(peers.Peer):
    def __init__(self, model: nn.Module, groups: peers.Groups, run: Run) -> None:
        super().__init__(model, groups, 1)
        settings: dict[str, Any] = {
            "compression": run.budget,
            "weight_decay": 0.0,
            "max_grad_norm": 1.0,
            "seed": run.seed,
        }
        if run.contestant == "tsr-adam":
            settings |= {"preset": "tsr-adam", "wire_bits": peers.Peer(model, groups, run.budget or 1).bits}
        own = [{key: group[key] for key in ("params", "lr", "betas")} for group in groups]
        self.optimizer = fsdp_lowrank.wrap(model, own, **settings | json.loads(run.settings))
        self.groups = self.optimizer.param_groups

    def train_step(self, loss_of: Callable[[Tensor], Tensor], batch: Tensor) -> None:
        loss_of(batch).backward()
        self.optimizer.step()
        self.bytes_sent = self.optimizer.stats.bytes_sent


def novels(data: Path, preset: models.Preset, seed: int) -> Corpus:
    folder = cache_tokens([data / "train.txt.gz"], [data / "valid.txt.gz"], TOKENS, None, preset.vocabulary)
    return Corpus(folder, preset.sequence_length, seed)


@functools.cache
def _compiled_loss(preset: models.Preset) -> tuple[nn.Module, Callable[..., Tensor]]:
    """A function of the weights, so that one compilation serves every run of a size."""
    frame = models.build_llama(models.llama_config(preset), 0)

    def loss(weights: dict[str, Tensor], batch: Tensor) -> Tensor:
        return models.next_token_loss(lambda **inputs: torch.func.functional_call(frame, weights, (), inputs), batch)

    return frame, torch.compile(loss, dynamic=False, recompile_limit=32)  # type: ignore[call-overload]


def train(run: Run, corpus: Corpus) -> dict[str, Any]:
    preset = models.PRESETS[run.model]
    _, compiled = _compiled_loss(preset)
    model = models.build_llama(models.llama_config(preset), run.seed)
    loss_of = functools.partial(compiled, dict(model.named_parameters()))
    groups = [g | {"betas": (run.beta1, 0.99)} for g in models.parameter_groups(model, run.lr, run.embedding_lr_factor)]
    peer = (
        PEERS[run.contestant](model, groups, run.budget or 1) if run.contestant in PEERS else Ours(model, groups, run)
    )
    rates, sizes, curve = [group["lr"] for group in peer.groups], [], []
    valid = corpus.valid.take(range(VALIDATION_WINDOWS))

    def validation_loss(windows: Tensor) -> float:
        with torch.no_grad():
            loss = float(torch.stack([models.next_token_loss(model, part) for part in windows.split(64)]).mean())
        return round(loss, 4) if math.isfinite(loss) else 99.0

    for step in range(run.steps):
        for group, rate in zip(peer.groups, rates):
            group["lr"] = rate * models.lr_factor(step, run.steps)
        positions, before = range(step * run.batch_size, (step + 1) * run.batch_size), peer.bytes_sent
        batch = corpus.train.take(positions)
        peer.train_step(loss_of, batch)
        sizes.append(peer.bytes_sent - before)
        if (step + 1) % (run.steps // 10) == 0:
            curve.append([step + 1, validation_loss(valid[:128])])
    return {
        "loss": validation_loss(valid),
        "saving": round(peer.dense_bytes * run.steps / peer.bytes_sent, 2),
        "peak_over_average": round(max(sizes[run.steps // 10 :]) * run.steps / peer.bytes_sent, 2),
        "curve": curve,
    }


def open_results(data: Path, path: Path = RESULTS / "quality.jsonl") -> Ledger:
    return Ledger(path, lambda run: train(run, novels(data, models.PRESETS[run.model], run.seed)))
