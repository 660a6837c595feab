"""A stored tensor is a *part*: a run of a flat tensor, with its start. Any span can be put together from parts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lowrank_core.comm.collectives import world_rank
from lowrank_core.spans import Span

from .files import UnusableSave

Piece = dict[str, Any]
"""What one rank saves of an optimizer."""
Tensors = dict[str, dict[str, Any]]
"""A piece's parts, by the parameter's name and the field."""


def parts_in(pieces: Sequence[Piece], name: str, field: str) -> list[dict[str, Any]]:
    return [piece["tensors"][name][field] for piece in pieces if field in piece["tensors"].get(name, ())]


def part(span: Span, values: Tensor) -> dict[str, Any]:
    return {"start": span.start, "values": values}


def covers(parts: Sequence[dict[str, Any]], span: Span) -> bool:
    reached = span.start
    for start, length in sorted((saved["start"], len(saved["values"])) for saved in parts):
        if start <= reached:
            reached = max(reached, start + length)
    return reached >= span.stop


def assemble(parts: Sequence[dict[str, Any]], span: Span, like: Tensor) -> Tensor:
    """Return the elements `span`, each from the first part that has it, or else zero."""
    values, reached = like.new_zeros(span.length), span.start
    for saved in sorted(parts, key=lambda saved: saved["start"]):
        held = Span(saved["start"], saved["start"] + len(saved["values"]))
        common = held.overlap(Span(reached, span.stop))
        if common.length:
            common.within(span).of(values).copy_(saved["values"][common.within(held).slice])
            reached = common.stop
    return values


def require_cover(parts: Sequence[dict[str, Any]], span: Span, what: str) -> None:
    if not covers(parts, span):
        raise UnusableSave(
            f"Part of {what} is missing from what rank {world_rank()} was given. Every rank must save its state, and "
            "each node needs the files of one whole node (of all ranks, if the model was fully sharded)."
        )
