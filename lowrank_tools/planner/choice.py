"""Chooses the least compression that keeps the devices busy, and the simplest layout that fits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lowrank_core import LowRankError
from lowrank_core.planning.budget import DEFAULT_BITS_PER_PARAMETER
from lowrank_core.settings import MOST_LOCAL_STEPS, read_settings

from .estimate import Estimate, Workload

BUSY = 0.9
"""The share of a step in which the devices do not wait for another node."""
COMPRESSIONS = [round(step * 10**power) for power in range(5) for step in (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)]
MOST_BITS, FEWEST_BITS = DEFAULT_BITS_PER_PARAMETER, 0.32
"""Of an exchange at every step. Neither more nor fewer have been measured on the panel."""
MOST_LOCAL_BITS = 0.23
BITS_A_SYNC, FEWEST_LOCAL_STEPS = 0.32, 10
"""Local steps are as many as leave each sync this many bits a parameter."""
MUON_MAY_COST = 1.1
"""In time. It has saved about a tenth of the tokens."""
EIGEN_MAY_COST = 1.2
"""In time, over the rule "adam", which has needed at least a fifth more tokens."""
AS_FAST = 1.02
ROOM_FOR_MICRO_BATCHES = 0.8
"""They grow only while they leave this share of the memory in use, or less."""
_FIXES_THE_BUDGET = ("bits", "compression", "rank", "embedding_rank", "wire_bits", "preset")

Settings = dict[str, Any]


class Choice(NamedTuple):
    settings: Settings
    """What the planner adds to the user's."""
    stage: int
    work: Workload
    estimate: Estimate

    @property
    def fits(self) -> bool:
        return self.work.hardware.holds(self.estimate)


def choose(work: Workload, given: Settings, busy: float, may_use_muon: bool, may_batch: bool) -> Choice:
    """What the user has `given` is kept. If no budget keeps the devices busy, it is the fastest one."""
    read_settings(given)
    choices, errors = [], []
    for budget in _budgets(work, given):
        try:
            choice = _with_rule(work, given, budget, may_use_muon, may_batch)
        except LowRankError as error:  # The model cannot reach this budget, or a setting rules it out.
            errors.append(error)
            continue
        if choice.fits and choice.estimate.busy >= busy:
            return choice
        choices.append(choice)
        if not choice.fits and "local_steps" in choice.settings:  # Their memory does not fall with the budget.
            break
    if not choices:
        raise errors[0]
    fitting = [choice for choice in choices if choice.fits]
    if not fitting:
        return min(choices, key=lambda choice: choice.estimate.memory)
    fastest = min(choice.estimate.seconds for choice in fitting)
    return next(choice for choice in fitting if choice.estimate.seconds <= AS_FAST * fastest)


def _budgets(work: Workload, given: Settings) -> Iterator[Settings]:
    """From the lowest loss to the highest."""
    if work.hardware.nodes == 1 or given.keys() & set(_FIXES_THE_BUDGET):
        yield {"local_steps": FEWEST_LOCAL_STEPS} if "store" in given and "local_steps" not in given else {}
        return
    bits = {compression: 8 * work.element_size / compression for compression in COMPRESSIONS}
    if not given.keys() & {"local_steps", "store"}:
        yield from ({"compression": each} for each in bits if FEWEST_BITS <= bits[each] <= MOST_BITS)
    for compression in (each for each in bits if bits[each] <= MOST_LOCAL_BITS):
        local_steps = FEWEST_LOCAL_STEPS * max(1, round(BITS_A_SYNC / bits[compression] / FEWEST_LOCAL_STEPS))
        if "local_steps" in given:
            yield {"compression": compression}
        elif local_steps <= MOST_LOCAL_STEPS:
            yield {"compression": compression, "local_steps": local_steps}
    yield {}


def _with_rule(work: Workload, given: Settings, budget: Settings, may_use_muon: bool, may_batch: bool) -> Choice:
    plain = _with_layout(work, given, budget, may_batch)
    if "rule" in given:
        return plain
    if read_settings(given | budget).rule == "eigen":
        try:
            lighter = _with_layout(work, given, budget | {"rule": "adam"}, may_batch)
        except LowRankError:  # Its ranks cannot go as low as the budget.
            return plain
        is_worth_it = plain.fits and plain.estimate.seconds <= EIGEN_MAY_COST * lighter.estimate.seconds
        return plain if is_worth_it or not lighter.fits else lighter
    if not may_use_muon or "local_steps" not in given | budget:
        return plain
    muon = _with_layout(work, given, budget | {"rule": "muon"}, may_batch)
    is_worth_it = muon.fits and muon.estimate.seconds <= MUON_MAY_COST * plain.estimate.seconds
    return muon if is_worth_it else plain._replace(settings=plain.settings | {"rule": "adam"})


def _with_layout(work: Workload, given: Settings, chosen: Settings, may_batch: bool) -> Choice:
    """Stage 3 on single devices would gather weights over the slow link."""
    stages = (2, 3) if work.hardware.node_size > 1 else (2,)
    offloads: list[Settings] = [{}] if "offload" in given else [{}, {"offload": True}]
    for stage, settings in ((stage, chosen | offload) for offload in offloads for stage in stages):
        choice = Choice(settings, stage, work, work.lowrank(f"zero{stage}", given | settings))
        if choice.fits:
            return _with_larger_micro_batches(choice, given) if may_batch else choice
    return choice


def _with_larger_micro_batches(choice: Choice, given: Settings) -> Choice:
    """Only the last micro-batch hides a transfer."""
    work = choice.work
    room = ROOM_FOR_MICRO_BATCHES * work.hardware.memory - choice.estimate.memory
    most = min(work.accumulation, 1 + int(max(0, room) / work.activations_a_sequence))
    sequences = max(count for count in range(1, most + 1) if work.accumulation % count == 0)
    work = replace(work, accumulation=work.accumulation // sequences)
    return choice._replace(work=work, estimate=work.lowrank(f"zero{choice.stage}", given | choice.settings))
