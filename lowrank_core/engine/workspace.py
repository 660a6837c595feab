"""Where, and at which precision, a step is computed."""

from contextlib import AbstractContextManager

import torch

from lowrank_core import devices
from lowrank_core.layout.shard import Layout

from .offload import Offload

MOST_ROUNDED_BITS = 8
"""A wire of this many bits rounds far more than tensor cores do."""


class Workspace:
    def __init__(self, layout: Layout, wire_bits: int, offload: bool) -> None:
        self.device, self.dtype, self.node = layout.device, layout.dtype, layout.topology.fast
        self.tactics = devices.tactics_for(layout.device)
        self.offload = Offload(layout.device, offload)
        self.rounds = wire_bits <= MOST_ROUNDED_BITS
        self.tensor_cores = self.tactics.cheap_matmuls and self.rounds
        stays_bf16 = self.tensor_cores and layout.gradient_dtype == torch.bfloat16
        self.gradient_dtype = torch.bfloat16 if stays_bf16 else self.dtype
        """What gradients are projected in. Their sums and all state have `dtype`."""

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def arithmetic(self, exact: bool = False) -> AbstractContextManager[None]:
        return devices.optimizer_arithmetic(self.device, tf32=self.tensor_cores and not exact)
