"""Reads batches from a folder of tokens, without loading it."""

import hashlib
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lowrank_core import LowRankError

FORMAT_VERSION = 1


def token_dtype(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 1 << 16 else "<u4"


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
            np.memmap(path, token_dtype(self.vocabulary), "r") if path.stat().st_size else np.empty(0)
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
