"""The `lowrank` command. Each subcommand is a module with `add_arguments` and `run`, imported only when named."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from lowrank_core import LowRankError, __version__

COMMANDS = {
    "demo": "train a small model with lowrank and with AdamW, and compare them",
    "train": "train a Llama on text files",
    "tokenize": "turn text files into a folder of tokens",
    "run": "run a training script that cannot be edited, with lowrank switched on",
    "check": "verify every back end on this cluster, and measure its links",
    "status": "show how far a run of sites is, and what each site is doing",
    "export": "write the shared weights of a run of sites as safetensors",
    "plan": "predict bytes, memory and step time on a cluster",
    "report": "compare runs in an HTML page or a CSV file",
}
NEEDS = {
    "tools": (
        "backports",
        "filetype",
        "hjson",
        "matplotlib",
        "pyarrow",
        "tokenizers",
        "tqdm",
        "transformers",
    ),
    "sites": ("cryptography", "msgspec", "obstore", "safetensors"),
}


def command_module(name: str) -> ModuleType:
    return importlib.import_module("lowrank_tools.train" if name == "train" else f"lowrank_tools.commands.{name}")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if len(arguments) > 1 and arguments[0].startswith("--local_rank="):  # The deepspeed launcher puts it first.
        arguments[:2] = arguments[1], arguments[0]
    parser = argparse.ArgumentParser("lowrank", description="Train LLMs over ordinary networks.")
    parser.add_argument("--version", action="version", version=f"lowrank {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    try:
        for name, purpose in COMMANDS.items():
            subparser = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
            if arguments[:1] == [name]:
                module = command_module(name)
                module.add_arguments(subparser)
        args = parser.parse_args(arguments)
        if getattr(args, "workers", 1) > 1 and "RANK" not in os.environ:
            from lowrank_tools.training.launch import spawn

            return spawn(args.workers, arguments)
        return module.run(args) or 0
    except LowRankError as error:
        print(f"lowrank: {error}", file=sys.stderr, flush=True)
    except ModuleNotFoundError as error:
        extra = next((extra for extra, needs in NEEDS.items() if str(error.name).partition(".")[0] in needs), None)
        if extra is None:
            raise
        fix = f'In the checkout, run pip install ".[{extra}]".'
        print(f"lowrank: {error.name} is not installed. {fix}", file=sys.stderr)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"lowrank: {error.filename}: {error.strerror}. Check the path and the disk.", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2
