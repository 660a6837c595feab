"""`lowrank run`. Launchers run it as a module: `torchrun ... -m lowrank_tools run train.py`."""

import argparse
import runpy
import sys
from pathlib import Path

import torch.distributed as dist

import fsdp_lowrank
from fsdp_lowrank.pipeline import renumber
from lowrank_core import LowRankError
from lowrank_core.comm.transport import sockets_between
from lowrank_core.patches import Patches
from lowrank_tools.training.backends import has_deepspeed

from .arguments import add_settings, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--stages", type=at_least(1), help="of torchtitan's pipeline, to keep it inside each node")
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
        node_size = dict(args.set).get("node_size")
        node_of = renumber(args.stages, node_size, patches) if args.stages else lambda rank: rank // node_size
        if node_size and not dist.is_initialized():
            patches.enter_context(sockets_between(node_of))
        if has_deepspeed():
            from ds_lowrank.engine import LowRankEngine

            patches.replace(LowRankEngine, "imposed", dict(args.set))
        runpy.run_path(str(args.script), run_name="__main__")
