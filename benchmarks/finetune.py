"""Fine-tunes pretrained models with AdamW, and with lowrank at AdamW's rate. One process stands for all workers."""

import argparse
import gzip
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import fsdp_lowrank
from benchmarks.harness.ledger import METHOD, Ledger, digest
from benchmarks.harness.tables import RESULTS, markdown, publish
from lowrank_tools.training.models import lr_factor

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
PROMPT, DPO_BETA = 16, 0.1
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Run:
    task: str
    steps: int
    lr: float
    with_lowrank: bool = False
    seed: int = 0


class Task(NamedTuple):
    model: Any
    batches: Sequence[Any]
    loss: Callable[[Any], torch.Tensor]
    score: Callable[[], float]


def _sentiment(data: Path, run: Run) -> Task:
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
    return Task(model, chance.sample(train, len(train)), lambda batch: model(**batch).loss, accuracy)


def _passages(data: Path, name: str, count: int, seed: int, length: int) -> tuple[torch.Tensor, ...]:
    """`count` batches of four passages of the novels."""
    text, chance = gzip.decompress((data / "novels" / name).read_bytes()).decode(), random.Random(seed)
    starts = [chance.randrange(len(text) - 1000) for _ in range(4 * count)]
    encoded = AutoTokenizer.from_pretrained(DECODER)([text[at : at + 1000] for at in starts])["input_ids"]
    return torch.tensor([ids[1 : 1 + length] for ids in encoded]).split(4)


def _novels(data: Path, run: Run) -> Task:
    model = AutoModelForCausalLM.from_pretrained(DECODER)

    def loss(passages: torch.Tensor) -> torch.Tensor:
        return model(passages, labels=passages).loss

    def score() -> float:
        return fmean(float(loss(passages)) for passages in _passages(data, "valid.txt.gz", 24, 0, 64))

    return Task(model, _passages(data, "train.txt.gz", run.steps, run.seed, 64), loss, score)


def _preferences(data: Path, run: Run) -> Task:
    """DPO. A passage's own second half is preferred to one that the model wrote before any training."""
    model = AutoModelForCausalLM.from_pretrained(DECODER, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)

    def margins(pairs: torch.Tensor) -> torch.Tensor:
        logits = model(pairs, logits_to_keep=PROMPT + 1).logits[:, :-1]
        losses = F.cross_entropy(logits.flatten(0, 1), pairs[:, PROMPT:].flatten(), reduction="none")
        chosen, rejected = losses.view(len(pairs), -1).sum(1).chunk(2)
        return rejected - chosen

    @torch.no_grad()
    def batches(name: str, count: int, seed: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        chosen = torch.cat(_passages(data, name, count, seed, 2 * PROMPT))
        prompts, lengths = chosen[:, :PROMPT], dict.fromkeys(("min_new_tokens", "max_new_tokens"), PROMPT)
        rejected = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, **lengths)
        return [(pairs, margins(pairs)) for pairs in map(torch.cat, zip(chosen.split(4), rejected.split(4)))]

    def loss(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        pairs, at_the_start = batch
        return -F.logsigmoid(DPO_BETA * (margins(pairs) - at_the_start)).mean()

    valid = batches("valid.txt.gz", 16, 0)
    return Task(model, batches("train.txt.gz", run.steps, run.seed), loss, lambda: fmean(map(float, map(loss, valid))))


def train(data: Path, run: Run) -> dict[str, Any]:
    torch.manual_seed(run.seed)
    model, batches, loss, score = {"sst2": _sentiment, "novels": _novels, "dpo": _preferences}[run.task](data, run)
    optimizer: Any = (
        fsdp_lowrank.wrap(model, lr=run.lr, seed=run.seed)
        if run.with_lowrank
        else torch.optim.AdamW(model.parameters(), lr=run.lr, fused=True)
    )
    model.train()
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = run.lr * lr_factor(step, run.steps)
        loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        return {"score": round(score(), 4), "saving": round(optimizer.stats.saving, 1) if run.with_lowrank else 1.0}


def _code(run: Run) -> str:
    return digest(("benchmarks/finetune.py", *(METHOD if run.with_lowrank else ())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2/ and novels/")
    data, rows = parser.parse_args().data, []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results = Ledger(RESULTS / "finetune.jsonl", lambda run: train(data, run), _code)
    for label, base, sign, seeds in (
        ("distilgpt2, DPO, loss", Run("dpo", 24, 1e-5), 1, 1),
        ("distilgpt2 on the novels, loss", Run("novels", 40, 5e-5), 1, 1),
        ("MiniLM-L6 on SST-2, accuracy", Run("sst2", 160, 1e-4), -1, 3),
    ):
        scored = {run: sign * results[run]["score"] for run in (base, replace(base, lr=2 * base.lr))}
        best = min(scored, key=scored.__getitem__)
        row = {"Task": label, "Rate": f"{best.lr:g}"}
        for column, with_lowrank in (("AdamW", False), ("lowrank", True)):
            runs = [results[replace(best, with_lowrank=with_lowrank, seed=seed)] for seed in range(seeds)]
            row[column] = f"{fmean(run['score'] for run in runs):.{3 if sign > 0 else 1}f}"
        rows.append(row | {"Saving against fp32": f"{runs[0]['saving']:.0f}×", "Seeds": str(seeds)})
    publish("finetune", markdown(rows))


if __name__ == "__main__":
    main()
