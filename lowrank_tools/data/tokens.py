"""Turns text files into a folder of tokens, and reads batches from it without loading it."""

import hashlib
import json
import math
import os
import random
import shutil
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from lowrank_core import LowRankError

from .text import END, PIECE_CHARACTERS, read_pieces

FORMAT_VERSION = 1
END_TOKEN = "<|endoftext|>"
TOKENIZER_CHARACTERS = 64_000_000
"""A tokenizer is trained on at most this much text, shared equally among the files."""


def _train_tokenizer(files: Sequence[Path], field: str, vocabulary: int) -> Any:
    from transformers import PreTrainedTokenizerFast

    def sample() -> Iterator[str]:
        for path in files:
            left = max(PIECE_CHARACTERS, TOKENIZER_CHARACTERS // len(files))
            for piece in filter(None, read_pieces(path, field)):
                yield piece
                if (left := left - len(piece)) <= 0:
                    break

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=[END_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample(), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_TOKEN)


def load_tokenizer(source: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if Path(source).is_file():
            return PreTrainedTokenizerFast(tokenizer_file=source)
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise LowRankError(
            f"The tokenizer {source!r} cannot be loaded. Give a tokenizer.json, a model's folder or a hub name. "
            f"({error})"
        ) from None


def _write_tokens(files: Sequence[Path], field: str, tokenizer: Any, target: Path) -> None:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = (piece for path in files for piece in read_pieces(path, field))
    with target.open("wb") as out:
        while batch := list(islice(pieces, 64)):
            encoded = tokenizer([piece or "" for piece in batch], add_special_tokens=False, verbose=False)["input_ids"]
            for piece, ids in zip(batch, encoded):
                out.write(np.array(end if piece is END else ids, _dtype(len(tokenizer))).tobytes())


def _dtype(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 1 << 16 else "<u4"


def is_cache(path: Path) -> bool:
    return (path / "tokens.json").is_file()


def cache_tokens(
    train: Sequence[Path],
    valid: Sequence[Path],
    root: Path,
    tokenizer: str | None,
    vocabulary: int,
    field: str = "text",
) -> Path:
    """The folder under `root` that holds these files' tokens. It is made unless it is there and the files are
    unchanged."""
    if len(train) == 1 and is_cache(train[0]):
        if valid or tokenizer:
            raise LowRankError(f"{train[0]} already holds tokens and a tokenizer. Leave out --valid and --tokenizer.")
        return train[0]
    for path in (*train, *valid):
        next(filter(None, read_pieces(path, field)))

    def stamp(path: Path) -> list[Any]:
        return [str(path.resolve()), *([path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else [])]

    recipe = [[*map(stamp, train)], [*map(stamp, valid)], stamp(Path(tokenizer)) if tokenizer else vocabulary, field]
    folder = root / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]
    if is_cache(folder):
        return folder
    partial = root / f"partial-{os.urandom(4).hex()}"
    partial.mkdir(parents=True)
    try:
        model = load_tokenizer(tokenizer) if tokenizer else _train_tokenizer(train, field, vocabulary)
        model.save_pretrained(partial)
        _write_tokens(train, field, model, partial / "train.bin")
        _write_tokens(valid, field, model, partial / "valid.bin")
        facts = {"format_version": FORMAT_VERSION, "vocabulary": len(model), "end_token": model.eos_token_id}
        (partial / "tokens.json").write_text(json.dumps(facts))
        try:
            partial.rename(folder)
        except OSError:
            if not is_cache(folder):  # Otherwise another node, on a shared disk, was quicker.
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


class Windows:
    """The tokens in windows of `length + 1`, in a shuffled order that depends only on the seed.

    So a run can resume at any step, with any number of workers, and see the data that it would have seen.
    """

    def __init__(self, tokens: np.ndarray, length: int, seed: int) -> None:
        self.tokens, self._length, self._seed = tokens, length, seed
        self.count = (len(tokens) - 1) // length

    def take(self, positions: Sequence[int]) -> torch.Tensor:
        starts = [self._shuffled(position) * self._length for position in positions]
        return torch.from_numpy(np.stack([self.tokens[at : at + self._length + 1] for at in starts]).astype(np.int64))

    def _shuffled(self, position: int) -> int:
        epoch, index = divmod(position, self.count)
        chance = random.Random(f"{self._seed} {epoch}")
        # A stride near the golden section, prime to the count, visits every window once and keeps neighbours apart.
        stride = int(self.count * chance.uniform(0.58, 0.66)) + 1
        while math.gcd(stride, self.count) != 1:
            stride += 1
        return (chance.randrange(self.count) + index * stride) % self.count


class Corpus:
    def __init__(self, folder: Path, length: int, seed: int) -> None:
        facts = json.loads((folder / "tokens.json").read_text())
        if facts["format_version"] > FORMAT_VERSION:
            raise LowRankError(f"{folder} was made by a newer lowrank. Upgrade, or pass the text files instead.")
        self.folder, self.vocabulary, self.end_token = folder, facts["vocabulary"], facts["end_token"]
        train, valid = (
            np.memmap(path, _dtype(self.vocabulary), "r") if path.stat().st_size else np.empty(0)
            for path in (folder / "train.bin", folder / "valid.bin")
        )
        if not len(valid):
            held_out = min(max(len(train) // 50, length + 1), 1 << 22)
            train, valid = train[:-held_out], train[-held_out:]
        if min(len(train), len(valid)) <= length:
            raise LowRankError(
                f"The text gives {len(train)} training and {len(valid)} validation tokens, and each needs more than "
                f"the sequence length, {length}. Give more text, or lower --sequence-length."
            )
        self.train, self.valid = Windows(train, length, seed), Windows(valid, length, 0)
        self.fingerprint = hashlib.sha256(train[: 1 << 20].tobytes() + str(len(train)).encode()).hexdigest()[:16]
