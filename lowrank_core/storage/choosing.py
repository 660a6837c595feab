"""What a load reads: the fewest files of a save that will do, and the newest of several saves that can be used."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.comm.topology import Topology
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Layout

from .facts import saved_step
from .files import UnusableSave, read_file
from .folders import SUFFIX, Label, place_of

Choice = TypeVar("Choice")
Result = TypeVar("Result")


def signature(layout: Layout) -> str:
    """Equal for two ranks that hold the same parts of the same model."""
    spans = [[shard.name, shard.weight_span, shard.gradient_span] for shard in layout.shards]
    place = [layout.name, world_size(), layout.topology.nodes, layout.topology.node]
    return hashlib.sha256(json.dumps([place, spans]).encode()).hexdigest()[:16]


def selections(by_rank: Sequence[Sequence[Label]], layout: Layout) -> Iterator[list[Label]]:
    """Collective. Ever more of the files that this rank sees, its own first."""
    mine = sorted(by_rank[world_rank()], key=lambda label: (label.rank != world_rank(), label.rank))
    if all(gather_json(mine[0].rank == world_rank() and mine[0].layout == signature(layout))):
        yield mine[:1]
    nodes = _nodes_to_inherit(mine, layout.topology)
    yield [label for label in mine if label.node in nodes or label.rank == world_rank()]
    yield mine


def _nodes_to_inherit(seen: Sequence[Label], topology: Topology) -> set[int]:
    """Collective. The old nodes that fall to this one, and those that it sees and that fall to no other."""
    visible = {label.node for label in seen}
    own = {old for old in visible if old % topology.nodes == topology.node % seen[0].nodes}
    return (own or visible) | visible.difference(*gather_json(sorted(own)))


def first_usable(
    choices: Iterable[Choice], load: Callable[[Choice], Result]
) -> tuple[Choice, Result, list[LowRankError]]:
    """Collective. Also returns why those before it were of no use. If none is, raises the first of those errors."""
    errors: list[LowRankError] = []
    for choice in choices:
        try:
            return choice, load(choice), errors
        except LowRankError as error:
            if not any(gather_json(isinstance(error, UnusableSave))):
                raise
            errors.append(error)
    raise errors[0]


def load_newest(folders: Iterable[Path], load: Callable[[Path], Result]) -> tuple[Path, Result]:
    """Collective. The first of these saves that is whole, and that every node has."""
    folder, result, errors = first_usable(folders, load)
    if errors and world_rank() == 0:
        warnings.warn(f"Going back to {folder}, because a newer save cannot be used: {errors[0]}", stacklevel=1)
    return folder, result


def saves_in(root: Path) -> list[Path]:
    """Collective. Return the folders in `root` that hold a save on any node, the one that was saved last first."""
    ages = {folder.name: _age_of(folder) for folder in root.glob("*") if folder.is_dir()}
    known = {(*age, name) for theirs in gather_json(ages) for name, age in theirs.items() if age is not None}
    return list(dict.fromkeys(root / name for *_, name in sorted(known, reverse=True)))


def _age_of(folder: Path) -> tuple[int, int] | None:
    """Return the save's place among those beside it, and its step."""
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        with suppress(LowRankError, KeyError):
            return place_of(path), saved_step(json.loads(read_file(path)["lowrank"]["piece"]["facts"]))
    return None
