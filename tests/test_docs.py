import argparse
import re
from dataclasses import fields
from pathlib import Path

import pytest

from lowrank_core.settings import Settings
from lowrank_tools.cli import COMMANDS, command_module

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "benchmarks/README.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


def test_the_reference_lists_every_setting_with_its_default():
    table = (ROOT / "docs/settings.md").read_text(encoding="utf-8").split("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.MULTILINE))
    assert listed.keys() == {field.name for field in fields(Settings)}
    for field in fields(Settings):
        if field.default not in (None, ()):
            written = str(field.default).lower().replace("(", "[").replace(")", "]")
            assert listed[field.name].strip('`"') == written


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / target).exists() for target in re.findall(r"\]\((?!http)([^)#]+)", text))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        assert anchor in anchors(page.parent / target if target else page), f"{target}#{anchor}"
    assert "-->\n<!-- end -->" not in text
    assert page.name == "README.md" or f"({page.relative_to(ROOT)}" in PAGES[0].read_text(encoding="utf-8")


@pytest.mark.parametrize("command", COMMANDS)
def test_documented_commands_use_flags_that_exist(command):
    parser = argparse.ArgumentParser()
    command_module(command).add_arguments(parser)
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", "")
    uses = re.findall(rf"lowrank(?:_tools)?[ .]{command}\b([^`\n]*)", text)
    uses = [use.partition(".py ")[0] for use in uses]  # What follows a script is its own.
    assert uses and set(re.findall(r"--[\w-]+", " ".join(uses))) <= set(re.findall(r"--[\w-]+", parser.format_help()))
