"""What the payloads between sites hold, and the mean of several. Nothing here depends on how a site is sharded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowrank_core.comm import codec
from lowrank_core.method.wild import usual_norm, wild_nodes
from lowrank_core.planning.syncs import Fragment, SyncPlan
from lowrank_core.spans import ceil_div

from .channel import Payload, Refused
from .log import Offer, Slot, Verdict

BLOCKS_AT_ONCE = 1 << 13


def as_tensor(payload: Payload) -> Tensor:
    """With no copy."""
    return torch.frombuffer(payload, dtype=torch.uint8) if len(payload) else torch.empty(0, dtype=torch.uint8)


class Payloads:
    """A sync's has the blocks of each envelope, those of fewer bits first. The state has each parameter's tensors."""

    def __init__(self, plan: SyncPlan, state_bytes: int) -> None:
        self._plan, self._whole_parts, self.state_bytes = plan, plan.whole_parts(), state_bytes
        self.parts = len(plan.parts)

    def part_index(self, slot: Slot) -> int:
        return slot.number if slot.is_last else (slot.number - 1) % self.parts

    def part(self, slot: Slot) -> tuple[list[Fragment], int]:
        """With its turn."""
        if type(slot.number) is not int or not (0 <= slot.number < self.parts if slot.is_last else slot.number > 0):
            raise Refused(f"a message for {slot}, which no run has")
        return (self._whole_parts[slot.number], 0) if slot.is_last else self._plan.part_after(slot.number)

    def blocks(self, slot: Slot) -> dict[int, int]:
        """By the bits of a number."""
        part, turn = self.part(slot)
        counts: dict[int, int] = {}
        for fragment in sorted(part, key=lambda fragment: fragment.bits):
            for window in fragment.windows(turn):
                counts[fragment.bits] = counts.get(fragment.bits, 0) + ceil_div(window.length, codec.BLOCK)
        return counts

    def size(self, slot: Slot) -> int:
        return sum(count * codec.block_bytes(bits) for bits, count in self.blocks(slot).items())

    def sections(self, slot: Slot, payload: Tensor) -> dict[int, Tensor]:
        """Views (blocks, bytes), by the bits of a number."""
        counts = self.blocks(slot)
        runs = payload.split([count * codec.block_bytes(bits) for bits, count in counts.items()]) if counts else ()
        return {bits: run.view(count, -1) for (bits, count), run in zip(counts.items(), runs)}

    def average(self, slot: Slot, offers: Sequence[Offer], usual_before: float) -> tuple[Verdict, Payload]:
        """Of the offers that are not wild, each weighted by its tokens."""
        norms = [offer.norm for offer in offers]
        wild = [offers[index] for index in wild_nodes(norms, usual_before)]
        sound = [offer for offer in offers if all(offer is not each for each in wild)]
        usual = usual_norm([offer.norm for offer in sound]) or usual_before
        verdict = Verdict(slot, [offer.id for offer in sound], [offer.id for offer in wild], usual)
        if len(sound) < 2:
            return verdict, sound[0].payload if sound else b""
        return verdict, self._mean(slot, sound)

    def _mean(self, slot: Slot, offers: Sequence[Offer]) -> Payload:
        tokens, mean = [max(offer.tokens, 1.0) for offer in offers], bytearray(self.size(slot))
        weights = torch.tensor(tokens, dtype=torch.float32).div_(sum(tokens))[:, None, None]
        theirs = [self.sections(slot, as_tensor(offer.payload)) for offer in offers]
        for bits, section in self.sections(slot, as_tensor(mean)).items():
            for place, *terms in zip(*(each.split(BLOCKS_AT_ONCE) for each in [section, *(t[bits] for t in theirs)])):
                deltas = codec.decode(torch.stack(terms), bits, torch.float32)
                place.copy_(codec.encode(deltas.mul_(weights).sum(0), bits))
        return mean
