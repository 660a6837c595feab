"""What lowrank's step asks of one accelerator, by arithmetic.

The rates are those that `python -m benchmarks.step_counts` counts on the engine, and a test holds them to it.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lowrank_core.devices import ACCELERATOR
from lowrank_core.method import muon
from lowrank_core.method.eigen.tiles import SIDE
from lowrank_core.planning.budget import Plan
from lowrank_core.planning.chunks import make_batches
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.planning.selection import Parameter
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.rules.lifted import matrices_a_round
from lowrank_core.spans import ceil_div

Batches = Sequence[Sequence[Parameter]]


class Rates(NamedTuple):
    """Bytes for each element."""

    weight: float = 0
    """Of this rank's share of the matrices."""
    right_basis: float = 0
    """Every rank needs all of these."""
    owned_basis: float = 0
    """Of the bases, left and right, of the matrices that this rank owns."""
    sketch: float = 0
    """Of the owned bases again, in the steps that refresh them."""


MEMORY = Rates(weight=45, right_basis=18, owned_basis=28, sketch=270)
MEMORY_FOR_SHARING = Rates(right_basis=22, owned_basis=41)
MEMORY_FOR_ROUNDING = Rates(weight=22)
RECEIVED_IN_NODE = Rates(right_basis=10, owned_basis=12)
KERNELS_A_BATCH, KERNELS_A_MATRIX, KERNELS_FOR_ROUNDING, KERNELS_FOR_SHARING = 145, 2.3, 3, 15
COLLECTIVES_A_BATCH, OTHER_COLLECTIVES = 7.4, 4
THIN_OPERATIONS, FP64_OPERATIONS = 4.6, 3
"""For each element of an owned basis, and of a sketch, times the rank."""
MUON_MEMORY, MUON_RECEIVED = 190, 4
"""Bytes for each element of this rank's share of Muon's matrices."""
MUON_KERNELS_A_ROUND, MUON_COLLECTIVES_A_ROUND = 60, 2
EIGEN_MEMORY, EIGEN_MEMORY_FOR_SHARING, EIGEN_MEMORY_FOR_ROUNDING, EIGEN_RECEIVED = 210, 37, 10, 5
"""Bytes for each entry of this rank's slabs, in their frames."""
EIGEN_MEMORY_FOR_SENDING = 142
"""More bytes for each entry that is due."""
EIGEN_OPERATIONS = 39
"""For each entry, times the rank."""
EIGEN_KERNELS_A_ROUND, EIGEN_KERNELS_A_MATRIX, EIGEN_KERNELS_AN_ENTRY, EIGEN_COLLECTIVES_A_BATCH = 330, 8, 5e-7, 3
LOCAL_ADAM_MEMORY, LOCAL_KERNELS_A_PARAMETER = 110, 12


class StepCost(NamedTuple):
    kernels: float
    node_collectives: float
    memory_bytes: float
    node_bytes: float
    matmul_operations: float
    fp64_operations: float
    bf16_operations: float = 0


def step_cost(parameters: Sequence[Parameter], plan: Plan, node_size: int, rounded_weights: bool) -> StepCost:
    """The busiest rank's mean over steps. `rounded_weights` is for 16-bit shards with fp32 masters, as in ZeRO."""
    batches = make_batches(parameters, plan, {})
    costs, sketched = [_orthogonalizing(batches, plan, node_size)], []
    for members in batches:
        if isinstance(matrix := plan.matrices[members[0].name], EigenPlan):
            costs.append(_in_frames(matrix, len(members), node_size, rounded_weights))
        else:
            sketched.append(members)
    costs.append(_compressing(sketched, plan, node_size, rounded_weights))
    return StepCost(*map(sum, zip(*costs)))


def local_step_cost(parameters: Sequence[Parameter], plan: Plan, node_size: int) -> StepCost:
    """Of a node's own optimizer. These rates are read off its code, and not counted."""
    hidden = [each for each in parameters if each.name in plan.muon]
    weights, for_muon = (sum(each.numel for each in some) / node_size for some in (parameters, hidden))
    return StepCost(
        kernels=LOCAL_KERNELS_A_PARAMETER * len(parameters),
        node_collectives=MUON_COLLECTIVES_A_ROUND * len(hidden) / node_size * (node_size > 1),
        memory_bytes=LOCAL_ADAM_MEMORY * (weights - for_muon) + MUON_MEMORY * for_muon,
        node_bytes=MUON_RECEIVED * for_muon * (1 - 1 / node_size),
        matmul_operations=0,
        fp64_operations=0,
        bf16_operations=sum(_newton_schulz(each.muon_shape) * each.numel for each in hidden) / node_size,
    )


def largest_encoding(parameters: Sequence[Parameter], plan: Plan, node_size: int) -> int:
    """Return the most numbers that a rank encodes at once: its sketches of a batch, or its share of a part.

    With local steps that is in the last average, which sends whole parts.
    """
    if isinstance(plan, SyncPlan):
        return ceil_div(max(sum(fragment.span.length for fragment in part) for part in plan.parts), node_size)
    largest = 0
    for members in make_batches(parameters, plan, {}):
        matrix = plan.matrices[members[0].name]
        owned, numbers = (
            ceil_div(len(members) * matrix.slabs, node_size),
            max(matrix.rows, matrix.columns) * matrix.rank,
        )
        if isinstance(matrix, EigenPlan):  # Its temporaries are as large as a round of its slabs.
            owned, numbers = min(owned, _slabs_a_round(matrix)), prod(matrix.slab.lengths)
        largest = max(largest, owned * numbers)
    return largest


def _slabs_a_round(matrix: EigenPlan) -> int:
    return matrix.slab.count_within(ACCELERATOR.block_elements)


def _in_frames(matrix: EigenPlan, count: int, node_size: int, rounded_weights: bool) -> StepCost:
    """Return the cost of a batch under the eigen rule. The node waits for the rank that owns most of its slabs."""
    slab, owned, shares = matrix.slab, ceil_div(count * matrix.slabs, node_size), node_size > 1
    entries, rounds = owned * prod(slab.lengths), ceil_div(owned, _slabs_a_round(matrix))
    memory = EIGEN_MEMORY + shares * EIGEN_MEMORY_FOR_SHARING + rounded_weights * EIGEN_MEMORY_FOR_ROUNDING
    bases = sum(length * rank for length, rank in zip((slab.rows, slab.columns), slab.ranks))
    return StepCost(
        kernels=EIGEN_KERNELS_A_ROUND * rounds + EIGEN_KERNELS_A_MATRIX * count + EIGEN_KERNELS_AN_ENTRY * entries,
        node_collectives=shares * EIGEN_COLLECTIVES_A_BATCH,
        memory_bytes=memory * entries + EIGEN_MEMORY_FOR_SENDING * owned * matrix.tiles * SIDE**2,
        node_bytes=EIGEN_RECEIVED * entries * (1 - 1 / node_size),
        matmul_operations=0,
        fp64_operations=FP64_OPERATIONS * owned * bases / matrix.refresh_every * slab.rank,
        bf16_operations=EIGEN_OPERATIONS * entries * slab.rank,
    )


def _newton_schulz(shape: tuple[int, int]) -> float:
    """Operations for each element."""
    shorter, longer = sorted(shape)
    return muon.OPTIONS["ns_steps"] * (4 * shorter + 2 * shorter**2 / longer)


def _orthogonalizing(batches: Batches, plan: Plan, node_size: int) -> StepCost:
    rounds = weights = operations = 0.0
    for members in batches:
        matrix = plan.matrices[members[0].name]
        if matrix.rule == "muon":
            share = len(members) * matrix.numel / node_size
            rounds += ceil_div(len(members), matrices_a_round(matrix.numel, node_size, ACCELERATOR.block_elements))
            weights += share
            operations += share * _newton_schulz(members[0].muon_shape)
    return StepCost(
        kernels=MUON_KERNELS_A_ROUND * rounds,
        node_collectives=MUON_COLLECTIVES_A_ROUND * rounds * (node_size > 1),
        memory_bytes=MUON_MEMORY * weights,
        node_bytes=MUON_RECEIVED * weights * (1 - 1 / node_size),
        matmul_operations=0,
        fp64_operations=0,
        bf16_operations=operations,
    )


def _compressing(batches: Batches, plan: Plan, node_size: int, rounded_weights: bool) -> StepCost:
    weights = right_bases = owned_bases = sketches = matmuls = fp64 = 0.0
    embeddings = {each.name for members in batches for each in members if each.embedding}
    matrices = {each.name: plan.matrices[each.name] for members in batches for each in members}
    for name, matrix in matrices.items():
        share = matrix.rows * matrix.columns / node_size
        # Embeddings are too few to be shared out evenly, and the node waits for the rank that owns one.
        owned = ceil_div(len(embeddings), node_size) / len(embeddings) if name in embeddings else 1 / node_size
        bases = (matrix.rows + matrix.columns) * matrix.rank * owned
        weights += share
        right_bases += matrix.columns * matrix.rank
        owned_bases += bases
        sketches += bases / matrix.refresh_every
        # Projecting, the residual and the lift; and a sketch projects the residual too.
        products = 3 + 2 / matrix.refresh_every
        matmuls += (2 * products * share + THIN_OPERATIONS * bases) * matrix.rank
        fp64 += FP64_OPERATIONS * bases / matrix.refresh_every * matrix.rank

    def total(rates: Rates) -> float:
        return sum(rate * count for rate, count in zip(rates, (weights, right_bases, owned_bases, sketches)))

    shares = node_size > 1
    kernels: float = len(batches) * (KERNELS_A_BATCH + shares * KERNELS_FOR_SHARING)
    kernels += len(matrices) * (KERNELS_A_MATRIX + rounded_weights * KERNELS_FOR_ROUNDING)
    return StepCost(
        kernels=kernels,
        node_collectives=shares * (COLLECTIVES_A_BATCH * len(batches) + OTHER_COLLECTIVES),
        memory_bytes=total(MEMORY) + shares * total(MEMORY_FOR_SHARING) + rounded_weights * total(MEMORY_FOR_ROUNDING),
        node_bytes=total(RECEIVED_IN_NODE) * (1 - 1 / node_size),
        matmul_operations=matmuls,
        fp64_operations=fp64,
    )
