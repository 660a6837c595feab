"""The eigen rule for one slab on an exact wire, in plain torch. It shares no code with the engine's version."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def _frame(basis: Tensor) -> Tensor:
    """Return the matrix that takes a side into its frame. Its transpose takes it back."""
    return torch.cat([basis.T, torch.eye(len(basis), dtype=basis.dtype) - basis @ basis.T])


def out_of_frames(cores: Tensor, bases: Sequence[Tensor]) -> Tensor:
    left, right = map(_frame, bases)
    return left.T @ cores @ right


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum() / (first.norm() * second.norm()).clamp_min(1e-300)


def _by_entry(tiles: Tensor) -> Tensor:
    return tiles.repeat_interleave(4, 0).repeat_interleave(4, 1)


class Reference:
    """`bases` are the first left and right one. A table's left one has no columns.

    The slab has this `shape`. The bases may have more rows, which fill up its last tiles.
    """

    def __init__(self, shape: tuple[int, int], bases: Sequence[Tensor], nodes: int, beta1: float, eps: float) -> None:
        self.shape, self.bases, self.beta1, self.eps = shape, list(bases), beta1, eps
        self.is_table = bases[0].shape[1] == 0
        rows, columns = (sum(basis.shape) for basis in bases)
        self.energies = [bases[0].new_full((rows,), 2.0**-20), bases[0].new_ones(columns)]
        self.covariances = [bases[0].new_zeros(nodes, length, length) for length in (rows, columns)]
        self.residual, self.momentum = bases[0].new_zeros(2, rows, columns)
        self.strong = bases[0].shape[1]
        self.live, self.row_squares = torch.arange(rows) < self.strong, bases[0].new_zeros(shape[0])
        self.steps, self.refreshed_at, self.peak = 0, [0, 0], 0.0

    def direction(self, gradients: Tensor, due: Tensor, side: int | None, forecast: float, clip: float) -> Tensor:
        """Take one step with each node's gradient (nodes, m, n), and return the direction.

        `due` marks the tiles that are sent, and `side` is the one to refresh. Gradients are sent times `forecast`, and
        count `clip` times.
        """
        self.steps += 1
        left, right = map(_frame, self.bases)
        left, right = left[:, : self.shape[0]], right[:, : self.shape[1]]
        cores = left @ gradients @ right.T
        is_sent = _by_entry(due) & (self.live[:, None] | (not self.is_table))
        arrived = min(1, clip / forecast) * is_sent * (forecast * cores.mean(0) + self.residual)
        self.residual = self.residual + clip * cores.mean(0) - arrived

        terms = [(cores / self.energies[1]) @ cores.mT, (cores.mT / self.energies[0]) @ cores]
        has_gradient = F.pad(gradients.any(2), (self.strong, len(self.live) - self.strong - self.shape[0]))
        terms[0].diagonal(dim1=1, dim2=2).mul_(self.live | has_gradient)
        for each, term in enumerate(terms):
            self.covariances[each] += (forecast if each == side else clip) ** 2 * term / cores.shape[2 - each]
        if side is not None:
            self._follow_energies(side, clip / forecast)
        direction, size = self._precondition(arrived, int(due.sum()))
        if side is not None:
            self._turn(side)
        live = self.live[self.strong :][: self.shape[0], None]
        return size * live * self._normalized(left.T @ direction @ right, int(live.sum()) * self.shape[1])

    def _follow_energies(self, side: int, correction: float) -> None:
        steps, energy = self.steps - self.refreshed_at[side], self.energies[side]
        ratios = self.covariances[side].diagonal(dim1=1, dim2=2) / steps / energy
        if side == 1:
            ratios = (ratios / ratios.mean(1, keepdim=True)).nan_to_num(1.0)
        if self.refreshed_at[side]:
            change = (ratios - 1).where(ratios.any(1, keepdim=True), -2).clamp_max(14).mean(0).clamp_min(-0.9)
            if not ratios.any():
                change, self.residual = 0 * change, 0.9**steps * self.residual
            new = energy * (1 + min(1, steps / min(25, self.steps / 2)) * change)
            if side == 0:
                new = new.where(self.live, energy.mean().where(ratios.any(0), energy))
        else:
            new = energy * ratios.mean(0) * 4.0 ** round(math.log2(correction)) if ratios.any() else energy
        if side == 0:
            self.live |= ratios.any(0)
        new = new.clamp(2.0**-60, 2.0**60)
        floor = new.mean() / (8 if side == 0 and self.is_table else 1024)
        self.energies[side] = new.clamp_min(floor) / (new.mean() if side == 1 else 1)
        if side == 0 and not self.is_table:
            is_measured = self.live & self.live[self.strong :].any()
            self.energies[0] = self.energies[0].where(is_measured, self.energies[0].mean())
        self.refreshed_at[side] = self.steps

    def _precondition(self, arrived: Tensor, tiles_a_step: int) -> tuple[Tensor, float]:
        rows, columns = (energy / energy.mean() for energy in self.energies)
        weights = torch.outer(rows ** (0.5 if self.is_table else 0.625), columns**0.625)
        rates = weights.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).sum((1, 3))
        for _ in range(3):
            rates = (rates * tiles_a_step / rates.sum()).clamp_max(1)
        waiting = (1 / _by_entry(rates) - 1) / 2
        delay = (0.75 * self.beta1 / (1 - self.beta1) - waiting).clamp(0.3, max(0.3, self.steps - 1))

        row_scales, column_scales = rows[:, None] ** -(0.54 if self.is_table else 0.58), columns**-0.58
        if self.is_table:
            drift = float((3 * _cosine(row_scales * arrived, row_scales * self.momentum)).clamp(0, 1))
            column_scales = column_scales + drift * (1 - column_scales).clamp_min(0)
        elif self.steps == 1:
            drift = 1.0
        else:
            drift = float((6 * _cosine(arrived[: self.strong], self.momentum[: self.strong]) - 1).clamp(0, 1))
        self.momentum = self.momentum.lerp(arrived, 1 / (1 + delay))
        ahead = self.momentum.lerp(arrived, (1.6 / (1 + delay)).clamp_max(1))
        early = min(1, max(0, (32 - self.steps) / 16))
        return row_scales * ahead * column_scales, 1 + drift * (1.1 + 0.9 * early if self.is_table else 2 * early)

    def _normalized(self, direction: Tensor, entries: int) -> Tensor:
        if self.is_table:
            self.row_squares = self.row_squares.lerp(direction.square().sum(1), 1 / min(self.steps, 20))
            shares = self.row_squares / self.row_squares.mean().clamp_min(1e-30)
            direction = direction / (shares[:, None] + 0.01).sqrt()
        rms = float(direction.norm()) / max(1, entries) ** 0.5
        self.peak = max(rms, 0.98 * self.peak)
        return direction / (max(rms, self.peak / 4) + self.eps)

    def _turn(self, side: int) -> None:
        covariances, old, roots = self.covariances[side], _frame(self.bases[side]), self.energies[side].sqrt()
        self.covariances[side], rank = torch.zeros_like(covariances), self.bases[side].shape[1]
        if not rank:
            return
        lengths = covariances.diagonal(dim1=1, dim2=2).sqrt()
        correlations = (covariances / lengths[:, None] / lengths[..., None]).nan_to_num(0, 0, 0).mean(0)
        moves = 0.64 * correlations.clamp(-0.55, 0.55).tril(-1) * (roots[:, None] / roots).clamp_max(4)
        basis, triangle = torch.linalg.qr(old.T @ (torch.eye(len(roots)) + moves)[:, :rank])
        self.bases[side] = basis * triangle.diagonal().sign()
        change = _frame(self.bases[side]) @ old.T
        self.residual, self.momentum = (x @ change.T if side else change @ x for x in (self.residual, self.momentum))
