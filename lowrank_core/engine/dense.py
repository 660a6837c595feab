"""A batch of parameters of one shape that stay dense (norms, biases, thin matrices): plain AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method import refresh as method

from .node_state import NodeState


class DenseBatch:
    def __init__(self, shards: Sequence[Shard], layout: Layout) -> None:
        self.shards = shards
        self._like = torch.empty(0, device=layout.device, dtype=layout.dtype)
        self._shape = (len(shards), shards[0].info.numel)
        zeros = self._like.new_zeros(self._shape)
        self.state = NodeState({"first_moment": zeros, "second_moment": zeros}, layout.topology.fast)

    def gradients(self) -> Tensor:
        """(count, numel), with zeros where other ranks of the node hold the gradient."""
        shares = self._like.new_zeros(self._shape)
        for shard, share in zip(self.shards, shares):
            if (gradient := shard.gradient()) is not None:
                shard.gradient_span.of(share).copy_(gradient)
        return shares

    def apply(self, gradients: Tensor, step: int, group: Mapping[str, Any]) -> None:
        state, lr = self.state.gather(), float(group["lr"])
        directions = method.update(
            gradients, state["first_moment"], state["second_moment"], step, group["betas"], group["eps"], ahead=False
        )
        for shard, direction in zip(self.shards, directions):
            master = shard.master(device=self._like.device).mul_(1 - lr * group["weight_decay"])
            shard.store(master.sub_(shard.weight_span.of(direction), alpha=lr))
        self.state.keep(state)
