"""Changes the budget of a run that is under way: when the script asks, by a schedule, or to follow the link."""

from collections.abc import Callable, Sequence

import torch

from .comm.agreement import gather_json, on_every_rank, require_agreement
from .comm.collectives import world_rank
from .engine.engine import Engine
from .errors import LowRankError
from .links.gauge import BACKGROUND_SHARE, Reading
from .log import logger
from .planning.auto_bits import FEWEST_BITS, FEWEST_LOCAL_BITS, LEAST_RISE, AutoBits
from .planning.budget import Plan, make_plan, plan_with_ranks
from .planning.matrix_plans import EigenPlan
from .planning.selection import Parameter
from .planning.syncs import plan_syncs
from .settings import AUTO, FIXED_AT_SITES, read_settings

ADVISED_LOCAL_STEPS, MOST_ADVISED_BITS = 10, 0.23
_SET = "the script has set it"


class BudgetChanges:
    """Every method that changes the plan is collective among the ranks that hold the same parameters."""

    def __init__(self, engine: Callable[[], Engine], frozen: Callable[[], Sequence[Parameter]]) -> None:
        """Both give what there is at the time. The settings' patterns may name parameters that are frozen for now."""
        self._engine, self._frozen = engine, frozen
        self.bits: float | None = None
        """The budget, once it is no longer the one that the settings begin with."""
        self.deferred: float | None = None
        """It becomes the budget when the present step ends."""
        self._auto: AutoBits | None = None
        self._last_reading: Reading | None = None
        self._has_advised = False

    def plan(self, bits: float | None, keeps_ranks: bool = False) -> Plan:
        """Return the plan for another budget. Dense parameters stay dense, and the eigen rule keeps its bases."""
        engine = self._engine()
        settings, infos = engine.settings.at(bits), [shard.info for shard in engine.shards]
        element_size, ranks = engine.layout.gradient_dtype.itemsize, engine.plan.ranks
        if settings.local_steps:
            return plan_syncs(infos, settings, element_size)
        if not keeps_ranks:
            fresh = make_plan([*infos, *self._frozen()], settings, element_size).ranks
            in_cores = [name for name, matrix in engine.plan.matrices.items() if not isinstance(matrix, EigenPlan)]
            ranks |= {name: fresh[name] for name in in_cores if name in fresh}
        return plan_with_ranks(infos, settings, element_size, ranks)

    def set_bits(self, bits: float) -> None:
        """Collective among all ranks. A step that has begun ends with the budget that it began with."""
        engine = self._engine()
        with on_every_rank():
            if engine.settings.store:
                raise LowRankError(FIXED_AT_SITES)
            if engine.settings.bits == AUTO:
                raise LowRankError("The budget follows the link, since 'bits' is \"auto\". Cap it with 'max_bits'.")
            if not isinstance(read_settings({"bits": bits}).bits, int | float):
                raise LowRankError(f"set_bits was given {bits!r}. Give it a number above 0, such as 0.5.")
            self.plan(bits)
        require_agreement({"the budget": bits}, "Give set_bits the same number on every rank.")
        engine.strategy.catch_up()
        if any(gather_json(engine.pending is not None)):
            self.deferred = bits
        else:
            self.change(bits, _SET)

    def follow_new_settings(self) -> None:
        """After a load. The checkpoint was saved with another budget in its settings."""
        engine, bits = self._engine(), None
        if isinstance(schedule := engine.settings.bits, tuple):
            bits = next(each for step, each in reversed(schedule) if step <= engine.strategy.common_steps)
        self.change(bits, "the settings are new")

    def resume(self, bits: float | None) -> None:
        """Go on with the budget of a checkpoint, whose ranks the engine has already."""
        if bits != self.bits:
            self._engine().adopt(self.plan(bits, keeps_ranks=True))
        self.bits, self.deferred, self._auto = bits, None, None

    def change(self, bits: float | None, reason: str) -> None:
        """Call it between steps. `None` stands for the budget that the settings begin with."""
        engine, plan = self._engine(), self.plan(bits)
        before, self.bits, self.deferred = engine.plan, bits, None
        if (plan.budget, plan.ranks, plan.average_bytes) != (before.budget, before.ranks, before.average_bytes):
            engine.adopt(plan)
        step, budgets = engine.strategy.common_steps, engine.stats.budgets
        if not budgets or budgets[max(budgets)] != plan.stated_bits:
            budgets[step] = plan.stated_bits
            if world_rank() == 0:
                logger.info("After step %d, the budget is %g bits a parameter a step: %s.", step, budgets[step], reason)

    def after_step(self) -> None:
        """A strategy calls this after each step that all nodes count."""
        engine = self._engine()
        given = engine.settings.bits
        if self.deferred is not None:
            self.change(self.deferred, _SET)
        elif isinstance(given, tuple) and (bits := dict(given).get(engine.strategy.common_steps)):
            self.change(bits, "the setting 'bits' says so")
        elif given == AUTO and (reading := self._new_reading()):
            self._follow_the_link(reading)

    def _new_reading(self) -> Reading | None:
        """The ranks of a node share its link, so the one with the most to send speaks for all."""
        engine = self._engine()
        reading = engine.link.gauge.agreed
        if reading is None or reading is self._last_reading:
            return None
        self._last_reading, mine = reading, torch.tensor(reading, dtype=torch.float64, device="cpu")
        by_rank = engine.layout.topology.neighbours.gather_lists(mine, "the readings of the link")
        return Reading(*map(max, zip(*by_rank)))

    def _follow_the_link(self, reading: Reading) -> None:
        engine = self._engine()
        auto = self._auto = self._auto or AutoBits(self._fewest_bits(), engine.settings.most_auto_bits)
        before = engine.plan.stated_bits
        if (bits := auto.choose(before, reading)) != before:
            self._has_advised = False
            auto.begin_anew()
            self.change(bits, f"the link carries {_rate(auto.basis)}, and {_waiting(auto.basis)}")
        elif auto.is_overloaded and bits == auto.fewest and not self._has_advised and auto.has_settled:
            self._has_advised = True
            if world_rank() == 0:
                logger.warning(_advice(engine, auto.basis, bits))

    def _fewest_bits(self) -> float:
        """A small model's vectors may leave no room for the usual floor."""
        settings = self._engine().settings
        bits = FEWEST_LOCAL_BITS if settings.local_steps else FEWEST_BITS
        while bits < settings.most_auto_bits:
            try:
                self.plan(bits)
                return bits
            except LowRankError:
                bits = float(f"{bits * LEAST_RISE:.2g}")
        return bits


def _rate(reading: Reading) -> str:
    return f"{8e-6 * reading.rate:,.1f} Mbit/s" if reading.transfer else "more than can be measured"


def _waiting(reading: Reading) -> str:
    return f"waiting for it adds {reading.waiting / reading.work:.0%} to a step"


def _advice(engine: Engine, reading: Reading, bits: float) -> str:
    fact = (
        f"The link carries {_rate(reading)}, and at {bits:.3g} bits {_waiting(reading)}. 'auto' goes no lower, since "
        "the cost of that in tokens is not known."
    )
    if engine.settings.local_steps:
        return f"{fact} Take more tokens a step, or raise 'local_steps' and give 'bits' a number."
    fitting = bits * BACKGROUND_SHARE * reading.work / reading.transfer
    local_bits = min(MOST_ADVISED_BITS, max(FEWEST_LOCAL_BITS, fitting))
    gain = (reading.work + reading.waiting) / max(reading.work, reading.transfer * local_bits / bits)
    return (
        f"{fact} With 'local_steps' {ADVISED_LOCAL_STEPS} and 'bits' {local_bits:.2g}, steps would be about "
        f"{gain:.1f} times as fast, and more of them would be needed. lowrank plan weighs the two."
    )
