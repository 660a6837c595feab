"""Four real workers, each a node, that share the novels or each read their own quarter of them."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.panel.studies import PANEL
from benchmarks.harness.panel.training import VALIDATION_WINDOWS
from benchmarks.harness.tables import markdown, publish
from lowrank_tools.data.corpus import Windows
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare

WORKERS, STEPS = 4, 600
NOVELS = PANEL["Llama"].workload
"""Its vocabulary and windows are those of `micro`."""


def train(data: Path, dense: bool, apart: bool) -> float:
    preset, rank = models.PRESETS["micro"], dist.get_rank()
    corpus, share = NOVELS.corpus(data, 0), preset.batch_size // WORKERS
    quarter = len(corpus.train.tokens) // WORKERS
    own = Windows(corpus.train.tokens[rank * quarter : (rank + 1) * quarter], preset.sequence_length, 0)
    setup = Setup("ddp", {"betas": preset.betas, "weight_decay": 0.0, "max_grad_norm": 1.0}, dense)
    model = models.build_llama(models.llama_config(preset), 0)
    trainee = prepare(model, setup, lambda m: models.parameter_groups(m, preset.lr, preset.embedding_lr_factor))
    rates = [group["lr"] for group in trainee.optimizer.param_groups]
    for step in range(STEPS):
        for group, rate in zip(trainee.optimizer.param_groups, rates):
            group["lr"] = rate * models.lr_factor(step, STEPS)
        first = share * (step if apart else step * WORKERS + rank)
        windows = (own if apart else corpus.train).take(range(first, first + share))
        trainee.backward(lambda m, windows=windows: models.next_token_loss(m, windows))  # type: ignore[misc]
        trainee.step()
    with torch.no_grad():
        return float(models.next_token_loss(model, corpus.valid.take(range(rank, VALIDATION_WINDOWS, WORKERS))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    data, rows = parser.parse_args().data, []
    NOVELS.corpus(data, 0)
    with Cluster(WORKERS) as cluster:
        for label, apart in (("all novels", False), ("its own novels", True)):
            adamw, ours = (sum(cluster.run(train, data, dense, apart)) / WORKERS for dense in (True, False))
            row = {"Each worker reads": label, "AdamW": f"{adamw:.3f}", "lowrank": f"{ours:.3f}"}
            rows.append(row | {"Against AdamW": f"{ours / adamw - 1:+.2%}"})
    publish("workers", markdown(rows))


if __name__ == "__main__":
    main()
