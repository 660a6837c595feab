"""Moves a rank's chunks of offers to the store, and those of a commit's mean back."""

import asyncio
from typing import NamedTuple

import msgspec

from lowrank_core.planning.payloads import Terms

from .ranks import Ranks
from .records import Commit, Offer, Slot
from .replica import Replica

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
    def __init__(self, ranks: Ranks, replica: Replica) -> None:
        self._store, self._pace, self._is_first, self._replica = ranks.store, ranks.pace, ranks.is_first, replica
        self.process = 0
        self.open: dict[Slot, OwnOffer] = {}
        """The site's offers whose slots it has not yet seen decided."""

    async def send(self, slot: Slot, offer: OwnOffer, buffers: bytes) -> bool:
        """Upload this rank's chunks. The first rank adds the manifest once all are there, and then returns True."""
        began, uploads, others = self._pace.clock(), [], []
        for part, chunks in offer.chunks.items():
            keys = [slot.key(part, self.process, index) for index in range(self._replica.share(slot, part).chunks)]
            uploads += [self._store.write(keys[index], chunk) for index, chunk in chunks.items()]
            others += [key for index, key in enumerate(keys) if index not in chunks]
        await asyncio.gather(*uploads)
        if not slot.is_average:
            self._pace.uploads.append(self._pace.clock() - began)
        while self._is_first and slot in self.open:
            found = await asyncio.gather(*map(self._store.has, others))
            others = [key for key, is_there in zip(others, found) if not is_there]
            if others:
                await self._pace.pause()
                continue
            if buffers:
                await self._store.write(offer.manifest.buffers, buffers)
            await self._store.write(slot.key(min(offer.chunks), self.process), msgspec.json.encode(offer.manifest))
            return True
        return False

    async def fetch(self, commit: Commit, part: int) -> dict[int, Arrival]:
        assert commit.slot is not None
        began, indices = self._pace.clock(), self._replica.share(commit.slot, part).own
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
            if (mean := await self._store.read(key, self._replica.share(slot, part).chunk_bytes)) is not None:
                return Arrival([(mean, 1.0)], [])
            if is_last_try:
                break
            await asyncio.sleep(max(self._pace.poll_seconds(), averager.report.transfer / 8))
        offers = await self._offers(commit, slot, part, index)
        mean = await self._store.create(key, await self._replica.encode_sum(slot, part, index, offers))
        return Arrival([(mean, 1.0)], [*offers, (mean, -1.0)] if is_mine else [])

    async def _offers(self, commit: Commit, slot: Slot, part: int, index: int) -> Terms:
        own = offer.chunks.get(part, {}) if (offer := self.open.get(slot)) else {}

        async def term(process: int, weight: float) -> tuple[bytes, float]:
            if process == self.process and index in own:
                return own[index], weight
            key = slot.key(part, process, index)
            return await self._store.require(key, self._replica.share(slot, part).chunk_bytes), weight

        return await asyncio.gather(*(term(*each) for each in commit.weights))
