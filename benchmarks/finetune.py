"""Fine-tunes pretrained models with AdamW and with lowrank at a budget of 50. One process stands for all workers."""

import argparse
import gzip
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import fsdp_lowrank
from benchmarks.harness.ledger import Ledger
from benchmarks.harness.tables import RESULTS, markdown, publish
from lowrank_tools.training.models import lr_factor

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Run:
    task: str
    steps: int
    lr: float
    budget: int | None = None
    seed: int = 0


def _sentiment(data: Path, run: Run) -> tuple[Any, list[Batch], Callable[[], float]]:
    tokenizer, chance = AutoTokenizer.from_pretrained(ENCODER), random.Random(run.seed)
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=2)

    def read(name: str) -> list[list[str]]:
        with gzip.open(data / "sst2" / name, "rt", encoding="utf-8") as file:
            return [line.rstrip("\n").split("\t") for line in file][1:]

    def batches(rows: list[list[str]]) -> list[Batch]:
        rows = sorted(rows, key=lambda row: len(row[0]))  # Little padding.
        parts = [list(zip(*rows[first : first + 32])) for first in range(0, len(rows), 32)]
        return [
            {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor([*map(int, labels)])}
            for texts, labels in parts
        ]

    def accuracy() -> float:
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in batches(read("dev.tsv.gz"))]
        return 100 * float(torch.cat(right).float().mean())

    train = batches(chance.sample(read("train.tsv.gz"), 32 * run.steps))
    return model, chance.sample(train, len(train)), accuracy


def _novels(data: Path, run: Run) -> tuple[Any, list[Batch], Callable[[], float]]:
    tokenizer, model = AutoTokenizer.from_pretrained(DECODER), AutoModelForCausalLM.from_pretrained(DECODER)

    def batches(name: str, count: int, seed: int) -> list[Batch]:
        text, chance = gzip.decompress((data / "novels" / name).read_bytes()).decode(), random.Random(seed)
        starts = [chance.randrange(len(text) - 1000) for _ in range(4 * count)]
        windows = torch.tensor([ids[1:65] for ids in tokenizer([text[at : at + 1000] for at in starts])["input_ids"]])
        return [{"input_ids": part, "labels": part} for part in windows.split(4)]

    def loss() -> float:
        return fmean(float(model(**batch).loss) for batch in batches("valid.txt.gz", 24, 0))

    return model, batches("train.txt.gz", run.steps, run.seed) if run.steps else [], loss


def train(data: Path, run: Run) -> dict[str, Any]:
    torch.manual_seed(run.seed)
    model, batches, score = (_sentiment if run.task == "sst2" else _novels)(data, run)
    optimizer: Any = (
        fsdp_lowrank.wrap(model, lr=run.lr, compression=run.budget, preset="fine-tune", seed=run.seed)
        if run.budget
        else torch.optim.AdamW(model.parameters(), lr=run.lr, fused=True)
    )
    model.train()
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = run.lr * lr_factor(step, run.steps)
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        return {"score": round(score(), 4), "saving": round(optimizer.stats.saving, 1) if run.budget else 1.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2/ and novels/")
    data, rows = parser.parse_args().data, []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results = Ledger(RESULTS / "finetune.jsonl", lambda run: train(data, run))
    for label, base, sign, seeds in (
        ("MiniLM-L6 on SST-2, accuracy", Run("sst2", 160, 2e-4), -1, 3),
        ("distilgpt2 on the novels, loss", Run("novels", 40, 1e-4), 1, 1),
    ):
        for budget in (50, None):
            rates = [replace(base, budget=budget, lr=base.lr * factor) for factor in (1, 2)]
            best = min(rates, key=lambda run, sign=sign: sign * results[run]["score"])  # type: ignore[misc]
            runs = [results[replace(best, seed=seed)] for seed in range(seeds)]
            scores = [run["score"] for run in runs]
            rows.append(
                {
                    "Task": label,
                    "Optimizer": "lowrank" if budget else "AdamW",
                    "Saving": f"{runs[0]['saving']:.0f}×",
                    "lr": f"{best.lr:g}",
                    "Mean": f"{fmean(scores):.3f}" if sign > 0 else f"{fmean(scores):.2f}",
                    "Seeds": ", ".join(f"{score:.4g}" for score in scores),
                }
            )
    before = results[replace(base, steps=0)]["score"]
    publish("finetune", markdown(rows) + f"\nBefore fine-tuning, distilgpt2's loss is {before:.3f}.\n")


if __name__ == "__main__":
    main()
