"""What the quality benchmark has measured, and the tokens that a plan needs by that."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

FILE = Path(__file__).with_name("measured.json")
"""`python -m benchmarks.quality` writes it."""
PANEL_NODES = 4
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
    tokens: float | None = None
    """The share of more tokens that would close the gap, if that has been measured."""
    most_tokens: float | None = None
    """The same for the worst of its workloads, if it has several."""


@functools.cache
def _with_or_without(local_steps: int | None) -> list[Measurement]:
    rows = [Measurement(**row) for row in json.loads(FILE.read_text(encoding="utf-8"))]
    return [row for row in rows if bool(row.local_steps) == bool(local_steps)]


def _of_rule(rule: str, local_steps: int | None) -> list[Measurement]:
    """At every step, the rule "adam" stands for any that a user has registered.

    With local steps Muon stands for all, since AdamW ties with it where both were run.
    """
    rows = [row for row in _with_or_without(local_steps) if row.tokens is not None]
    stand_in = "muon" if local_steps else rule if any(row.rule == rule for row in rows) else "adam"
    return [row for row in rows if row.rule == stand_in]


def lead(rule: str, local_steps: int | None) -> float:
    """Return the share of AdamW's tokens that the rule saves at its best budget, or 0 if it saves none."""
    return max(0.0, *(-(row.tokens or 0) for row in _of_rule(rule, local_steps)))


def tokens_needed(rule: str, local_steps: int | None, nodes: int, bits: float) -> float:
    """Return the tokens for AdamW's loss, as a multiple of AdamW's.

    A lead over AdamW is left out, because the widest, the longest and the largest runs have none beyond their noise.
    What a tighter budget costs is kept.
    """
    rows = _of_rule(rule, local_steps)
    by_bits = {1 / row.bits: 1 + (row.tokens or 0) for row in rows if row.nodes in (None, PANEL_NODES)}
    tokens = _between(by_bits, 1 / bits) / (1 - lead(rule, local_steps))
    if not local_steps:
        return tokens
    others = [row for row in rows if row.nodes != PANEL_NODES]
    by_nodes = {row.nodes or 1: (1 + (row.tokens or 0)) / _between(by_bits, 1 / row.bits) for row in others}
    return tokens * _between(by_nodes | {PANEL_NODES: 1.0}, nodes)


def _between(points: Mapping[Any, float], place: float) -> float:
    """Follow a power law between two points. The last goes on beyond them, and the first point holds below them."""
    places = sorted(points)
    if place <= places[0]:
        return points[places[0]]
    high = next((each for each in places if each >= place), places[-1])
    low = places[places.index(high) - 1]
    return points[low] * (points[high] / points[low]) ** (math.log(place / low) / math.log(high / low))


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
    rows = [row for row in _with_or_without(near.local_steps) if (row.rule, row.nodes) == (near.rule, near.nodes)]
    rows = [row for row in rows if row.bits <= NEAR * bits]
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
