"""What the sites of the benchmark train: a small Llama on the novels, by a loop or under Trainer."""

import tempfile
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import fsdp_lowrank
from lowrank_core.comm.collectives import world_rank
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare

from .panel.workload import Workload
from .sites import Journal, meet

SEQUENCES, SAVE_EVERY, VALIDATION_WINDOWS = 4, 20, 2048
SETTINGS = {"lr": 4e-3, "betas": (0.8, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0, "local_steps": 10}
TRAINER_WINDOWS = 20_000


@dataclass(frozen=True)
class Job:
    data: Path
    folder: Path
    steps: int
    seconds_a_step: float = 0.0
    """It sleeps for the rest, so that two cores serve for all sites."""
    together: int = 1
    """The sites that begin at the same moment."""
    seed: int = 0
    first_weights: int | None = None
    """Their seed, if that is not the run's."""
    width: int = 64
    resumes: bool = False
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def journal(self) -> Journal:
        return Journal(self.folder / "journal.jsonl")

    @property
    def workload(self) -> Workload:
        return Workload("llama", self.width, "prose", 1024, 0, 0)


def train(job: Job, site: dict[str, Any]) -> float:
    """Return the validation loss. With no `site`, each rank is a node, and reads what the site of its number would."""
    name = site.get("site", f"site {world_rank()}")
    corpus, saved = job.workload.corpus(job.data, zlib.crc32(f"{name} {job.seed}".encode())), job.folder / name
    trainee = prepare(job.workload.model(job.first_weights or job.seed), Setup("ddp", SETTINGS | job.settings | site))
    optimizer = trainee.optimizer
    if job.resumes and saved.exists():
        trainee.load(saved)
    if site:
        job.journal.watch(optimizer)
        optimizer.synchronize()
        meet(job.folder, "joined", job.together)
    while (step := optimizer.stats.run_steps if site else optimizer.stats.steps) < job.steps:
        if (job.folder / "end").exists():
            break
        began, windows = time.monotonic(), corpus.train.take(range(step * SEQUENCES, (step + 1) * SEQUENCES))
        optimizer.param_groups[0]["lr"] = models.lr_factor(step, job.steps) * optimizer.settings.lr
        trainee.backward(lambda model, windows=windows: models.next_token_loss(model, windows))  # type: ignore[misc]
        time.sleep(max(0, began + job.seconds_a_step - time.monotonic()))
        trainee.step()
        if site:
            job.journal.write_step(optimizer)
        if site and job.resumes and optimizer.stats.steps % SAVE_EVERY == 0:
            trainee.save(saved, {})
    optimizer.synchronize()
    job.journal.write(site=name, ended=True)
    loss = _validation_loss(trainee, corpus.valid.take(range(VALIDATION_WINDOWS * 64 // job.width)))
    trainee.close()
    return loss


def train_with_trainer(job: Job, site: dict[str, Any], late_by: int = 0) -> float:
    """The script is the same at every site, seed included. With no `site`, it runs stock AdamW."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Padding(TrainerCallback):
        def on_step_begin(self, *arguments: Any, **more: Any) -> None:
            self.began = time.monotonic()

        def on_pre_optimizer_step(self, args: Any, state: Any, *arguments: Any, **more: Any) -> None:
            time.sleep(max(0, self.began + job.seconds_a_step - time.monotonic()))
            job.journal.write(site=site.get("site"), step=state.global_step)

    corpus = job.workload.corpus(job.data, job.seed)
    windows = [{"input_ids": each[:-1], "labels": each[:-1]} for each in corpus.train.take(range(TRAINER_WINDOWS))]
    while late_by and max((row["step"] for row in job.journal.rows("step")), default=0) < late_by:
        time.sleep(0.1)
    switch = fsdp_lowrank.enable(local_steps=10, **site) if site else tempfile.TemporaryDirectory()
    with switch, tempfile.TemporaryDirectory() as output:
        options: dict[str, Any] = {"max_steps": job.steps, "learning_rate": SETTINGS["lr"], "warmup_steps": 20}
        options |= {"per_device_train_batch_size": SEQUENCES, "save_strategy": "no", "logging_strategy": "no"}
        model, arguments = job.workload.model(job.seed), TrainingArguments(output, use_cpu=True, **options)
        arguments.disable_tqdm = True
        Trainer(model, arguments, train_dataset=windows, callbacks=[Padding()]).train()
        return _validation_loss(model, corpus.valid.take(range(VALIDATION_WINDOWS)))


@torch.no_grad()
def _validation_loss(model: Any, windows: Tensor) -> float:
    losses: Sequence[float] = [float(models.next_token_loss(model, part)) for part in windows.split(32)]
    return fmean(losses)
