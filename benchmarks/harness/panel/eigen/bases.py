"""A whole orthogonal basis whose first columns track the strongest directions, stored at the size of those alone."""

import torch
from torch import Tensor

from .tiles import SCALE_BITS, one_byte

CREDIT = 1024
"""What a column pays for a refresh."""
LARGEST_RATIO = 4


class Reflectors:
    """Q = I - Y T Yᵀ, the product of the Householder reflectors of r columns.

    Its first r columns are theirs, made orthonormal. The others stay near the coordinates that they were.
    """

    def __init__(self, columns: Tensor) -> None:
        """`columns` are (count, length, r)."""
        self._vectors = torch.geqrf(columns).a.tril(-1)
        self._vectors.diagonal(dim1=1, dim2=2).fill_(1)
        inverse = (self._vectors.mT @ self._vectors).triu()
        inverse.diagonal(dim1=1, dim2=2).div_(2)
        self._mixed = torch.linalg.solve_triangular(inverse, self._vectors, upper=True, left=False)

    def rotate(self, matrices: Tensor, side: int, back: bool = False) -> Tensor:
        """Take the rows (side 0) or the columns of (..., count, m, n) into the basis, or back out of it."""
        first, second = (self._vectors, self._mixed) if back else (self._mixed, self._vectors)
        return matrices - (matrices @ first @ second.mT if side else second @ (first.mT @ matrices))


class TrackedBasis:
    """Each node sums the covariances of the strong directions with all weaker ones, and sends their signs."""

    def __init__(self, nodes: int, count: int, length: int, strong: int, columns_a_turn: float) -> None:
        self._unit = torch.eye(length, strong).expand(count, -1, -1)
        self.reflectors = Reflectors(self._unit)
        self._sums, self._terms = torch.zeros(nodes, count, length, strong), torch.zeros(strong)
        self._weaker = torch.ones(length, strong).tril(-1)
        rates = (torch.arange(strong, dtype=torch.float64) + 1).rsqrt()
        for _ in range(6):
            rates = (rates * columns_a_turn / rates.sum()).clamp_max(1)
        self._rates = (CREDIT * rates).long()
        self._credits = torch.arange(strong) * 633 % CREDIT

    def add(self, cores: Tensor, other_energies: Tensor) -> None:
        """`cores` are (nodes, count, length, other side). They are whitened on that side, as in KL-Shampoo."""
        strong = cores[..., : len(self._terms), :] / (other_energies[:, None] * cores.shape[-1])
        self._sums += cores @ strong.mT
        self._terms += 1

    def turn(self, energies: Tensor, pull: float, everything: bool) -> int:
        """Take a step of subspace iteration in the columns that are due. Return the bits that each node sent."""
        self._credits += self._rates
        due = (self._credits >= CREDIT) | everything
        self._credits %= CREDIT
        roots, weaker = energies.sqrt(), self._weaker[:, due]
        strong_roots = roots[:, None, : len(due)][..., due]

        def rounded(correlations: Tensor) -> Tensor:
            scales = one_byte((correlations * weaker).abs().sum(-2, keepdim=True) / weaker.sum(0))
            return scales.copysign(correlations) * weaker

        own = self._sums[..., due] / (self._terms[due] * roots[..., None] * strong_roots)
        correlations = rounded(rounded(own).mean(0)).clamp_(-0.5, 0.5)
        self._sums[..., due], self._terms[due] = 0, 0

        columns = self._unit.clone()
        columns[..., due] += pull * correlations * (roots[..., None] / strong_roots).clamp_max(LARGEST_RATIO)
        old, new = self.reflectors, Reflectors(self.reflectors.rotate(columns, 0, back=True))
        flips = new.rotate(old.rotate(self._unit, 0, back=True), 0).diagonal(dim1=1, dim2=2).sign()
        self._sums = (new.rotate(old.rotate(self._sums, 0, back=True), 0) * flips[:, None]).bfloat16().float()
        self.reflectors = new
        return len(columns) * int(weaker.sum() + SCALE_BITS * due.sum())
