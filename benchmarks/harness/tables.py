"""Results as Markdown tables, written into the docs between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
FIGURES = DOCS / "measured"
RESULTS = Path(__file__).parents[1] / "results"
TOKENS_FILE = RESULTS / "tokens.json"
"""By the workload: the tokens that contestants need for AdamW's loss, as multiples of AdamW's."""


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(str, row.values()) for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def publish(name: str, table: str) -> None:
    print(f"\n{name}\n{table}", flush=True)
    for page in DOCS.rglob("*.md"):
        block = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
        text, found = block.subn(lambda match: match[1] + table + match[2], page.read_text(encoding="utf-8"))
        if found:
            page.write_text(text, encoding="utf-8")
