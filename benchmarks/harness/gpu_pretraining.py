"""Pretraining on one device beside AdamW, on the Python source that is installed."""

import argparse
import tempfile
from pathlib import Path

from lowrank_tools import train, units
from lowrank_tools.training.launch import process_group

from .python_source import write_source

CONTESTANTS = {
    "AdamW": "--optimizer adamw",
    "lowrank": "--optimizer lowrank",
    "lowrank, Muon": "--optimizer lowrank --set rule=muon",
}
RATES = (1e-3, 3e-3)
FULL = "--model 60m --vocabulary 32000 --steps 800 --batch-size 128 --micro-batch-size 128 --dtype bf16"
SMOKE = "--model micro --vocabulary 300 --steps 3 --batch-size 2 --sequence-length 16 --eval-sequences 2"
COMMON = "--backend fsdp2 --save-every 0 --eval-every 0 --set betas=[0.9,0.95] --set weight_decay=0.1"
CHARACTERS, SMOKE_CHARACTERS = 120_000_000, 100_000


def table(smoke: bool) -> list[dict[str, str]]:
    parser, rows = argparse.ArgumentParser(), []
    train.add_arguments(parser)
    with tempfile.TemporaryDirectory() as folder, process_group(timeout=600):
        text = Path(folder, "source.jsonl")
        write_source(text, SMOKE_CHARACTERS if smoke else CHARACTERS)
        for rate in RATES[:1] if smoke else RATES:
            for name, flags in CONTESTANTS.items():
                command = f"{SMOKE if smoke else FULL} {COMMON} {flags} --lr {rate}".split()
                last = train.train(parser.parse_args([str(text), *command, "--output", f"{folder}/{name}-{rate}"]))
                if last is None:
                    raise SystemExit("The run was stopped.")
                rows.append(
                    {
                        "Optimizer": name,
                        "Rate": f"{rate:g}",
                        "Tokens": f"{last['tokens']:,}",
                        "Validation loss": f"{last['valid_loss']:.3f}",
                        "Saving": f"{last['dense_bytes'] / last['bytes_sent']:.0f}×",
                        "Time": units.duration(last["seconds"]),
                    }
                )
    return rows
