"""Trains a tokenizer on a sample of a corpus, or loads the one that the user names."""

import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from lowrank_core import LowRankError
from lowrank_core.spans import ceil_div

from .text import PIECE_CHARACTERS, read_pieces

END_TOKEN = "<|endoftext|>"
OTHER_END_TOKENS = ("<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[EOS]", "[SEP]")
TOKENIZER_CHARACTERS = 64_000_000
"""A tokenizer is trained on at most this much text, shared equally among the files."""
UNSPACED_BYTES = 1_200_000
"""Of that, at most this much has no spaces. Its every clause is a new word, for which BPE takes 200 bytes a byte."""
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]+|(?<![A-Za-z])[A-Za-z]{64,}"
)
"""Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese; and long runs of letters, such as genes."""


def train_tokenizer(files: Sequence[Path], field: str | None, vocabulary: int) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=[END_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_sample(files, field), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_TOKEN)


def _sample(files: Sequence[Path], field: str | None) -> Iterator[str]:
    """Text with no spaces counts from its share of `UNSPACED_BYTES` on only as a space, so the rest is still learnt."""
    sampled, unspaced, was_cut = files[:: ceil_div(len(files), TOKENIZER_CHARACTERS // PIECE_CHARACTERS)], 0, False

    def within_its_share(run: re.Match[str]) -> str:
        nonlocal unspaced, was_cut
        kept = run[0][: max(0, unspaced) // len(run[0][0].encode())]
        unspaced, was_cut = unspaced - len(kept.encode()), was_cut or kept != run[0]
        return kept or " "

    for path in sampled:
        left, unspaced = TOKENIZER_CHARACTERS // len(sampled), unspaced + UNSPACED_BYTES // len(sampled)
        for piece in filter(None, read_pieces(path, field)):
            yield _UNSPACED.sub(within_its_share, piece)
            if (left := left - len(piece)) <= 0:
                break
    if was_cut:
        print(
            f"Of the text that has no spaces, the tokenizer learns from {UNSPACED_BYTES / 1e6:g} MB, to bound its "
            "memory. For a large vocabulary, pass a --tokenizer that was trained on more.",
            file=sys.stderr,
        )


def load_tokenizer(source: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(source)
    has_config = path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file()
    try:
        if path.is_file() and not has_config:
            return PreTrainedTokenizerFast(tokenizer_file=source)
        return AutoTokenizer.from_pretrained(path.parent if path.is_file() else source, trust_remote_code=False)
    except Exception as error:
        raise LowRankError(
            f"The tokenizer {source!r} cannot be loaded. Give a tokenizer.json, a model's folder or a hub name. "
            f"({error})"
        ) from None


def with_end_token(tokenizer: Any) -> Any:
    """A tokenizer.json does not say which of its tokens ends a document. One that has none gets one."""
    if tokenizer.eos_token_id is None:
        vocabulary = tokenizer.get_vocab()
        end = next((each for each in (END_TOKEN, *OTHER_END_TOKENS) if each in vocabulary), END_TOKEN)
        tokenizer.add_special_tokens({"eos_token": end})
        print(f"The tokenizer names no end token, so documents end with {end}.", file=sys.stderr)
    return tokenizer


def digest_of(tokenizer: Any) -> str:
    """Return a digest of all that decides its tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else str(sorted(tokenizer.get_vocab().items()))
    return hashlib.sha256(f"{rules} {tokenizer.eos_token_id}".encode()).hexdigest()
