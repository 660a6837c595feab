"""Moves a rank's chunks of offers to the store, and those of a commit's mean back."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from lowrank_core.planning.payloads import Terms

from .pace import Pace
from .records import Commit, Offer, Slot
from .replica import Replica
from .store import Store

AVERAGERS_PATIENCE = 0.6
"""A missing mean holds all sites up, so it is replaced before any of them would be given up for that."""


class OwnOffer(NamedTuple):
    manifest: Offer
    chunks: dict[int, dict[int, bytes]]
    """This rank's, for each part that has not landed yet."""


class Arrival(NamedTuple):
    mean: Terms
    rounded_off: Terms
    """What this site has rounded off the mean, if it has averaged the chunk for all."""


class Transfers:
    def __init__(self, store: Store, pace: Pace, replica: Replica, own: Mapping[Slot, OwnOffer]) -> None:
        self._store, self._pace, self._replica, self._own = store, pace, replica, own
        self.process = 0

    async def send(self, slot: Slot, chunks: Mapping[int, Mapping[int, bytes]]) -> None:
        began = self._pace.clock()
        keyed = {slot.key(part, self.process, index): each for part in chunks for index, each in chunks[part].items()}
        await asyncio.gather(*(self._store.write(key, content) for key, content in keyed.items()))
        if not slot.is_average:
            self._pace.uploads.append(self._pace.clock() - began)

    async def wait_for_other_ranks(self, slot: Slot, parts: range) -> bool:
        """Return whether the site's whole offer is in the store, while its slot is still open."""
        replica, keys = self._replica, []
        for part in parts:
            others = set(range(replica.chunk_count(slot, part))).difference(replica.own_chunks(slot, part))
            keys += [slot.key(part, self.process, index) for index in sorted(others)]
        while slot in self._own:
            found = await asyncio.gather(*map(self._store.has, keys))
            keys = [key for key, is_there in zip(keys, found) if not is_there]
            if not keys:
                return True
            await self._pace.pause()
        return False

    async def fetch(self, commit: Commit, part: int) -> dict[int, Arrival]:
        assert commit.slot is not None
        began, indices = self._pace.clock(), self._replica.own_chunks(commit.slot, part)
        arrivals = await asyncio.gather(*(self._fetch_chunk(commit, commit.slot, part, index) for index in indices))
        if not commit.slot.is_average:
            self._pace.downloads.append(self._pace.clock() - began)
        return dict(zip(indices, arrivals))

    async def _fetch_chunk(self, commit: Commit, slot: Slot, part: int, index: int) -> Arrival:
        """Among many sites, one averages each chunk and the others download that. Any of them can stand in for it."""
        if not commit.has_second_hop:
            return Arrival(await self._offers(commit, slot, part, index), [])
        key, is_mine = slot.key(part, "mean", index), commit.averager(index) == self.process
        averager = next(member for member in commit.members if member.process == commit.averager(index))
        syncs = self._replica.syncs_an_average if slot.is_average else 1.0
        deadline = self._pace.clock() + AVERAGERS_PATIENCE * self._pace.patience(averager, syncs)
        while not is_mine:
            is_last_try = self._pace.clock() > deadline
            if (mean := await self._store.read(key, self._replica.chunk_bytes(slot, part))) is not None:
                return Arrival([(mean, 1.0)], [])
            if is_last_try:
                break
            await asyncio.sleep(max(self._pace.poll_seconds(), averager.report.transfer / 8))
        offers = await self._offers(commit, slot, part, index)
        mean = await self._store.create(key, await self._replica.encode_sum(slot, part, index, offers))
        return Arrival([(mean, 1.0)], [*offers, (mean, -1.0)] if is_mine else [])

    async def _offers(self, commit: Commit, slot: Slot, part: int, index: int) -> Terms:
        own = self._own[slot].chunks.get(part, {}) if slot in self._own else {}

        async def term(process: int, weight: float) -> tuple[bytes, float]:
            if process == self.process and index in own:
                return own[index], weight
            key = slot.key(part, process, index)
            return await self._store.require(key, self._replica.chunk_bytes(slot, part)), weight

        return await asyncio.gather(*(term(*each) for each in commit.weights))
