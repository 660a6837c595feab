"""Folders that can be saved into again and again, and whose newest whole save survives a kill at any moment.

A save has a number above that of every save in the folder. Ranks write drafts that carry the number, and rename them
once all are written. So one file under its final name proves that the whole save is there, if partly as drafts.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.topology import machines
from lowrank_core.errors import LowRankError

from .files import DamagedFile, UnusableSave, read_file, verify_checksum
from .pieces import SAME_CHECKPOINT, check_version

SUFFIX = "_optim_states.pt"
"""DeepSpeed's zero_to_fp32.py looks for this."""
DRAFT = re.compile(r"\.(?P<name>.+)\.(?P<save_id>\d+)\.partial")
RANK_FILE = re.compile(rf"(?:zero_pp_)?rank_(?P<rank>\d+)(?:_mp_rank_00)?{re.escape(SUFFIX)}")


class Label(NamedTuple):
    """What a rank's file says of itself. One that cannot be read has only its name."""

    name: str
    save_id: int | None = None
    rank: int = 0
    world_size: int = 0
    node: int = 0
    nodes: int = 1
    layout: str | None = None


def share_out(paths: Sequence[Path], job: Callable[[Path], Any]) -> list[list[Any]]:
    """Collective. For each rank, what `job` gives for the files that it sees. Those that see the same take turns."""
    with on_every_rank():
        listing = [(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths]
    views = gather_json(hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16])
    peers = [rank for rank, view in enumerate(views) if view == views[world_rank()]]
    with on_every_rank():
        done = [job(path) for path in paths[peers.index(world_rank()) :: len(peers)]]
    by_view: dict[str, list[Any]] = {view: [] for view in views}
    for view, results in zip(views, gather_json(done)):
        by_view[view] += results
    return [by_view[view] for view in views]


def highest_save_id(folder: Path) -> int:
    """Collective."""

    def save_id_of(path: Path) -> int:
        try:
            return read_file(path)["lowrank"]["save_id"]
        except (LowRankError, KeyError):  # What cannot be loaded cannot pass for the newest save either.
            return 0

    of_files = share_out(_final_files(folder), save_id_of)[world_rank()]
    return max(gather_json(max([0, *of_files, *drafts_in(folder).values()])))


def next_place_among(root: Path) -> int:
    """Collective. Return a number above that of every save in a folder of `root`, whatever the clocks say."""
    is_first_on_its_machine = world_rank() in accumulate(machines(), initial=0)
    folders = root.glob("*") if is_first_on_its_machine else ()
    places = [place_of(path) for folder in folders for path in _final_files(folder)[:1]]
    return 1 + max(gather_json(max(places, default=0)))


def place_of(path: Path) -> int:
    """Return the place of a file's save in the order of those beside it. One that does not say comes first."""
    try:
        status = path.stat()
    except OSError:  # Old saves are deleted while a run goes on.
        return 0
    return _place_in(path, status.st_ino, status.st_mtime_ns)


@cache
def _place_in(path: Path, *identity: int) -> int:
    try:
        return read_file(path)["lowrank"].get("place", 0)
    except (LowRankError, KeyError, TypeError):
        return 0


def find_newest_save(folder: Path) -> list[list[Label]]:
    """Collective. For each rank, the files of the newest save that it sees. Their checksums are right."""
    finals = _labels(_final_files(folder))
    newest = max((label.save_id for labels in finals for label in labels if label.save_id is not None), default=None)
    drafts = _labels([draft for draft in drafts_in(folder) if draft.name.endswith(f"{SUFFIX}.{newest}.partial")])
    seen = [its_finals + its_drafts for its_finals, its_drafts in zip(finals, drafts)]
    by_rank = [[label for label in labels if newest is not None and label.save_id == newest] for labels in seen]
    mine, damaged = by_rank[world_rank()], [label.name for label in seen[world_rank()] if label.save_id is None]
    with on_every_rank():
        if not mine and damaged:
            raise DamagedFile(folder / damaged[0])
        if not mine and newest is None:
            raise UnusableSave(f"{folder} holds no lowrank checkpoint. Name the folder that one was saved to.")
        if not mine:
            raise UnusableSave(f"{folder} lacks the save that other nodes have there. {SAME_CHECKPOINT}")
        unread = set(range(mine[0].world_size)) - {label.rank for labels in by_rank for label in labels}
        for name in damaged:  # It does no harm unless it may be the only copy of a part of this save.
            match = RANK_FILE.fullmatch(name)
            if unread and (match is None or int(match["rank"]) in unread):
                raise DamagedFile(folder / name)
    share_out([folder / label.name for label in mine], verify_checksum)
    return by_rank


def drafts_in(folder: Path) -> dict[Path, int]:
    """Each draft, with the number of its save."""
    matches = {path: DRAFT.fullmatch(path.name) for path in sorted(folder.glob(".*.partial"))}
    return {path: int(match["save_id"]) for path, match in matches.items() if match}


def _final_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{SUFFIX}"))


def _labels(paths: Sequence[Path]) -> list[list[Label]]:
    return [[Label(*each) for each in results if each] for results in share_out(paths, _label)]


def _label(path: Path) -> Label | None:
    """None for another program's file."""
    try:
        record = read_file(path).get("lowrank")
    except DamagedFile:
        return Label(path.name)
    if record is None:
        return None
    check_version(record)
    label = Label(path.name, record["save_id"], record["rank"], record["world_size"], layout=record.get("layout"))
    facts = json.loads(record["piece"]["facts"]) if "piece" in record else {}
    return label._replace(node=facts.get("node", 0), nodes=facts.get("nodes", 1))
