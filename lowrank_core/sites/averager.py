"""The hub's arithmetic: it turns the sites' offers for one sync into the payload of an entry."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lowrank_core.codecs import levels
from lowrank_core.method.outliers import find_outliers
from lowrank_core.spans import Span

from .channel import Payload
from .log import Entry, Offer, Slot, Verdict
from .payloads import Payloads, as_tensor

BLOCKS_AT_ONCE = 1 << 13


class Averager:
    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads
        self._residuals: dict[tuple[str, Span], Tensor] = {}
        """Error feedback: for each fragment, in blocks, what rounding has taken off its means so far."""

    def average(self, slot: Slot, offers: Sequence[Offer], log: Sequence[Entry]) -> tuple[Verdict, Payload]:
        """Return the mean of the offers that are no outliers, each weighted by its tokens.

        Offers may come too late for a last average that is in `log`. The payload then turns the mean that has landed
        into the one that would have, had they been in time.
        """
        outliers = find_outliers([offer.norm for offer in offers], [offer.limit for offer in offers])
        sound = [offer for index, offer in enumerate(offers) if index not in outliers]
        missed = self._missed_average(slot, sound, log)
        tokens = [max(offer.tokens, 1.0) for offer in sound]
        corrects = missed[0].head.entries if missed else None
        ids = [offer.id for offer in sound], [offers[index].id for index in outliers]
        verdict = Verdict(slot, *ids, sum(tokens), corrects)
        if not sound:
            return verdict, b""
        if len(sound) == 1 and not missed and not self._residuals:
            return verdict, sound[0].payload
        all_tokens = sum(tokens) + sum(entry.verdict.tokens for entry in missed)
        terms = [(offer.payload, count / all_tokens) for offer, count in zip(sound, tokens)]
        terms += [(entry.payload, -sum(tokens) / all_tokens) for entry in missed]
        return verdict, self._weighted_sum(slot, terms)

    def _missed_average(self, slot: Slot, offers: Sequence[Offer], log: Sequence[Entry]) -> list[Entry]:
        """Return the entries of this part's last average, if it landed while these deltas were already under way."""
        if not slot.is_last or not offers:
            return []
        landed = [e for e in log if e.verdict.accepted and self._payloads.part_index(e.verdict.slot) == slot.number]
        if not landed or not landed[-1].verdict.slot.is_last:
            return []
        first = landed[-1].verdict.corrects or landed[-1].head.entries
        if first < landed[0].head.entries or any(offer.since >= first for offer in offers):
            return []
        return [entry for entry in landed if entry.head.entries >= first]

    def _weighted_sum(self, slot: Slot, terms: Sequence[tuple[Payload, float]]) -> Payload:
        result = bytearray(self._payloads.size(slot))
        payloads = [as_tensor(payload) for payload, _ in terms]
        weights = torch.tensor([weight for _, weight in terms], dtype=torch.float32)[:, None, None]
        for bits, place, residual in self._runs(slot):
            encoded = torch.stack([place.of(payload) for payload in payloads]).unflatten(1, (len(residual), -1))
            residual += levels.decode(encoded, bits, torch.float32).mul_(weights).sum(0)
            rounded = levels.encode(residual, bits)
            place.of(as_tensor(result)).copy_(rounded.flatten())
            residual -= levels.decode(rounded, bits, torch.float32)
        return result

    def _runs(self, slot: Slot) -> Iterator[tuple[int, Span, Tensor]]:
        """Go through a payload: the bits of some blocks, their bytes in it, and their residual."""
        place = Span(0, 0)
        for fragment, blocks in self._payloads.windows(slot):
            key = fragment.name, fragment.span
            if key not in self._residuals:
                self._residuals[key] = torch.zeros(fragment.blocks, levels.BLOCK, dtype=torch.float32)
            for run in blocks.blocks(BLOCKS_AT_ONCE):
                place = Span(place.stop, place.stop + run.length * levels.block_bytes(fragment.bits))
                yield fragment.bits, place, self._residuals[key][run.slice]
