"""What a site's steps cost at its store, by arithmetic. Clouds bill downloads and requests."""

from typing import NamedTuple

import torch

from .payloads import MOST_SITES_IN_ONE_HOP, Payload, turns_a_snapshot
from .syncs import SyncPlan

REQUESTS_IN_A_ROW = 8
"""From an offer's first chunk to the others' chunks, with the polls that come just too early."""
POLLS = 5
"""About how often, in a step, a rank asks for the next commit, and the deciding site for each offer."""
RECORD_BYTES = 300
"""About what a commit has for each site. Every rank reads it."""


class Traffic(NamedTuple):
    downloaded: float
    uploaded: float
    reads: float
    writes: float

    def times(self, factor: float) -> "Traffic":
        return Traffic(*(factor * each for each in self))

    def __str__(self) -> str:
        return (
            f"{self.downloaded / 1e9:.3g} GB of downloads, {self.uploaded / 1e9:.3g} GB of uploads, "
            f"{_rounded(self.reads)} reads and {_rounded(self.writes)} writes"
        )


def store_traffic(plan: SyncPlan, sites: int, ranks: int) -> Traffic:
    """Return one site's traffic for an average step of the run."""
    sync, snapshot = plan.fixed_bytes, snapshot_bytes(plan) / len(plan.parts)
    part = max(plan.parts, key=len)
    chunks, snapshot_chunks = Payload.of_sync(part, 0).chunks, Payload.of_snapshot(part, torch.float32).chunks
    has_second_hop = sites > MOST_SITES_IN_ONE_HOP
    downloads, uploads = (2 * (sites - 1) / sites, 1 + 1 / sites) if has_second_hop else (sites - 1, 1)
    snapshots = 1 / turns_a_snapshot(snapshot, sync, sites) / sites
    polls = POLLS * (ranks + (sites - 1) / sites) + has_second_hop * chunks + 2 * chunks * (ranks - 1) / ranks
    return Traffic(
        downloaded=downloads * sync + ranks * sites * RECORD_BYTES,
        uploaded=uploads * sync + snapshots * snapshot,
        reads=downloads * chunks + polls,
        writes=uploads * chunks + 1 + 1 / sites + snapshots * (snapshot_chunks + 4),
    )


def snapshot_bytes(plan: SyncPlan) -> int:
    return sum(Payload.of_snapshot(part, torch.float32).size for part in plan.parts)


def stored_bytes(plan: SyncPlan, sites: int) -> float:
    """Return the most that the store holds: three snapshots while one is written, and the offers since the first."""
    snapshot, sync = snapshot_bytes(plan), plan.fixed_bytes * len(plan.parts)
    offers = sites + (sites > MOST_SITES_IN_ONE_HOP)
    return 3 * snapshot + 2 * turns_a_snapshot(snapshot, sync, sites) * offers * sync


def _rounded(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
