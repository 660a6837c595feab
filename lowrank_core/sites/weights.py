"""The replica of a real site: the shared weights and the delta, to and from chunks. Each rank works on its own."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lowrank_core.devices import make_current, stream_api
from lowrank_core.engine.parts import Parts
from lowrank_core.method.outliers import LARGEST_NORM
from lowrank_core.planning.payloads import Terms, turns_a_snapshot
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.spans import Span
from lowrank_core.strategies.local_steps.limits import DeltaLimits
from lowrank_core.strategies.local_steps.packing import Packing
from lowrank_core.strategies.local_steps.shared import SharedWeights

from .identity import pack_buffers
from .records import Commit, Offer, Slot, payload_of
from .replica import Share


class SiteWeights:
    """`Replica` says what the methods do."""

    def __init__(self, plan: SyncPlan, parts: Parts, shared: SharedWeights, limits: DeltaLimits) -> None:
        self._plan, self._layout, self._shared, self._limits = plan, parts.layout, shared, limits
        self.parts, self._like = len(plan.parts), parts.workspace.zeros(0)
        self._payload = functools.lru_cache(4 * self.parts + 64)(
            functools.partial(payload_of, plan.parts, self._like.dtype)
        )
        average_bytes = sum(self._payload(Slot(True, 0), part).size for part in range(self.parts))
        self.syncs_an_average = average_bytes / max(1, plan.fixed_bytes)
        self._snapshot_bytes = sum(self._payload(None, part).size for part in range(self.parts)) / self.parts
        self.tokens = [0.0] * self.parts
        """Those that each part's delta has come from."""
        self._tokens_offered: dict[int, float] = {}
        self._ended: list[tuple[Commit, Sequence[int]]] = []

    def take_ended(self) -> list[tuple[Commit, Sequence[int]]]:
        """Return the commits that have decided this site's offers, each with the parts that it has dropped."""
        ended, self._ended = self._ended, []
        return ended

    def share(self, slot: Slot | None, part: int) -> Share:
        payload, topology = self._payload(slot, part), self._layout.topology
        own = payload.chunks_of_rank(topology.local_rank, topology.node_size)
        return Share(payload.chunks, own, payload.size // payload.chunks)

    def turns_a_snapshot(self, sites: int) -> int:
        return turns_a_snapshot(self._snapshot_bytes, self._plan.fixed_bytes, sites)

    async def encode_sum(self, slot: Slot, part: int, chunk: int, terms: Terms) -> bytes:
        payload, device = self._payload(slot, part), self._layout.device

        def work() -> bytes:
            make_current(device)
            with stream_api(device).stream(stream_api(device).Stream(device)):
                return payload.encode(payload.decode_sum(chunk, terms, self._like))

        return await asyncio.to_thread(work)

    def offer(self, slot: Slot) -> tuple[Offer, dict[int, dict[int, bytes]], bytes]:
        chunks, figures = {}, []
        for part in slot.parts(self.parts):
            norm, weights_norm, fingerprint = self._shared.measure(self._plan.parts[part])
            figures.append(torch.stack([norm, self._limits.limit(part, weights_norm), fingerprint]))
            chunks[part] = self._pack(slot, part, lambda section: self._shared.delta)
            self._tokens_offered[part] = self.tokens[part]
        by_part = torch.stack(figures).nan_to_num(2 * LARGEST_NORM).clamp_max(2 * LARGEST_NORM).cpu()
        for part, limit in zip(chunks, by_part[:, 1].tolist()):
            self._limits.sync_left(part)
            self._limits.sync_ended(part, limit)  # For as long as it is not known whether the offer counts.
        norm, limit, _ = torch.linalg.vector_norm(by_part, dim=0).tolist()
        key, buffers = pack_buffers(self._layout) if slot.is_average else ("", b"")
        tokens = sum(self.tokens[part] for part in chunks)
        return Offer(tokens, norm, limit, int(by_part[:, 2].sum()), buffers=key), chunks, buffers

    def land(self, slot: Slot, part: int, mean: Mapping[int, Terms] | None, sent: Mapping[int, Terms] | None) -> None:
        means, sents = (self._decode(slot, part, terms or {}) for terms in (mean, sent))
        packings = zip(self._packings(slot, part), means, sents)
        arrived = [each for packing, *shares in packings for each in packing.unpack(*shares)]
        self._shared.step(self._plan.parts[part], arrived, plain=slot.is_average or mean is None)

    def offer_ended(self, commit: Commit, offer: Offer, process: int) -> None:
        assert commit.slot is not None
        weight, is_outlier = dict(commit.weights).get(process), process in commit.outliers
        for part in commit.slot.parts(self.parts):
            if weight is not None:  # With a second hop, the site also takes on what it has rounded off the mean.
                self._limits.sync_ended(part, offer.norm + commit.has_second_hop * commit.norm / weight / 2)
                self.tokens[part] -= self._tokens_offered[part]
            elif is_outlier:
                self.drop_delta(part)
        self._ended.append((commit, commit.slot.parts(self.parts) if is_outlier else ()))

    def drop_delta(self, part: int) -> None:
        self._shared.drop_delta(self._plan.parts[part])
        self._limits.sync_ended(part, 0.0)
        self.tokens[part] = 0.0

    def read_snapshot(self, part: int) -> dict[int, bytes]:
        return self._pack(None, part, lambda section: functools.partial(self._shared.read, bool(section)))

    def write_snapshot(self, part: int, chunks: Mapping[int, bytes]) -> None:
        weights, momenta = self._decode(None, part, {index: [(each, 1.0)] for index, each in chunks.items()})
        for name, span, *values in self._packings(None, part)[0].unpack(weights, momenta):
            self._shared.replace(name, span, *values)

    def _packings(self, slot: Slot | None, part: int) -> list[Packing]:
        payload, ranks = self._payload(slot, part), self._layout.topology.node_size
        by_rank = [payload.chunks_of_rank(rank, ranks) for rank in range(ranks)]
        return [
            Packing(section.windows, self._layout, [payload.blocks_in(section, chunks) for chunks in by_rank])
            for section in payload.sections
        ]

    def _pack(
        self, slot: Slot | None, part: int, source: Callable[[int], Callable[[str, Span], Tensor]]
    ) -> dict[int, bytes]:
        """`source` gives, for the number of a section, the function that has this rank's values of a window."""
        payload, chunks = self._payload(slot, part), self.share(slot, part).own
        shares = [packing.pack(source(index)) for index, packing in enumerate(self._packings(slot, part))]
        pieces = [share.split(payload.lengths(each, chunks)) for share, each in zip(shares, payload.sections) if chunks]
        return {chunk: payload.encode([each[index] for each in pieces]) for index, chunk in enumerate(chunks)}

    def _decode(self, slot: Slot | None, part: int, terms: Mapping[int, Terms]) -> list[Tensor]:
        """Return this rank's share of each section."""
        payload = self._payload(slot, part)
        sums = [payload.decode_sum(chunk, terms.get(chunk, []), self._like) for chunk in self.share(slot, part).own]
        return [torch.cat([self._like, *(each[index] for each in sums)]) for index in range(len(payload.sections))]
