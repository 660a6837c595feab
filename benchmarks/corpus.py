"""Peak memory of `lowrank tokenize`, on a corpus and on ten times as much."""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.job import resident
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.data.tokens import cache_tokens

CHARACTERS, DOCUMENT = 4_000_000, 2000
VOCABULARY = 1024


def _as_parquet(documents: list[str], folder: Path) -> Path:
    pq.write_table(pa.table({"text": documents}), path := folder / "corpus.parquet")
    return path


def _as_zstd(documents: list[str], folder: Path) -> Path:
    with pa.CompressedOutputStream(path := folder / "corpus.jsonl.zst", "zstd") as file:
        file.write("".join(json.dumps({"text": document}) + "\n" for document in documents).encode())
    return path


def peak(corpus: Path, tokenizer: Path) -> int:
    cache_tokens([corpus], [], corpus.parent, str(tokenizer), 0)
    return resident("VmHWM")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    data, rows = parser.parse_args().data, []
    with gzip.open(data / "train.txt.gz", "rt", encoding="utf-8") as file:
        text = file.read(10 * CHARACTERS)
    documents = [text[start : start + DOCUMENT] for start in range(0, len(text), DOCUMENT)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = cache_tokens([_as_zstd(documents[:100], folder)], [], folder, None, VOCABULARY)
        for label, write in (("Parquet, one row group", _as_parquet), ("`.jsonl.zst`", _as_zstd)):
            row = {"File": label}
            for count in (len(documents) // 10, len(documents)):
                with Cluster(1) as cluster:
                    (size,) = cluster.run(peak, write(documents[:count], folder), tokenizer)
                row[f"{count * DOCUMENT / 1e6:.0f}M characters"] = units.size(size)
            rows.append(row)
    publish("corpus memory", markdown(rows))


if __name__ == "__main__":
    main()
