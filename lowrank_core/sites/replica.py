"""What the protocol asks of a site's copy of the model. The protocol itself sees only bytes."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from lowrank_core.planning.payloads import Terms

from .records import Commit, Offer, Slot


class Share(NamedTuple):
    """How a part's payload is cut, and which of it this rank carries."""

    chunks: int
    own: range
    chunk_bytes: int


class Replica(Protocol):
    """A slot of `None` stands for a snapshot. The methods from `offer` on are collective in the site."""

    parts: int
    syncs_an_average: float
    """How many syncs' bytes an average of the whole model has."""

    def share(self, slot: Slot | None, part: int) -> Share: ...

    def turns_a_snapshot(self, sites: int) -> int: ...

    async def encode_sum(self, slot: Slot, part: int, chunk: int, terms: Terms) -> bytes: ...

    def offer(self, slot: Slot) -> tuple[Offer, dict[int, dict[int, bytes]], bytes]:
        """Return the manifest, this rank's chunks of each part's delta, and with an average the buffers."""

    def land(self, slot: Slot, part: int, mean: Mapping[int, Terms] | None, sent: Mapping[int, Terms] | None) -> None:
        """Step the shared weights by `mean`, and take `sent` out of the delta. Both have this rank's chunks."""

    def offer_ended(self, commit: Commit, offer: Offer, process: int) -> None:
        """The commit has decided the slot of this site's offer, with or without it."""

    def drop_delta(self, part: int) -> None: ...

    def read_snapshot(self, part: int) -> dict[int, bytes]: ...

    def write_snapshot(self, part: int, chunks: Mapping[int, bytes]) -> None:
        """Replace a part's shared weights, and keep its delta."""
