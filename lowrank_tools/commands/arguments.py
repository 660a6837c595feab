"""Kinds of command-line values, and the flags that several commands share."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

LARGEST_COUNT = 10**9
LARGEST_VOCABULARY = 1 << 22
MOST_WORKERS = 256


def at_least(least: int, most: int = LARGEST_COUNT) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is too small: it must be {least} or more")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is too large: it must be at most {most:,}")
        return int(text)

    return whole_number


def positive(text: str) -> float:
    if not 1e-12 <= float(text) <= LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{text} must be a number above 0, from 1e-12 to 1e9")
    return float(text)


def not_negative(text: str) -> float:
    return float(text) and positive(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} must be a number from 0 to 1")
    return float(text)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} must be NAME=VALUE, such as bits=0.5")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def add_settings(parser: argparse.ArgumentParser) -> None:
    text = "an optimizer setting, such as bits=0.5; may be repeated"
    parser.add_argument("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help=text)


def add_launch(parser: argparse.ArgumentParser, workers: int = 1, timeout: int = 1800) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=at_least(1, MOST_WORKERS),
        default=workers,
        help="processes to start, if no launcher has",
    )
    add("--timeout", type=positive, default=timeout, help=f"seconds to wait for a silent peer (default {timeout})")
    add("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def add_text(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "text",
        type=Path,
        nargs="+",
        help="files, folders or globs of text or records; or one folder of tokens",
    )
    add("--valid", type=Path, nargs="+", default=[], help="validation text (default: the last 2%% of the text)")
    add("--text-field", help="the files hold records, with the text under this key or column number (default: text)")
    add("--tokenizer", help="a tokenizer.json, a model's folder or a hub name (default: train one)")
    add("--vocabulary", type=at_least(257, LARGEST_VOCABULARY), help="the size of a tokenizer that is trained")
