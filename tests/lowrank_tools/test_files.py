"""Text and configs as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lowrank_core import LowRankError
from lowrank_tools.data import text, tokenizer
from lowrank_tools.data.corpus import Corpus, Windows
from lowrank_tools.data.shards import TRAINING, VALIDATION, find_shards
from lowrank_tools.data.text import PIECE_CHARACTERS, read_pieces
from lowrank_tools.data.tokens import cache_tokens
from lowrank_tools.training.config_file import read_config

TEXT = "Café, naïve.\nA second line.\n" * 6000 + "End"
LINE = json.dumps({"id": 1, "text": TEXT}).encode() + b"\n"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def zstd_with_a_long_window(data):
    """As `zstd --long=31` writes it when it reads from a pipe."""
    compressor = text.zstd.ZstdCompressor(options={text.zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def parquet(texts, field="text"):
    pq.write_table(pa.table({field: pa.array(texts, pa.string())}), file := io.BytesIO())
    return file.getvalue()


def arrow(new_writer):
    table = pa.table({"text": [TEXT]})
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def spreadsheet(delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([["id", "text"], [1, TEXT]])
    return file.getvalue().encode("utf-8-sig")


SAVED = {
    "two frames.zst": zstd(TEXT.encode()[:999]) + zstd(TEXT.encode()[999:]),
    "lines.jsonl.zst": zstd(LINE),
    "train.jsonl.00.gz": gzip.compress(LINE),
    "part-00000.gz": gzip.compress(LINE),
    "table.parquet": parquet([None, TEXT]),
    "0000": parquet([TEXT]),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
    "commas.csv": spreadsheet(","),
    "semicolons.csv": spreadsheet(";"),
    "blank rows.csv": spreadsheet(",") + b"  \r\n\r\n",
    "tabs.tsv": spreadsheet("\t"),
    "excels hint.csv": b"sep=|\r\n" + spreadsheet("|")[3:],
    "header.csv": b"\n" + spreadsheet(",")[3:].replace(b"id,text", b"Id, Text ", 1),
    "header.parquet": parquet([TEXT], "Text"),
    "long window.zst": zstd_with_a_long_window(TEXT.encode()),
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


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", None, "git lfs pull"),
        ("a.parquet", parquet([TEXT])[:-20], None, "cannot be read to its end"),
        ("a.parquet", parquet([TEXT], "body"), None, r"fields are \['body'\]"),
        ("a.jsonl.zst", zstd(LINE)[:-9], None, "cannot be read to its end"),
        ("a.txt", TEXT.encode(), "body", "line 1, is not a JSON object"),
        ("a.json", b'[{"text": "a"}]', None, "jq -c"),
        ("a.jsonl", b'{"text": ["a"]}', None, "has list under 'text'"),
        ("a.csv", b"id,text\n1,a,b\n", None, "row 2, has 3 cells"),
        ("a.csv", b'id,text\n1,"a" b\n', None, "quotation mark out of place"),
        ("a.csv", b"7,A title,Some words\n", None, "if the file has no header, the column's number"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_cannot_be_read_right_is_refused_by_name(tmp_path, name, content, field, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LowRankError, match=f"{name}.*{message}"):
        list(read_pieces(tmp_path / name, field))


def documents(path, field=None):
    return "".join("\0" if piece is None else piece for piece in read_pieces(path, field)).split("\0")[:-1]


SPEECH = ["Plain.", '"Hello," he said.', '"Whole."', '"It goes on', "and on", 'and ends."', 'A 3" nail, ""twice""']


@pytest.mark.parametrize("first", range(len(SPEECH)))
def test_quotation_marks_in_a_tsv_are_text_unless_its_writer_has_quoted(tmp_path, first):
    rows, path = SPEECH[first:] + SPEECH[:first], tmp_path / "a.tsv"
    path.write_text("id\ttext\n" + "".join(f"{number}\t{row}\n" for number, row in enumerate(rows)))
    assert documents(path) == rows
    rows.insert(first % 3, "A tab\there,\n\nand two lines." if first % 2 else "Two\nlines.")
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL):
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t", quoting=quoting).writerows([("id", "text"), *enumerate(rows)])
        assert documents(path) == rows


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_column_of_a_file_with_no_header_is_named_by_its_number(tmp_path, name, delimiter):
    rows = [(3, f"Day {day}", f"One, two, three, and {day}.") for day in range(4)]
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert documents(tmp_path / name, "3") == [row[2] for row in rows]
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([range(3), *rows])
    assert documents(tmp_path / name, "2") == [row[2] for row in rows], "That is pandas' header."


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_shards_of_parquet_and_zstd_give_the_tokens_of_the_plain_file_and_count_what_they_skip(tmp_path):
    texts = [f"Document {number}. {TEXT[: 40 * number]}." for number in range(12)]
    lines = "".join(json.dumps({"body": document}) + "\n" for document in texts).encode()
    shards = {f"set/part-{number}.parquet": parquet([each, None], "body") for number, each in enumerate(texts)}
    shards |= {"set/part-12.parquet": parquet([], "body"), "set/part-13.parquet": b"", "set/README.md": b"About"}
    write_files(tmp_path, shards | {"plain.txt": lines, "packed.jsonl.zst": zstd(lines)})
    sources = ("plain.txt", "packed.jsonl.zst", "set", "set/*.parquet")
    caches = [cache_tokens([tmp_path / name], [], tmp_path / "tokens", None, 280, "body") for name in sources]
    assert len({(cache / "train.bin").read_bytes() for cache in caches}) == 1
    facts = json.loads((caches[2] / "tokens.json").read_text())
    assert (facts["null_rows"], facts["empty_files"]) == (12, 2)
    assert np.count_nonzero(np.fromfile(caches[2] / "train.bin", "<u2") == facts["end_token"]) == 12


def test_a_folder_with_splits_does_not_train_on_its_validation_text(tmp_path):
    names = [f"data/{split}-0-of-1.parquet" for split in ("train", "validation", "test")]
    write_files(tmp_path, dict.fromkeys([*names, "load.py", ".git/train.json"], b""))
    assert [find_shards([tmp_path], split) for split in (TRAINING, VALIDATION)] == [[tmp_path / n] for n in names[:2]]


@pytest.mark.parametrize(
    ("trained_on", "held_out", "about"),
    [
        (["data.jsonl"], ["test.jsonl"], ["_SUCCESS"]),
        (["_intro.txt", "the-last-train.txt", "the-test.txt"], ["valid.txt.gz"], ["citation.txt"]),
    ],
)
def test_a_split_is_held_out_beside_shards_of_any_name_and_nothing_is_left_out_in_silence(
    tmp_path, capsys, trained_on, held_out, about
):
    write_files(tmp_path, dict.fromkeys(trained_on + held_out + about, b""))
    assert [path.name for path in find_shards([tmp_path], TRAINING)] == trained_on
    said = capsys.readouterr().err
    assert all(name in said for name in held_out + about)
    assert [path.name for path in find_shards([tmp_path], VALIDATION)] == held_out


def test_no_file_is_both_training_and_validation_text(tmp_path):
    write_files(tmp_path, {"set/train-0.jsonl": LINE})
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "set/train-0.jsonl")
    for valid in ("set", "link.jsonl"):
        with pytest.raises(LowRankError, match=r"both training and validation text.*leave out --valid"):
            cache_tokens([tmp_path / "set"], [tmp_path / valid], tmp_path / "tokens", None, 280)


def test_documents_end_with_any_form_of_a_tokenizer_and_a_changed_one_makes_a_new_cache(tmp_path):
    write_files(tmp_path, {"a.jsonl": 3 * LINE})

    def cache(source, vocabulary=0):
        folder = cache_tokens([tmp_path / "a.jsonl"], [], tmp_path / "tokens", source and str(source), vocabulary)
        ends = np.fromfile(folder / "train.bin", "<u2") == json.loads((folder / "tokens.json").read_text())["end_token"]
        assert np.count_nonzero(ends) == 3
        return folder

    small, large = ((cache(None, vocabulary) / "tokenizer.json").read_bytes() for vocabulary in (270, 280))
    write_files(tmp_path, {"alone.json": small, "with no end.json": small.replace(b"<|endoftext|>", b"<pad>")})
    cache(tmp_path / "alone.json"), cache(tmp_path / "with no end.json")
    folder = shutil.copytree(cache(None, 270), tmp_path / "model")
    before = cache(folder)
    (folder / "tokenizer.json").write_bytes(large)
    assert cache(folder) != before


def test_a_tokenizer_learns_from_all_spaced_text_and_from_a_bounded_sample_of_the_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tokenizer, "UNSPACED_BYTES", 600)
    write_files(tmp_path, {"prose.txt": TEXT.encode(), "mixed.txt": ("天地玄黄，宇宙洪荒。word " * 20_000).encode()})
    assert "".join(tokenizer._sample([tmp_path / "prose.txt"], None)) == TEXT and not capsys.readouterr().err
    sample = "".join(tokenizer._sample([tmp_path / "mixed.txt"], None))
    assert sample.count("天") == 25 and sample.count("word") == 20_000 and "no spaces" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["many.jsonl.zst", "many.parquet"])
def test_records_are_not_all_held_at_once(tmp_path, name):
    texts = [f"{number} {TEXT[:2000]}" for number in range(10_000)]
    lines = "".join(json.dumps({"text": each}) + "\n" for each in texts).encode()
    (tmp_path / name).write_bytes(parquet(texts) if name.endswith("parquet") else zstd(lines))
    tracemalloc.start()
    count = sum(piece is None for piece in read_pieces(tmp_path / name))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(texts) and peak < len(lines) / 5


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
