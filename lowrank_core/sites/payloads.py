"""What the payloads between sites hold. Nothing here depends on how a site is sharded."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lowrank_core.codecs import levels
from lowrank_core.planning.syncs import Fragment, SyncPlan
from lowrank_core.spans import Span

from .channel import Payload, Refused
from .log import Slot


def as_tensor(payload: Payload) -> Tensor:
    """With no copy."""
    return torch.frombuffer(payload, dtype=torch.uint8) if len(payload) else torch.empty(0, dtype=torch.uint8)


class Payloads:
    """A sync's has the blocks of each packing, those of fewer bits first. The state has each parameter's tensors."""

    def __init__(self, plan: SyncPlan, state_bytes: int) -> None:
        self._plan, self._whole_parts, self.state_bytes = plan, plan.whole_parts(), state_bytes
        self.parts = len(plan.parts)

    def part_index(self, slot: Slot) -> int:
        return slot.number if slot.is_last else self._plan.index_after(slot.number)

    def part(self, slot: Slot) -> tuple[list[Fragment], int]:
        """With its turn."""
        if type(slot.number) is not int or not (0 <= slot.number < self.parts if slot.is_last else slot.number > 0):
            raise Refused(f"a message for {slot}, which no run has")
        return (self._whole_parts[slot.number], 0) if slot.is_last else self._plan.part_after(slot.number)

    def windows(self, slot: Slot) -> Iterator[tuple[Fragment, Span]]:
        """Go through a sync's payload: each window's fragment, and which of that fragment's blocks it has."""
        part, turn = self.part(slot)
        for fragment in sorted(part, key=lambda fragment: fragment.bits):
            for window in fragment.windows(turn):
                yield fragment, window.within(fragment.span).rows(levels.BLOCK)

    def size(self, slot: Slot) -> int:
        return sum(blocks.length * levels.block_bytes(fragment.bits) for fragment, blocks in self.windows(slot))
