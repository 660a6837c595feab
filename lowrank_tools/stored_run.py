"""Reads a run of sites from its store, with no model and no GPU. It writes nothing there."""

import argparse
import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lowrank_core import LowRankError
from lowrank_core.codecs.codec import BLOCK
from lowrank_core.method.outer import outer_step
from lowrank_core.planning.payloads import Payload, Terms
from lowrank_core.settings import read_settings
from lowrank_core.sites import snapshots
from lowrank_core.sites.identity import Run, read_run
from lowrank_core.sites.log import find_head
from lowrank_core.sites.records import Commit, commit_key, payload_of, read_commit
from lowrank_core.sites.sealing import read_secret
from lowrank_core.sites.store import Store, connect
from lowrank_core.spans import Span, round_up

AT_ONCE = 8


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="the sites' 'store' setting: a URL or a folder")


async def open_run(url: str) -> tuple[Store, Run]:
    read_settings({"store": url, "site": "a reader"})
    if "://" not in url and not Path(url).expanduser().is_dir():
        raise LowRankError(f"{url} is no folder. Give the sites' 'store' setting.")
    store = Store(connect(url), url, read_secret())
    run = await read_run(store)
    if run is None:
        raise LowRankError(
            f"{url} holds no run yet. Check the name, or wait until the founder has uploaded its weights."
        )
    return store, run


class StoredWeights:
    """The shared weights at one commit. It holds one part of the model at a time, with its outer momentum."""

    def __init__(self, store: Store, run: Run, snapshots_at: Sequence[int], commits: Sequence[Commit]) -> None:
        self._store, self._run, self._snapshots_at, self._commits = store, run, snapshots_at, commits
        self.head, self._parts = commits[-1], run.fragments()
        self._like = torch.empty(0, dtype=getattr(torch, run.dtype), device="cpu")

    @classmethod
    async def at_head(cls, store: Store, run: Run) -> "StoredWeights":
        snapshots_at = await asyncio.gather(*(snapshots.newest(store, part) for part in range(len(run.parts))))
        commits = []
        for numbers in Span(min(snapshots_at), (await find_head(store)).number + 1).blocks(4 * AT_ONCE):
            commits += await asyncio.gather(*(store.require(commit_key(number)) for number in range(*numbers)))
        return cls(store, run, snapshots_at, [read_commit(each) for each in commits])

    async def tensors(self) -> AsyncIterator[tuple[str, Tensor]]:
        """Parts follow the order of the parameters, so each is whole soon after it was begun."""
        begun: dict[str, Tensor] = {}
        for part, fragments in enumerate(self._parts):
            for fragment, values in zip(fragments, await self._read_part(part)):
                shape = self._run.shapes[fragment.name]
                if fragment.name not in begun:
                    begun[fragment.name] = self._like.new_empty(shape)
                fragment.span.of(begun[fragment.name].view(-1)).copy_(values)
                if fragment.span.stop == math.prod(shape):
                    yield fragment.name, begun.pop(fragment.name)

    async def _read_part(self, part: int) -> list[Tensor]:
        payload, start = payload_of(self._parts, self._like.dtype, None, part), self._snapshots_at[part]
        size = payload.size // payload.chunks
        chunks = await snapshots.read_chunks(self._store, part, start, range(payload.chunks), size)
        weights, momenta = self._windows(payload, [[(each, 1.0)] for each in chunks.values()])
        momenta = momenta if self._like.dtype == torch.float64 else [each.bfloat16() for each in momenta]
        later = [each for each in self._commits if each.number > start and each.weights]
        later = [each for each in later if each.slot and part in each.slot.parts(len(self._parts))]
        for some in Span(0, len(later)).blocks(AT_ONCE):
            means = await asyncio.gather(*(self._read_mean(commit, part) for commit in later[some.slice]))
            for commit, terms in zip(later[some.slice], means):
                self._land(commit, part, terms, weights, momenta)
        return weights

    async def _read_mean(self, commit: Commit, part: int) -> list[Terms]:
        assert commit.slot is not None
        slot, payload = commit.slot, payload_of(self._parts, self._like.dtype, commit.slot, part)
        size = payload.size // payload.chunks

        async def terms_of(chunk: int) -> Terms:
            if commit.has_second_hop and (mean := await self._store.read(slot.key(part, "mean", chunk), size)):
                return [(mean, 1.0)]
            keys = [slot.key(part, process, chunk) for process, _ in commit.weights]
            offers = await asyncio.gather(*(self._store.require(key, size) for key in keys))
            terms = [(offer, weight) for offer, (_, weight) in zip(offers, commit.weights)]
            if commit.has_second_hop:
                return [(payload.encode(payload.decode_sum(chunk, terms, self._like)), 1.0)]
            return terms

        return await asyncio.gather(*map(terms_of, range(payload.chunks)))

    def _land(
        self, commit: Commit, part: int, terms: list[Terms], weights: list[Tensor], momenta: list[Tensor]
    ) -> None:
        assert commit.slot is not None
        payload, fragments = payload_of(self._parts, self._like.dtype, commit.slot, part), self._parts[part]
        means = {fragment.name: (fragment.span, self._like.new_zeros(fragment.span.length)) for fragment in fragments}
        for section, windows in zip(payload.sections, self._windows(payload, terms)):
            for (name, window), values in zip(section.windows, windows):
                span, mean = means[name]
                window.within(span).of(mean).copy_(values)
        for weight, momentum, (_, mean) in zip(weights, momenta, means.values()):
            weight.sub_(mean if commit.slot.is_average else outer_step(mean, momentum, *self._run.outer))

    def _windows(self, payload: Payload, by_chunk: Sequence[Terms]) -> list[list[Tensor]]:
        """Return the numbers of each window of each section."""
        sums = [payload.decode_sum(chunk, terms, self._like) for chunk, terms in enumerate(by_chunk)]
        result = []
        for section, pieces in zip(payload.sections, zip(*sums)):
            padded = torch.cat(pieces).split([round_up(span.length, BLOCK) for _, span in section.windows])
            result.append([values[: span.length] for values, (_, span) in zip(padded, section.windows)])
        return result
