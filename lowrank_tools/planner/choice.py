"""Chooses the budget and the rule that reach the loss soonest, and the simplest layout that fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lowrank_core import LowRankError
from lowrank_core.settings import MOST_LOCAL_STEPS, read_settings

from . import measured
from .estimate import Estimate, Workload, plan_for

BITS = (1.07, 0.9, 0.75, 0.64, 0.53, 0.45, 0.38, 0.32)
"""Of an exchange at every step. Neither more nor fewer have been measured on the panel."""
LOCAL_BITS = [step / 10**power for power in (3, 4, 5) for step in (240, 200, 160, 130, 100, 80, 64, 50, 40, 32)]
BITS_A_SYNC, FEWEST_LOCAL_STEPS = 0.32, 10
"""Local steps are as many as leave each sync this many bits a parameter."""
AS_FAST = 1.01
"""A smaller budget has to gain more than this."""
CLEARLY_FASTER = 1.1
"""Local steps have to gain more than this, because their cost in tokens is known from one workload."""
LITTLE_WAITING = 0.1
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
    bits: float
    tokens: float
    """Those that it needs for AdamW's loss, as a multiple of AdamW's."""

    @property
    def fits(self) -> bool:
        return self.work.hardware.holds(self.estimate)

    @property
    def seconds_to_the_loss(self) -> float:
        """Return the time in which it learns what AdamW learns in one step."""
        return self.estimate.seconds * self.tokens


def choose(work: Workload, given: Settings, may_batch: bool, busy: float | None = None) -> Choice:
    """What the user has `given` is kept. With `busy`, it is the first choice that waits so little, if there is one."""
    read_settings(given)
    best: Choice | None = None
    too_large, errors, most_waiting = [], [], 0.0
    for chosen in _candidates(work, given):
        is_first_local = "local_steps" in chosen and best is not None and "local_steps" not in best.settings
        if is_first_local and busy is None and most_waiting <= LITTLE_WAITING:
            break  # The link is not in the way, and a lighter step can be had from AdamW.
        try:
            if best is not None and busy is None and _least_seconds(work, given | chosen) >= best.seconds_to_the_loss:
                continue
            choice = _with_layout(work, given, chosen, may_batch)
        except LowRankError as error:  # The model cannot reach this budget, or a setting rules it out.
            errors.append(error)
            continue
        waiting = choice.estimate.waiting_seconds / choice.estimate.seconds
        most_waiting = max(most_waiting, waiting)
        margin = CLEARLY_FASTER if is_first_local else AS_FAST
        if not choice.fits:
            too_large.append(choice)
            if "local_steps" in chosen:  # Their memory does not fall with the budget.
                break
        elif busy is not None and waiting <= 1 - busy:
            return choice
        elif best is None or margin * choice.seconds_to_the_loss < best.seconds_to_the_loss:
            best = choice
    if best is None and not too_large:
        raise errors[0]
    return best or min(too_large, key=lambda choice: choice.estimate.memory)


def _candidates(work: Workload, given: Settings) -> Iterator[Settings]:
    """They come about in the order of their cost in tokens. The rule "adam" has a lighter step and less state."""
    at_every_step = not given.keys() & {"local_steps", "store"}
    rules: list[Settings] = [{}, {"rule": "adam"}] if read_settings(given).rule == "eigen" else [{}]
    rules = [{}] if "rule" in given else rules
    if work.hardware.nodes == 1 or given.keys() & set(_FIXES_THE_BUDGET):
        for rule in rules:
            yield rule | (
                {"local_steps": FEWEST_LOCAL_STEPS} if "store" in given and "local_steps" not in given else {}
            )
        return
    if at_every_step:
        yield from ({"bits": bits} | rule for rule in rules for bits in BITS)
    for bits in LOCAL_BITS:
        local_steps = FEWEST_LOCAL_STEPS * max(1, round(BITS_A_SYNC / bits / FEWEST_LOCAL_STEPS))
        if "local_steps" in given:
            yield {"bits": bits}
        elif local_steps <= MOST_LOCAL_STEPS:
            yield {"bits": bits, "local_steps": local_steps}
    yield {}


def _tokens(work: Workload, settings: Settings, bits: float) -> float:
    chosen = read_settings(settings)
    return measured.tokens_needed(chosen.rule, chosen.local_steps, work.hardware.nodes, bits)


def _least_seconds(work: Workload, settings: Settings) -> float:
    """Return a bound on the time to the loss. It takes no plan, and so is quick."""
    return work.pass_seconds * _tokens(work, settings, read_settings(settings).budget(work.element_size) or math.inf)


def _with_layout(work: Workload, given: Settings, chosen: Settings, may_batch: bool) -> Choice:
    """Stage 3 on single devices would gather weights over the slow link."""
    stages = (2, 3) if work.hardware.node_size > 1 else (2,)
    offloads: list[Settings] = [{}] if "offload" in given else [{}, {"offload": True}]
    bits = plan_for(work.shape, given | chosen, work.element_size).planned_bits
    tokens = _tokens(work, given | chosen, bits)
    for stage, settings in ((stage, chosen | offload) for offload in offloads for stage in stages):
        choice = Choice(settings, stage, work, work.lowrank(f"zero{stage}", given | settings), bits, tokens)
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
