"""Follows the run's commits, and downloads what each needs. Every rank does so by itself, for its own chunks."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from lowrank_core.errors import LowRankError

from .pace import Pace
from .records import Commit, commit_key, read_commit
from .store import Store

MOST_AT_ONCE = 16


@dataclass
class Landing:
    """One part of a commit. A commit that has nothing for this site has one landing, with no part."""

    commit: Commit
    part: int | None
    is_needed: bool
    """It is False if a snapshot has brought the part further already."""
    is_last: bool
    download: "asyncio.Task[Any] | None" = None

    @property
    def has_arrived(self) -> bool:
        return not self.is_needed or (self.download is not None and self.download.done())

    @property
    def error(self) -> BaseException | None:
        """Ask only once it has arrived."""
        return self.download.exception() if self.download else None


Fetch = Callable[[Commit, int], Coroutine[Any, Any, Any]]


class Log:
    """`follow` runs in the background. The training thread takes `landings` from the left."""

    def __init__(self, store: Store, pace: Pace, start: Commit, as_of: Sequence[int], fetch: Fetch) -> None:
        """`as_of` has, for each part, the last commit that it has in it."""
        self._store, self._pace, self._as_of, self._fetch = store, pace, tuple(as_of), fetch
        self.head = start
        self.commits = {start.number: start}
        """Those from the last that has landed on."""
        self.landings: deque[Landing] = deque()
        self.is_behind = True
        """Whether there may be many commits after `head`."""
        self.prefetch = MOST_AT_ONCE // 2
        self._downloads: set[asyncio.Task[Any]] = set()

    async def follow(self) -> None:
        """It reads only so far ahead of the training thread, so an idle site neither grows nor pays for requests."""
        count = 1
        try:
            while True:
                self._start_downloads()
                if len(self.commits) > 2 * len(self._as_of) + 2 * MOST_AT_ONCE:
                    self.is_behind = True
                    await self._pace.pause()
                    continue
                numbers = range(self.head.number + 1, self.head.number + 1 + count)
                found = await asyncio.gather(*(self._store.read(commit_key(number)) for number in numbers))
                commits = [read_commit(each) for each in takewhile(bool, found) if each]
                for commit in commits:
                    self.add(commit)
                if len(commits) == count:
                    count = min(2 * count, MOST_AT_ONCE)
                    continue
                count, self.is_behind = max(1, len(commits)), False
                await self._pace.pause()
        finally:
            for download in self._downloads:
                download.cancel()

    def add(self, commit: Commit) -> None:
        if commit.number != self.head.number + 1:
            return
        if commit.previous != self.head.digest:
            raise LowRankError(
                f"Commit {commit.number} of the store {self._store.name} does not follow the one before it. Commits "
                "have been deleted or replaced there. Found a run in another store, from a checkpoint."
            )
        self.commits[commit.number] = commit
        self.head = commit
        parts: Sequence[int | None] = commit.slot.parts(len(self._as_of)) if commit.slot else [None]
        for part in parts:
            is_needed = part is not None and bool(commit.weights) and commit.number > self._as_of[part]
            self.landings.append(Landing(commit, part, is_needed, part == parts[-1]))
        self._start_downloads()

    def _start_downloads(self) -> None:
        for landing in islice((each for each in list(self.landings) if each.is_needed), self.prefetch):
            if landing.download is None and landing.part is not None:
                landing.download = asyncio.create_task(self._fetch(landing.commit, landing.part))
                self._downloads.add(landing.download)
                landing.download.add_done_callback(self._forget)

    def _forget(self, download: "asyncio.Task[Any]") -> None:
        self._downloads.discard(download)
        if not download.cancelled():
            download.exception()  # The training thread may never ask, and asyncio would then print it.


async def find_head(store: Store) -> Commit:
    """Commits are numbered without gaps, so a search finds the last with no listing."""
    present, absent = 0, 1
    while await store.has(commit_key(absent)):
        present, absent = absent, 2 * absent
    while absent - present > 1:
        middle = (present + absent) // 2
        present, absent = (middle, absent) if await store.has(commit_key(middle)) else (present, middle)
    return read_commit(await store.require(commit_key(present)))
