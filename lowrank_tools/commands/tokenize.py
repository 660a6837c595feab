"""`lowrank tokenize`."""

import argparse
from pathlib import Path

from lowrank_tools.data.tokens import cache_tokens

from .arguments import add_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text(parser)
    parser.add_argument("--output", type=Path, default=Path("runs/tokens"), help="where the folder of tokens is made")


def run(args: argparse.Namespace) -> None:
    print(cache_tokens(args.text, args.valid, args.output, args.tokenizer, args.vocabulary or 32000, args.text_field))
