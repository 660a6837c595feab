"""Each matrix's rank and refresh rate, and the bytes that they cost. Pure arithmetic on shapes, fixed at the start."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

from lowrank_core.choices import class_of
from lowrank_core.codecs.codec import Codec
from lowrank_core.errors import LowRankError
from lowrank_core.method.norm_sketch import bucket_count
from lowrank_core.settings import AUTO, Settings

from .eigen import eigen_rank, plan_eigen
from .matrix_plans import MatrixPlan, PublishedPlan
from .selection import Parameter, select_matrices, select_rules

DEFAULT_BITS_PER_PARAMETER = 32 / 30
"""The default budget: a thirtieth of an fp32 all-reduce, and so a fifteenth of a 16-bit one."""
TIGHT_BITS_PER_PARAMETER = 0.45
"""Under this budget, twice the rank at 2 bits trains better than 4 bits."""
REFRESH_EVERY, EMBEDDING_REFRESH_EVERY, MUON_REFRESH_EVERY = 3, 2, 2
DENSE_BITS, NORM_BITS = 16, 8
"""The fewest for each number of a dense gradient, and of the norm's sketch."""
FREE_RANK, FREE_SIDE = 128, 1024
"""Without a stated budget, the cap on the side of a core, for a matrix whose shorter side is at most this long."""
GROWTH, EMBEDDING_GROWTH = 1 / 8, 1 / 2
"""The cap grows by this with each further row. A wide model loses most to the cap in its embeddings and its head."""
MARGIN = 0.99
"""The rest of a budget pays for the first steps, which refresh everything, and for the checks."""
VECTOR_BITS, WEIGHTY_SHARE = 8, 0.05
"""Under the eigen rule, dense gradients go at fewer bits if they would take more than this share of the budget."""


@dataclass(frozen=True)
class Plan:
    matrices: dict[str, MatrixPlan]
    bits: int
    """For each number of a core or sketch."""
    dense_bits: int
    norm_bits: int
    fixed_bytes: int
    """A step's bytes for the dense parameters and the gradient norm."""
    all_reduce_bytes: int
    """What a dense all-reduce would carry."""
    rules: dict[str, str]
    """The name of each parameter's rule."""
    codec: Codec
    budget: float | None
    """The bits a parameter a step that the plan was made for, if a budget was stated."""
    parameters: int
    """Their number."""

    @property
    def planned_bits(self) -> float:
        """Return what an average step sends, in bits a parameter."""
        return 8 * self.average_bytes / self.parameters

    @property
    def stated_bits(self) -> float:
        """Return the budget; or if none was stated, one that gives about this plan."""
        return self.budget or float(f"{self.planned_bits / MARGIN:.3g}")

    @property
    def muon(self) -> frozenset[str]:
        return frozenset(name for name, rule in self.rules.items() if rule == "muon")

    def is_large(self, parameter: Parameter) -> bool:
        """Return whether a parameter is updated a block at a time, so that its state can be offloaded."""
        return parameter.name in self.matrices

    @property
    def ranks(self) -> dict[str, int]:
        return {name: matrix.rank for name, matrix in self.matrices.items()}

    @cached_property
    def average_bytes(self) -> float:
        return self.fixed_bytes + sum(matrix.average_bytes for matrix in self.matrices.values())


def codec_of(settings: Settings) -> Codec:
    return class_of("codec", settings.codec)()


def make_plan(parameters: Sequence[Parameter], settings: Settings, element_size: int) -> Plan:
    """`element_size` is the bytes that dense training would send for each number of a gradient.

    A matrix stays dense if that takes fewer bytes, unless 'compress' names it.
    """
    stated, bits, codec = settings.budget(element_size), _wire_bits(settings, element_size), codec_of(settings)
    candidates, rules = select_matrices(parameters, settings), select_rules(parameters, settings)

    @cache  # A large model has hundreds of matrices, of a few shapes.
    def matrix_at(p: Parameter, rule: str, bits_per_parameter: float) -> MatrixPlan:
        if rule == "eigen":
            return _eigen_at(p, settings, bits, eigen_rank(p, settings), bits_per_parameter)
        growth = EMBEDDING_GROWTH if p.embedding else GROWTH
        return _plan_matrix(p, rule, settings, bits, p.numel * bits_per_parameter / 8, growth)

    def plan_at(bits_per_parameter: float) -> Plan:
        ranks = {}
        for p, is_forced in candidates.items():
            matrix = matrix_at(_kind_of(p), rules[p.name], bits_per_parameter)
            if is_forced or matrix.average_bytes < codec.size(p.numel, max(bits, DENSE_BITS)):
                ranks[p.name] = matrix.rank
        return _plan_with(parameters, settings, element_size, ranks, bits_per_parameter)

    allowance, smallest = _allowance(parameters, stated), plan_at(0)
    if stated and smallest.average_bytes > allowance:
        raise out_of_reach(settings, smallest.average_bytes / allowance, "leave less dense")
    return plan_with_ranks(parameters, settings, element_size, _fitted(plan_at, stated, allowance).ranks)


def _fitted(plan_at: Callable[[float], Plan], stated: float | None, allowance: float) -> Plan:
    """Return the largest plan within the allowance. `plan_at` takes the bits for each weight of a matrix."""
    budget = stated or DEFAULT_BITS_PER_PARAMETER
    if not stated and plan_at(0).fixed_bytes > allowance / 2:
        return plan_at(budget)  # Much is dense: the default must not starve the matrices to make up for that.
    low, high = 0.0, 2 * budget
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (middle, high) if plan_at(middle).average_bytes <= allowance else (low, middle)
    return plan_at(low)


def _allowance(parameters: Sequence[Parameter], stated: float | None) -> float:
    """Return the bytes of a step."""
    return MARGIN * sum(p.numel for p in parameters) * (stated or DEFAULT_BITS_PER_PARAMETER) / 8


def out_of_reach(settings: Settings, excess: float, other_fix: str) -> LowRankError:
    """Explain that the smallest plan takes `excess` times the budget, in the terms that the user has chosen."""
    if settings.bits and (bits := settings.budget(element_size=0)):
        return LowRankError(
            f"{'max_bits' if settings.bits == AUTO else 'bits'!r} is {bits:g}, but with these settings the model needs "
            f"at least {1.005 * bits * excess:.3g}. Raise it, or {other_fix}."
        )
    assert settings.compression is not None
    return LowRankError(
        f"'compression' is {settings.compression:g}, but with these settings the model reaches at most "
        f"{int(settings.compression / excess)}. Lower it, or {other_fix}."
    )


def rank_cap(side: int, growth: float) -> int:
    """It keeps the bases small beside the moments that they replace."""
    return min(side, FREE_RANK + int(growth * max(0, side - FREE_SIDE)))


def plan_with_ranks(
    parameters: Sequence[Parameter], settings: Settings, element_size: int, ranks: Mapping[str, int]
) -> Plan:
    """A parameter with no rank, or rank 0, stays dense. The eigen rule's matrices share what the others leave."""
    plan_at, stated = partial(_plan_with, parameters, settings, element_size, ranks), settings.budget(element_size)
    smallest = plan_at(0)
    if all(matrix.rule != "eigen" for matrix in smallest.matrices.values()):
        return smallest
    return _fitted(plan_at, stated, _allowance(parameters, stated))


def _plan_with(
    parameters: Sequence[Parameter], settings: Settings, element_size: int, ranks: Mapping[str, int], eigen_bits: float
) -> Plan:
    """`eigen_bits` are for each weight of a matrix under the eigen rule, whose rank does not decide its bytes."""
    bits, rules, codec = _wire_bits(settings, element_size), select_rules(parameters, settings), codec_of(settings)
    dense_bits, norm_bits = max(bits, DENSE_BITS), max(bits, NORM_BITS)
    compressed = [p for p in parameters if ranks.get(p.name)]

    @cache
    def matrix_of(p: Parameter, rule: str, rank: int) -> MatrixPlan:
        if rule == "eigen":
            return _eigen_at(p, settings, bits, rank, eigen_bits)
        return _at_rank(p, rule, settings, bits, rank)

    matrices = {p.name: matrix_of(_kind_of(p), rules[p.name], ranks[p.name]) for p in compressed}
    dense, budget = [p.numel for p in parameters if p.name not in matrices], settings.budget(element_size)
    are_weighty = sum(dense) * dense_bits / 8 > WEIGHTY_SHARE * _allowance(parameters, budget)
    if are_weighty and not settings.dense and any(matrix.rule == "eigen" for matrix in matrices.values()):
        dense_bits = max(bits, VECTOR_BITS)
    fixed = sum(codec.size(numel, dense_bits) for numel in dense)
    if matrices:
        fixed += codec.size(bucket_count(sum(p.numel for p in compressed)), norm_bits)
    numel = sum(p.numel for p in parameters)
    return Plan(matrices, bits, dense_bits, norm_bits, fixed, numel * element_size, rules, codec, budget, numel)


def _kind_of(parameter: Parameter) -> Parameter:
    """Return only what decides its plan, so that parameters of one kind are planned once."""
    return Parameter("", parameter.shape, parameter.embedding, is_input=parameter.is_input)


def _wire_bits(settings: Settings, element_size: int) -> int:
    budget = settings.budget(element_size) or DEFAULT_BITS_PER_PARAMETER
    return settings.wire_bits or (2 if budget < TIGHT_BITS_PER_PARAMETER else 4)


def _plan_matrix(
    parameter: Parameter, rule: str, settings: Settings, bits: int, allowance: float, growth: float
) -> MatrixPlan:
    at, side = partial(_at_rank, parameter, rule, settings, bits), min(parameter.matrix_shape)
    if rank := (parameter.embedding and settings.embedding_rank) or settings.rank:
        return at(min(rank, side))
    low, high = 1, side if settings.compression or settings.bits else rank_cap(side, growth)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if at(middle).average_bytes <= allowance else (low, middle - 1)
    return at(low)


def _eigen_at(parameter: Parameter, settings: Settings, bits: int, rank: int, bits_per_parameter: float) -> MatrixPlan:
    """Where `rank` is the budget, a matrix gets the bytes that cores and sketches of its rank would take."""
    allowance = parameter.numel * bits_per_parameter / 8
    if settings.rank:
        allowance = _at_rank(parameter, "adam", settings, bits, rank).average_bytes
    return plan_eigen(parameter, settings, codec_of(settings), rank, allowance)


def _at_rank(parameter: Parameter, rule: str, settings: Settings, bits: int, rank: int) -> MatrixPlan:
    every, scale, default_every = settings.refresh_every, settings.scale, REFRESH_EVERY
    if rule != "adam":
        default_every = MUON_REFRESH_EVERY
    if parameter.embedding:
        every = settings.embedding_refresh_every or every
        scale, default_every = settings.embedding_scale, EMBEDDING_REFRESH_EVERY
    adaptive = every is None and not parameter.embedding and rule == "adam"
    kind = PublishedPlan if settings.preset == "tsr-adam" else MatrixPlan
    return kind(
        *parameter.matrix_shape, rank, every or default_every, adaptive, scale, bits, codec_of(settings), rule, 1
    )
