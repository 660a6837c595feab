"""A batch of matrices of one shape, taken through a step on this rank's rows."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.method import refresh as method
from lowrank_core.method.refresh import LEFT, RIGHT
from lowrank_core.planning.budget import MatrixPlan
from lowrank_core.planning.schedule import Clock
from lowrank_core.settings import Settings
from lowrank_core.spans import Span, row_blocks, widen

from .node_state import NodeState

BASES = ("left_basis", "right_basis")
ENERGIES = ("row_energy", "column_energy")


def seeded_normal(seed: int, label: str, *shape: int) -> Tensor:
    """The same numbers on every rank, device and back end."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {label}".encode())))


class MatrixBatch:
    """Bases, cores and moments are stacked. Gradients and weights are worked on where they lie, never copied whole."""

    def __init__(self, shards: Sequence[Shard], plan: MatrixPlan, settings: Settings, layout: Layout) -> None:
        self.shards, self.plan, self._settings = shards, plan, settings
        self._like = torch.empty(0, device=layout.device, dtype=layout.dtype)
        self._node = layout.topology.fast
        count, rank = len(shards), plan.rank
        fields = {name: self._like.new_zeros(count, rank, rank) for name in ("first_moment", "second_moment")}
        fields["captured"] = self._like.new_zeros(count, 1)
        for basis, energy, length in zip(BASES, ENERGIES, (plan.rows, plan.columns)):
            start = [seeded_normal(settings.seed, f"{shard.info.name} {basis}", length, rank) for shard in shards]
            fields[basis] = method.orthonormalize(torch.stack(start).to(self._like))
            fields[energy] = self._like.new_zeros(count, length)
        self.state = NodeState(fields, layout.topology.fast)
        home = "cpu" if settings.offload else layout.device
        self.residuals = [
            self._like.new_zeros(shard.gradient_span.length, device=home) if settings.residual else None
            for shard in shards
        ]

    def project(self, members: Span, side: int | None, factor: float) -> Tensor:
        """This rank's terms of these matrices' cores, or of their sketches for `side`. Changes no state."""
        state = self.state.gather(*BASES, *ENERGIES, members=members)
        lefts, rights = state["left_basis"], state["right_basis"]
        length = self.plan.rank if side is None else (self.plan.rows, self.plan.columns)[side]
        shares = self._like.new_zeros(members.length, length, self.plan.rank)
        for index, scales, share, left, right in zip(
            range(*members), self._equalizers(state, factor), shares, lefts, rights
        ):
            # Between refreshes the residual has nothing inside the bases, so a core needs only the gradient.
            for rows, block in self.blocks(index, scales, with_residual=side is not None):
                if side is None:
                    share += method.project(block, left[rows], right)
                elif side == LEFT:
                    torch.mm(block, right, out=share[rows])
                else:
                    share.addmm_(block.T, left[rows])
        return shares

    def apply(
        self,
        mean: Tensor,
        sent: Tensor | None,
        side: int | None,
        factor: float,
        correction: float,
        step: int,
        clock: Clock,
        group: Mapping[str, Any],
    ) -> None:
        """Write the residuals, refresh, update the moments and lift.

        `mean` is over all nodes, and `sent`, which only residuals need, is this node's term of it. Both are used up.
        `factor` is what the gradient should have been multiplied by, and `correction` its ratio to the forecast.
        """
        state = self.state.gather()
        plan, lr, (beta1, beta2) = self.plan, float(group["lr"]), group["betas"]
        if sent is not None:
            beta1 = method.shortened(beta1, min(plan.rows, plan.columns), plan.rank)
            if side is not None:
                correction = min(correction, 1.0)  # A sketch must not take more from the residual than it holds.
            self._keep_residuals(state, sent.mul_(correction), side, factor)
        cores = mean.mul_(correction)
        if side is not None:
            cores = self._refresh(state, cores, side, step, clock, beta1)
        # A sketch brings gradient that has already waited in the residual, so it is applied ahead of the momentum.
        directions = method.update(
            cores, state["first_moment"], state["second_moment"], step, (beta1, beta2), group["eps"], side is not None
        )
        lefts, rights = state["left_basis"], state["right_basis"] @ directions.mT
        if self._settings.equalize:
            lefts, rights = method.even_out(lefts, directions, rights)
        # A core has r*r entries to spread over m*n: this gives each weight a step of the size that AdamW's has.
        step_size = lr * plan.scale * (1 if plan.published else (plan.rows * plan.columns) ** 0.5 / plan.rank)
        for shard, left, right in zip(self.shards, lefts, rights):
            for rows, span in row_blocks(shard.weight_span, plan.columns, self._like.device):
                master = shard.master(span, self._like.device)
                with self._as_rows(master, span) as block:
                    method.lift(block, left[rows], right, step_size, 1 - lr * group["weight_decay"])
                shard.store(master, span)
        self.state.keep(state)

    def _refresh(
        self, state: dict[str, Tensor], sketches: Tensor, side: int, step: int, clock: Clock, beta1: float
    ) -> Tensor:
        def facing(cores: Tensor) -> Tensor:
            return cores.mT if side == RIGHT else cores

        moments = facing(state["first_moment"]), facing(state["second_moment"])
        new = method.refresh(sketches, state[BASES[side]], *moments, beta1, self._node)
        squares = method.sum_of_squares(sketches)
        if self._settings.equalize:
            method.track_energy(state[ENERGIES[side]], squares / self.plan.rank, clock.refreshes[side] + 1)
        waited = step - clock.refreshed_at[side] if self._settings.residual else 1
        captured = method.captured_share(squares.sum(1), new.old_core, waited)
        state["captured"].lerp_(captured[:, None], 1 / min(sum(clock.refreshes) + 1, 8))
        state[BASES[side]] = new.basis
        state["first_moment"], state["second_moment"] = facing(new.first).contiguous(), facing(new.second).contiguous()
        return facing(new.core).contiguous()

    def _keep_residuals(self, state: dict[str, Tensor], sent: Tensor, side: int | None, factor: float) -> None:
        """residual += gradient - what this node sent. What was sent is rounded, so the rounding is kept too."""
        lefts = sent if side == LEFT else state["left_basis"]
        rights = sent @ state["right_basis"].mT if side is None else (state["right_basis"], sent)[side].mT
        for shard, residual, scales, left, right in zip(
            self.shards, self.residuals, self._equalizers(state, factor), lefts, rights
        ):
            assert residual is not None
            gradient = shard.gradient()
            for rows, span in row_blocks(shard.gradient_span, self.plan.columns, self._like.device):
                with self._as_rows(span.within(shard.gradient_span).of(residual), span) as block:
                    if gradient is not None:
                        block.addcmul_(self._rows(gradient, shard, span) * scales[0][rows], scales[1])
                    block.addmm_(left[rows], right, alpha=-1)

    def blocks(self, index: int, scales: tuple[Tensor, Tensor], with_residual: bool) -> Iterator[tuple[slice, Tensor]]:
        """This rank's rows of the equalized gradient, plus the residual if asked, a run of rows at a time."""
        shard, residual = self.shards[index], self.residuals[index] if with_residual else None
        gradient = shard.gradient()
        for rows, span in row_blocks(shard.gradient_span, self.plan.columns, self._like.device):
            if gradient is not None:
                block = self._rows(gradient, shard, span) * scales[0][rows]
                if residual is None:
                    yield rows, block.mul_(scales[1])
                else:
                    yield rows, torch.addcmul(self._rows(residual, shard, span), block, scales[1], out=block)
            elif residual is not None:
                yield rows, self._rows(residual, shard, span)

    def _equalizers(self, state: dict[str, Tensor], factor: float) -> Iterator[tuple[Tensor, Tensor]]:
        """For each matrix, factors (m, 1) and (n,). `factor` undoes the loss scale and clips."""
        return zip(method.equalizer(state["row_energy"])[..., None] * factor, method.equalizer(state["column_energy"]))

    def _rows(self, flat: Tensor, shard: Shard, span: Span) -> Tensor:
        part = span.within(shard.gradient_span).of(flat).to(self._like.device)
        return widen(part, span, span.whole_rows(self.plan.columns)).view(-1, self.plan.columns)

    @contextmanager
    def _as_rows(self, part: Tensor, span: Span) -> Iterator[Tensor]:
        """The elements `span` as whole rows on the working device; changes are written back."""
        outer = span.whole_rows(self.plan.columns)
        block = widen(part.to(self._like), span, outer)
        yield block.view(-1, self.plan.columns)
        if block is not part:
            part.copy_(span.within(outer).of(block))
