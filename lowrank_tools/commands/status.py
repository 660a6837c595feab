"""`lowrank status`."""

import argparse
import asyncio
from datetime import datetime, timezone

import msgspec

from lowrank_core.sites.log import find_head
from lowrank_core.sites.records import Member, Word, word_key
from lowrank_core.sites.site import WORD_SECONDS
from lowrank_tools import units
from lowrank_tools.stored_run import add_store, open_run

SILENT_AFTER = 4 * WORD_SECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)


def run(args: argparse.Namespace) -> None:
    print("\n".join(asyncio.run(_status(args.store))))


async def _status(url: str) -> list[str]:
    store, run = await open_run(url)
    head, written = await find_head(store), await store.list("words")
    words = {key: msgspec.json.decode(await store.require(key), type=Word) for key in written}
    members: dict[str, Member | None] = {member.site: member for member in head.members}
    members |= {word.site: None for word in words.values() if word.site not in members}
    all_tokens = sum(member.tokens for member in head.members)
    rows = [["Site", "A step", "Tokens a second", "Share of the tokens", "Last word"]]
    for site, member in members.items():
        figures = ["–"] * 3
        if member is not None and member.report.step:
            report = member.report
            figures[:2] = units.duration(report.step), f"{report.tokens_a_step / report.step:,.0f}"
        if member is not None and all_tokens:
            figures[2] = f"{member.tokens / all_tokens:.1%}"
        key = word_key(site)
        rows.append([site, *figures, _last_word(words[key], written[key], member) if key in words else "–"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    end = f" of {run.last_step:,}" if run.last_step and head.step <= run.last_step else ""
    level = ", and ends with an average of all weights" if head.is_level else ""
    lines = [f"The run {run.id}, founded by {run.founder}, is at step {head.step:,}{end}{level}.", ""]
    return lines + ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _last_word(word: Word, written: datetime, member: Member | None) -> str:
    age = max(0.0, (datetime.now(timezone.utc) - written).total_seconds())
    left_out = "; the others do not wait for it" if member is not None and not member.is_present else ""
    return f"{word.doing}, {age:,.0f} s ago{'; silent since' if age > SILENT_AFTER else ''}{left_out}"
