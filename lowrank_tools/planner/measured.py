"""The losses that the quality benchmark has measured, and which of them is nearest to a plan."""

import json
import math
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("measured.json")
"""`python -m benchmarks.quality` writes it."""
NEAR = 1.15
"""A budget within this factor of a measured one counts as measured."""


class Measurement(NamedTuple):
    rule: str
    local_steps: int | None
    nodes: int | None
    """It is given for local steps only, whose loss depends on it most."""
    bits: float
    """For a parameter in a step."""
    gap: float
    """The validation loss, as a share above tuned AdamW's."""
    parameters: int
    """Of the largest model in it."""


def _with_or_without(local_steps: int | None) -> list[Measurement]:
    rows = [Measurement(**row) for row in json.loads(FILE.read_text(encoding="utf-8"))]
    return [row for row in rows if bool(row.local_steps) == bool(local_steps)]


def nearest(rule: str, local_steps: int | None, nodes: int, bits: float) -> Measurement:
    """A budget that is twice another is as far from it as another rule, or as four times the nodes.

    Of two that are as near, it is the worse. The eigen rule loses far less than the others, so it stands for none.
    """

    def distance(row: Measurement) -> float:
        return abs(math.log2(row.bits / bits)) + (row.rule != rule) + abs(math.log2((row.nodes or nodes) / nodes)) / 2

    rows = [row for row in _with_or_without(local_steps) if rule == "eigen" or row.rule != "eigen"]
    return min(rows, key=lambda row: (round(distance(row), 1), -row.gap))


def next_tighter(near: Measurement, bits: float) -> Measurement | None:
    """If a plan sends less than its nearest measurement, the one on its other side."""
    rows = [row for row in _with_or_without(near.local_steps) if row.rule == near.rule and row.bits <= NEAR * bits]
    return max(rows, key=lambda row: (round(row.bits, 2), row.gap), default=None) if NEAR * bits < near.bits else None


def beyond(local_steps: int | None, nodes: int, bits: float) -> list[str]:
    """The ways in which a plan goes further than every measurement."""
    rows, ways = _with_or_without(local_steps), []
    if bits < (fewest := min(row.bits for row in rows)) / NEAR:
        ways.append(f"none sent fewer than {fewest:.2g} bits")
    if local_steps and local_steps > (most := max(row.local_steps or 0 for row in rows)):
        ways.append(f"none took more than {most} local steps")
    if local_steps and local_steps < (least := min(row.local_steps or 0 for row in rows)):
        ways.append(f"none took fewer than {least} local steps")
    if local_steps and nodes > (most := max(row.nodes or 0 for row in rows)):
        ways.append(f"none had more than {most} nodes")
    return ways
