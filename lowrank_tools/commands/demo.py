"""`lowrank demo`: the same short run with lowrank and with AdamW, on Python's own reference manual."""

import argparse
import shutil
from pathlib import Path
from pydoc_data.topics import topics

from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.comm.collectives import world_rank
from lowrank_tools import train, units
from lowrank_tools.training.backends import has_deepspeed
from lowrank_tools.training.launch import process_group, say

from .arguments import add_launch, at_least

OUTPUT = Path("runs/lowrank-demo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=at_least(1), default=400)
    add_launch(parser, workers=2)


def run(args: argparse.Namespace) -> int:
    parser, text, rows = argparse.ArgumentParser(), OUTPUT / "python-reference.txt", {}
    train.add_arguments(parser)
    with process_group(args.timeout):
        with on_every_rank():
            if world_rank() == 0:
                for earlier in ("lowrank", "adamw", "tokens"):
                    shutil.rmtree(OUTPUT / earlier, ignore_errors=True)
                OUTPUT.mkdir(parents=True, exist_ok=True)
                # Some topics repeat others. A paragraph that came twice would leak into the validation text.
                paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
                text.write_text("\n\n".join(paragraphs), encoding="utf-8")
        for optimizer in ("lowrank", "adamw"):
            flags = ["--steps", args.steps, "--optimizer", optimizer, "--output", OUTPUT / optimizer]
            flags += ["--backend", "zero2" if has_deepspeed() else "ddp", text.absolute()]
            if (row := train.train(parser.parse_args(list(map(str, flags))))) is None:
                return train.STOPPED
            rows[optimizer] = row
        say(f"\n{'':8}{'validation loss':>17}{'sent by a worker':>19}")
        for name, row in rows.items():
            say(f"{name:8}{row['valid_loss']:17.3f}{units.size(row['bytes_sent']):>19}")
        saving = rows["adamw"]["bytes_sent"] / rows["lowrank"]["bytes_sent"]
        say(
            f"\nlowrank sent {saving:.0f}× fewer bytes. AdamW's are those of a plain all-reduce; stock ZeRO sends more."
        )
    return 0
