"""The prototype as a contestant: it shares out the budget, and steps stacks and vectors."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowrank_core.method.norm_sketch import bucket_count
from lowrank_core.planning.budget import DEFAULT_BITS_PER_PARAMETER, NORM_BITS

from ..clipped_nodes import ClippedNodes
from ..contestant import Run
from ..wire import average, wire_bytes
from ..workload import Groups
from .constants import Constants
from .stack import Stack

VECTOR_BITS = 4
SHORTEST_SIDE = 32
"""A thinner matrix is treated as a vector."""
MARGIN = 0.975
"""The rest of the budget pays for the first steps."""
EMBEDDINGS = 1
"""The index of their group."""


class Kind(NamedTuple):
    """What the matrices of a stack have in common. Each expert is a matrix of its own."""

    group: int
    rows: int
    columns: int

    @property
    def is_table(self) -> bool:
        return self.group == EMBEDDINGS and self.rows > self.columns


class Eigen(ClippedNodes):
    """It pays for lowrank's sketch of the norm, but is told the exact one."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        self.constants = Constants(**json.loads(run.settings))
        self.members: dict[Kind, list[Tensor]] = {}
        self.vector_residuals: dict[Tensor, Tensor] = {}
        for index, group in enumerate(groups):
            for param in group["params"]:
                if param.ndim > 1 and min(param.shape[-2:]) >= SHORTEST_SIDE:
                    self.members.setdefault(Kind(index, *param.shape[-2:]), []).append(param)
                else:
                    self.vector_residuals[param] = param.new_zeros(run.nodes, param.numel())
        super().__init__(model, groups, run)

        numel = sum(param.numel() for param in model.parameters())
        self.fixed_bytes = wire_bytes(bucket_count(numel), NORM_BITS)
        self.fixed_bytes += sum(wire_bytes(param.numel(), VECTOR_BITS) for param in self.vector_residuals)
        self.stacks = self._share_out(MARGIN * (run.bits or DEFAULT_BITS_PER_PARAMETER) * numel - 8 * self.fixed_bytes)

    def make_optimizers(self, groups: Groups) -> list[Any]:
        """AdamW holds all groups, but only vectors are given a gradient."""
        return [torch.optim.AdamW(groups, fused=True)]

    def exchange(self, gradients: dict[Tensor, Tensor], factor: float) -> None:
        for kind, params in self.members.items():
            stacked = [gradients[param].view(self.run.nodes, -1, kind.rows, kind.columns) for param in params]
            self._step_stack(kind, torch.cat(stacked, 1).mul_(factor))
        for param, residuals in self.vector_residuals.items():
            mean, sent = average(residuals.add_(gradients[param].flatten(1), alpha=factor), VECTOR_BITS)
            residuals -= sent
            param.grad = mean.reshape_as(param)
        self.bytes_sent = self.steps * self.fixed_bytes + sum(stack.bits_sent for stack in self.stacks.values()) / 8

    def _share_out(self, bits: float) -> dict[Kind, Stack]:
        numels = {kind: sum(param.numel() for param in params) for kind, params in self.members.items()}
        bits_a_weight = bits / sum(numels.values())
        stacks = {}
        for kind, numel in numels.items():
            each = kind.rows * kind.columns
            shape = numel // each, kind.rows, kind.columns
            stacks[kind] = Stack(shape, self.run.nodes, kind.is_table, bits_a_weight * each, self.constants)
        return stacks

    def _step_stack(self, kind: Kind, gradients: Tensor) -> None:
        group, params = self.optimizers[0].param_groups[kind.group], self.members[kind]
        directions = self.stacks[kind].direction(gradients, group["betas"][0])
        rms = self.constants.embedding_step_rms if kind.group == EMBEDDINGS else self.constants.step_rms
        for param, direction in zip(params, directions.flatten().split([param.numel() for param in params])):
            param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.view_as(param), alpha=rms * group["lr"])
