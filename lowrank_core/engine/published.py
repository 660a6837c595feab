"""The refresh of TSR-Adam as published (arXiv 2602.08007): a whole randomized SVD, with one power iteration, in a step.

It takes four exchanges of its own, and the moments are left as they are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowrank_core.method.refresh import orthonormalize
from lowrank_core.planning.budget import OVERSAMPLING

from .compressor import MatrixBatch, seeded_normal
from .pending import Exchange


def refresh(batches: Sequence[MatrixBatch], step: int, seed: int, exchange: Exchange) -> None:
    due = [batch for batch in batches if (step - 1) % batch.plan.refresh_every == 0]
    if not due:
        return

    def averaged_products(factors: list[Tensor], transposed: bool) -> list[Tensor]:
        message = exchange.message()
        for batch, factor in zip(due, factors):
            message.put(batch, _products(batch, factor, transposed), batch.plan.bits, "refresh")
        exchange.complete([message])
        return [message.get(batch) for batch in due]

    rights = []
    for batch in due:
        plan, like = batch.plan, batch.state.gather("captured")["captured"]
        shape = (plan.columns, min(plan.rank + OVERSAMPLING, plan.rows, plan.columns))
        rights.append(
            torch.stack([seeded_normal(seed, f"{s.info.name} {step}", *shape) for s in batch.shards]).to(like)
        )
    for _ in range(2):
        lefts = [orthonormalize(sketch) for sketch in averaged_products(rights, transposed=False)]
        small = averaged_products(lefts, transposed=True)
        if not all(sketch.abs().max() < 1e15 for sketch in small):
            return  # The step will be skipped.
        rights = [orthonormalize(sketch) for sketch in small]
    for batch, left, sketch in zip(due, lefts, small):
        right, _, rotation = torch.linalg.svd(sketch, full_matrices=False)
        # The moments are not carried, so they mean something only while the vectors keep their signs.
        old = batch.state.gather("left_basis")["left_basis"]
        left = left @ rotation.mT[..., : batch.plan.rank]
        signs = torch.where((left * old).sum(1, keepdim=True) < 0, -1.0, 1.0)
        batch.state.keep({"left_basis": left * signs, "right_basis": right[..., : batch.plan.rank] * signs})


def _products(batch: MatrixBatch, factors: Tensor, transposed: bool) -> Tensor:
    """This rank's share of gradient @ factor, or of gradient.T @ factor."""
    plan = batch.plan
    shares = factors.new_zeros(len(factors), plan.columns if transposed else plan.rows, factors.shape[2])
    ones = (factors.new_ones(plan.rows, 1), factors.new_ones(plan.columns))
    for index, (share, factor) in enumerate(zip(shares, factors)):
        for rows, block in batch.blocks(index, ones, with_residual=False):
            if transposed:
                share.addmm_(block.T, factor[rows])
            else:
                share[rows] = block @ factor
    return shares
