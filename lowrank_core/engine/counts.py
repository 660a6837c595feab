"""How many updates each parameter has had. A step that finds no gradient for a parameter is no update of it."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from lowrank_core.devices import upload
from lowrank_core.layout.shard import Shard
from lowrank_core.method.adam import Step


class UpdateCounts:
    def __init__(self, shards: Sequence[Shard], device: torch.device) -> None:
        self._device = device
        self._counts = np.zeros(len(shards), np.float32)
        self.values = torch.from_numpy(self._counts)
        self.views = dict(zip(shards, self.values.unbind()))
        """Scripts find these as `step` in the optimizer's state, and may change them."""
        self._in_this_step: dict[Shard, int] = {}

    def advance(self, unused: Collection[Shard]) -> None:
        """Count the step that is being applied."""
        self._in_this_step = {shard: int(count) + 1 for shard, count in zip(self.views, self._counts)}
        self._counts += [shard not in unused for shard in self.views]

    def of(self, shards: Sequence[Shard], lengths: Sequence[int] | None = None) -> Step:
        """Return the step for a stack of these parameters; or with `lengths`, for their elements end to end."""
        counts = [self._in_this_step[shard] for shard in shards]
        if len(set(counts)) <= 1:
            return max(counts, default=1)
        steps: Tensor = upload(counts, torch.float64, self._device)
        if lengths is None:
            return steps
        return steps.repeat_interleave(upload(lengths, torch.int64, self._device), output_size=sum(lengths))
