"""`lowrank run`. Launchers run it as a module: `torchrun ... -m lowrank_tools run train.py`."""

import argparse
import runpy
import sys
from pathlib import Path

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.patches import Patches
from lowrank_tools.training.backends import has_deepspeed

from .arguments import add_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("script", type=Path, help="a Python script that trains with AdamW or Muon")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(args: argparse.Namespace) -> None:
    if not args.script.is_file():
        raise LowRankError(f"The script {args.script} does not exist. Name a Python file.")
    from_launcher = [] if args.local_rank is None else [f"--local_rank={args.local_rank}"]
    sys.argv = [str(args.script), *from_launcher, *args.arguments]
    sys.path.insert(0, str(args.script.resolve().parent))
    with fsdp_lowrank.enable(**dict(args.set)), Patches() as patches:
        if has_deepspeed():
            from ds_lowrank.engine import LowRankEngine

            patches.replace(LowRankEngine, "imposed", dict(args.set))
        runpy.run_path(str(args.script), run_name="__main__")
