"""Text and configs as people save them."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pytest

from lowrank_core import LowRankError
from lowrank_tools.data.corpus import Corpus, Windows
from lowrank_tools.data.text import PIECE_CHARACTERS, read_pieces
from lowrank_tools.data.tokens import cache_tokens
from lowrank_tools.training.config_file import read_config

TEXT = "Café, naïve.\nA second line.\n" * 6000 + "End"
SAVED = {
    "plain.txt": TEXT.encode(),
    "windows.txt": b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n",
    "unicode.txt": TEXT.encode("utf-16"),
    "text.gz": gzip.compress(TEXT.encode()),
    "fast.bz2": bz2.compress(TEXT.encode(), 1),
    "text.xz": lzma.compress(TEXT.encode()),
    "lines.jsonl.gz": gzip.compress(f"\n{json.dumps({'id': 1, 'text': TEXT})}\r\n".encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_text_in_bounded_pieces(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    *pieces, end = read_pieces(tmp_path / name)
    assert "".join(pieces) == TEXT and end is None and max(map(len, pieces)) <= 2 * PIECE_CHARACTERS


def test_cached_tokens_are_used_again_until_the_text_changes(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    folder = cache_tokens([path], [], tmp_path, None, 280)
    assert cache_tokens([path], [], tmp_path, None, 280) == cache_tokens([folder], [], tmp_path, None, 0) == folder
    given = cache_tokens([path], [], tmp_path, str(folder / "tokenizer.json"), 0)
    assert np.array_equal(Corpus(given, 8, 0).train.tokens[:999], Corpus(folder, 8, 0).train.tokens[:999])
    path.write_text(TEXT + "!", encoding="utf-8")
    assert cache_tokens([path], [], tmp_path, None, 280) != folder


@pytest.mark.parametrize("count", [1, 2, 12, 97])
def test_each_epoch_visits_every_window_once(count):
    windows = Windows(np.arange(4 * count + 1), 4, 0)
    assert sorted(windows.take(range(count, 2 * count))[:, 0].tolist()) == list(range(0, 4 * count, 4))


CONFIG = {"optimizer": {"type": "LowRankAdam", "params": {"lr": 0.003}}}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CONFIG).encode("utf-16"),
        b'{"optimizer": {"type": "LowRankAdam", // ours\n "params": {"lr": 3e-3,},},}',
    ],
)
def test_every_form_gives_the_same_config(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert read_config(tmp_path / "config.json") == CONFIG


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("[1]", "not a JSON object"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"a": {', "line 1"),
        ("{“a”: 1}", "plain quotes"),
    ],
)
def test_a_broken_config_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content, encoding="utf-8")
    with pytest.raises(LowRankError, match=message):
        read_config(tmp_path / "config.json")


@pytest.mark.parametrize(("vocabulary", "width"), [(65536, 2), (65537, 4)])
def test_a_token_cache_of_version_1_opens_and_a_newer_one_is_refused(tmp_path, vocabulary, width):
    ids, facts = [1, 258, vocabulary - 1], {"format_version": 1, "vocabulary": vocabulary, "end_token": 0}
    for name in ("train.bin", "valid.bin"):
        (tmp_path / name).write_bytes(b"".join(token.to_bytes(width, "little") for token in ids))
    (tmp_path / "tokens.json").write_text(json.dumps(facts))
    assert Corpus(tmp_path, 2, 0).train.take([0]).tolist() == [ids]
    (tmp_path / "tokens.json").write_text(json.dumps(facts | {"format_version": 2}))
    with pytest.raises(LowRankError, match="newer lowrank"):
        Corpus(tmp_path, 2, 0)
