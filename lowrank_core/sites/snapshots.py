"""Snapshots of the shared weights, from which sites join, and the deletion of what they replace.

Each part of the model has snapshots of its own, at other commits than the other parts'. So a host holds only its ranks'
share of one part, and the sites share the uploads. Commits are never deleted: a site that wakes from a long pause could
create one again, and fork the run.
"""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta

import msgspec

from .ranks import Ranks
from .records import Commit, Word, commit_key, read_commit
from .replica import Replica
from .store import Store

PIN_LASTS = timedelta(minutes=10)


class Writer:
    """It writes the snapshots that fall to this site, one at a time and in the background."""

    def __init__(self, ranks: Ranks, replica: Replica) -> None:
        self._store, self._ranks, self._replica = ranks.store, ranks, replica
        self._owed: dict[int, None] = {}
        self._uploading: tuple[int, int] | None = None
        self._job: Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._job is None or self._job.done()

    def note_sync(self, commit: Commit, part: int, process: int) -> None:
        """The parts' snapshots are spread evenly over the time between two of one part, and over the sites."""
        parts, sites = self._replica.parts, len(commit.weights)
        turns = self._replica.turns_a_snapshot(sites)
        rounds, rest = divmod((commit.step - 1) // parts + 1 + part * turns // parts, turns)
        if (
            commit.slot
            and not commit.slot.is_average
            and not rest
            and commit.weights[(rounds + part) % sites][0] == process
        ):
            self._owed[part] = None

    def go_on(self, as_of: Sequence[int]) -> None:
        """Collective, once all ranks are idle."""
        if self._uploading is not None:
            self._job = self._ranks.start(complete(self._store, *self._uploading)) if self._ranks.is_first else None
            self._uploading = None
        elif self._owed:
            part = next(iter(self._owed))
            del self._owed[part]
            self._uploading = part, as_of[part]
            self._job = self._ranks.start(
                write_chunks(self._store, part, as_of[part], self._replica.read_snapshot(part))
            )


def snapshot_key(part: int, commit: int, chunk: int | str = "manifest") -> str:
    return f"snapshots/{part}/{commit}-{chunk}"


async def write_chunks(store: Store, part: int, commit: int, chunks: Mapping[int, bytes]) -> None:
    await asyncio.gather(*(store.write(snapshot_key(part, commit, index), each) for index, each in chunks.items()))


async def read_chunks(store: Store, part: int, commit: int, indices: range, size: int) -> dict[int, bytes]:
    chunks = await asyncio.gather(*(store.require(snapshot_key(part, commit, index), size) for index in indices))
    return dict(zip(indices, chunks))


async def newest(store: Store, part: int) -> int:
    """Return the commit of a part's last whole snapshot."""
    return max(_whole(await store.list(f"snapshots/{part}")), default=0)


async def complete(store: Store, part: int, commit: int) -> None:
    """Call it once all ranks have written their chunks. It keeps two snapshots, and any that a site has pinned."""
    await store.write(snapshot_key(part, commit), b"")
    snapshots, words = await store.list(f"snapshots/{part}"), await store.list("words")
    whole = _whole(snapshots)
    if len(whole) < 2:
        return
    oldest, now = whole[-2], max(snapshots.values())
    for key in (key for key, written in words.items() if now - written < PIN_LASTS):
        pin = msgspec.json.decode(await store.require(key), type=Word).pin
        if pin is not None:
            oldest = min(oldest, max((each for each in whole if each <= pin), default=0))
    last = read_commit(await store.require(commit_key(oldest)))

    def is_replaced(key: str) -> bool:
        kind, number, *_ = _fields(key)
        return int(number) < last.averages if kind == "average" else int(number) <= last.step

    await store.delete(*(snapshot_key(part, each) for each in whole if each < oldest))
    await store.delete(*(key for key in snapshots if int(_fields(key)[0]) < oldest))
    await store.delete(*filter(is_replaced, await store.list(f"offers/{part}")))


def _fields(key: str) -> list[str]:
    return key.rpartition("/")[2].split("-")


def _whole(keys: Mapping[str, object]) -> list[int]:
    return sorted(int(_fields(key)[0]) for key in keys if key.endswith("-manifest"))
