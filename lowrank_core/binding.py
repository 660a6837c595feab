"""An optimizer's hold on a model. An engine is made for one set of parameters, and replaced when that set changes."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .budget_changes import BudgetChanges
from .comm.agreement import gather_json, on_every_rank, require_agreement
from .engine import handover
from .engine.engine import Engine
from .engine.handover import Kept
from .engine.parts import Parts, Role
from .engine.pending import Averages
from .engine.vote import Intent, Vote
from .errors import LowRankError, needing_the_sites_extra
from .layout.shard import Key, Layout, Shard
from .own_parameters import OwnParameters
from .planning.budget import Plan, make_plan, plan_with_ranks
from .planning.chunks import natural_order
from .planning.selection import Parameter
from .planning.syncs import plan_syncs
from .settings import Settings
from .strategies.every_step.strategy import EveryStep
from .strategies.local_steps.strategy import LocalSteps
from .watch import parameters_of

LayOut = Callable[[Collection[Tensor]], Layout]
"""A back end gives this. It takes over the gradients of these parameters, in the model as it is now. Collective."""
Groups = list[dict[str, Any]]


class Place(NamedTuple):
    """How a run has been training a parameter."""

    rank: int
    """It is 0 for a dense parameter."""
    missed: int
    """The steps of the run for which the parameter was frozen, or not yet there."""
    rule: str | None = None
    """Left out, the settings and the parameter's group decide."""


Places = Mapping[Key, Place]


class Binding:
    def __init__(
        self, groups: Callable[[], Groups], settings: Settings, lay_out: LayOut, script_optimizers: Sequence[Optimizer]
    ) -> None:
        """Collective. `groups` gives the optimizer's parameter groups, as they are then."""
        self.groups, self._settings, self._lay_out = groups, settings, lay_out
        self.given_settings = settings
        """The engine's differ from these after a checkpoint of another rule has been loaded."""
        self._script_optimizers = script_optimizers
        self.frozen: dict[Key, Kept] = {}
        """The state of parameters that are frozen for now, in host memory."""
        self.own = OwnParameters()
        self._names: dict[Tensor, str] = {}
        """The names of all parameters that the model has had."""
        self._saved_rules: dict[Key, str] = {}
        self._has_old_ranks = False
        self._answered: Vote | None = None
        self.budget = BudgetChanges(lambda: self.engine, lambda: [each.info for each in self.frozen.values()])
        self.engine: Engine = self._build([param for param in self._group_of if param.requires_grad], {}, {}, steps=0)
        self.is_open = True
        self.engine.stats.budgets[0] = self.engine.plan.stated_bits

    def prepare(self, intent: Intent) -> Averages:
        """Collective. Return the engine's averages, for the parameters that are to be trained now.

        A change is announced in the step's vote, so all ranks turn to it at the same point. That step is sent twice.
        """
        if not self.is_open:
            self._follow(self._wanted_anywhere())
        self.engine.layout.gradients.drop_spent()
        averages = self.engine.prepare(replace(intent, changed=not self._fits(self._wanted())))
        if not averages.vote.intent.changed or averages.vote.is_void or averages.vote is self._answered:
            return averages
        self._answered, wanted = averages.vote, self._wanted_anywhere()
        if not wanted or all(gather_json(self._fits(wanted))):
            return averages
        self._follow(wanted)
        return self.engine.prepare(intent)

    @contextmanager
    def trying(self, settings: Settings, places: Places, bits: float | None, has_old_ranks: bool) -> Iterator[None]:
        """Collective, between steps. Train these from a blank state; but if the block fails, go on as before.

        `has_old_ranks` says whether the places are from other settings, and are about to change.
        """
        bits_before, self.budget.bits, self._has_old_ranks = self.budget.bits, bits, has_old_ranks
        before, kept = self.places, handover.kept_by(self.engine)
        settings_before, rules_before, self._settings = self._settings, self._saved_rules, settings
        self._saved_rules = {key: place.rule for key, place in places.items() if place.rule}
        self._replace({key.param for key in places}, places)
        self._has_old_ranks = False
        try:
            yield
        except Exception:
            self._settings, self._saved_rules, self.budget.bits = settings_before, rules_before, bits_before
            self._replace({key.param for key in before}, before)
            handover.inherit_state(self.engine, kept)
            raise

    def close(self) -> None:
        self.engine.close()
        self.is_open = False

    @property
    def held(self) -> Collection[Tensor]:
        """Return the optimizer's parameters, frozen ones too, but for those that are each rank's own."""
        return [param for param in self._group_of if param not in self.own.names]

    @property
    def places(self) -> Places:
        ranks, roles = self.engine.plan.ranks, self.engine.roles
        return {
            shard.key: Place(ranks.get(shard.name, 0), roles[shard.name].missed, self._saved_rules.get(shard.key))
            for shard in self.engine.shards
        }

    @property
    def _group_of(self) -> dict[Tensor, int]:
        return {param: index for index, group in enumerate(self.groups()) for param in group["params"]}

    def _fits(self, wanted: set[Tensor]) -> bool:
        engine, group_of = self.engine, self._group_of
        trained = {shard.param: engine.roles[shard.name].group for shard in engine.shards}
        return trained == {param: group_of[param] for param in wanted} and engine.layout.is_current()

    def _wanted(self) -> set[Tensor]:
        """As for AdamW, a parameter that is frozen after its backward pass still takes that step."""
        gradients, present = self.engine.layout.gradients, {shard.param for shard in self.engine.layout.shards}
        with_gradient = {shard.param for shard in self.engine.shards if gradients.has(shard.name)}
        wanted = {param for param in self.held if param.requires_grad or param in with_gradient}
        return {param for param in wanted if param in present or param not in self._names}

    def _wanted_anywhere(self) -> set[Tensor]:
        held, wanted, holders = list(self.held), self._wanted(), self.engine.layout.topology.holders
        sizes = [len(group["params"]) for group in self.groups()]
        require_agreement({"the sizes of the parameter groups": sizes}, among=holders)
        everyones = gather_json([index for index, param in enumerate(held) if param in wanted], holders)
        return {held[index] for indices in everyones for index in indices}

    def _follow(self, wanted: set[Tensor]) -> None:
        old, was_open = self.engine, self.is_open
        if was_open:
            old.strategy.before_parameters_change()
        current = handover.kept_by(old)
        kept = self.frozen | current
        if was_open:
            old.layout.topology.reservation.set_busy(False)
        frozen = handover.set_aside(old, {key: each for key, each in current.items() if key.param not in wanted})
        places = {key: Place(each.rank, old.stats.steps - each.steps) for key, each in kept.items()}
        self._replace(wanted, places, kept)
        trained = {shard.key: shard.info.shape for shard in self.engine.shards}
        fitting = {key: each for key, each in kept.items() if trained.get(key) == each.info.shape}
        handover.inherit_state(self.engine, fitting)
        if was_open:
            handover.inherit_gradients(self.engine, old)
        if len(fitting) < len(trained) or not fitting.keys() <= current.keys():
            self.engine.peak_norm = 0.0  # More parameters have a larger norm, which is no spike.
        self.frozen = {key: each for key, each in self.frozen.items() if key not in trained} | frozen
        if not fitting.keys() <= current.keys():  # What has thawed may have the ranks of an earlier budget.
            self.budget.deferred = self.budget.deferred or self.budget.bits

    def _replace(self, trained: Collection[Tensor], places: Places, kept: Mapping[Key, Kept] = {}) -> None:
        old = self.engine
        self.close()
        self.engine = self._build(trained, places, kept, old.stats.steps)
        self.is_open = True
        self.engine.follow(old)

    @torch.no_grad()
    def _build(self, trained: Collection[Tensor], places: Places, kept: Mapping[Key, Kept], steps: int) -> Engine:
        """A parameter with no place gets the rank that it would have had from the start, and has missed all `steps`."""
        layout, group_of = self._lay_out(set(trained)), self._group_of
        layout.topology.set_timeout(self._settings.link_timeout)
        with ExitStack() as on_failure:
            on_failure.push(layout.patches)
            with on_every_rank():
                self.own.names = {param: name for name, param in layout.own_parameters.items()}
                shards = self._shards_of(set(trained) - self.own.names.keys(), layout)
                for shard in shards:
                    shard.info = self._with_rule(shard, self.groups()[group_of[shard.param]])
                reshaped = [s for s in shards if s.key in kept and kept[s.key].info.shape != s.info.shape]
                placed = {s.name: places[s.key] for s in shards if s.key in places and s not in reshaped}
                plan_with = partial(self._plan, shards, kept, layout)
                ranks = {name: place.rank for name, place in placed.items()}
                plan = plan_with(self._settings.at(self.budget.bits), ranks)
                dense = {shard.name: 0 for shard in shards if shard.name not in plan.matrices}
                first_plan = plan
                if self.budget.bits is not None or self._has_old_ranks:
                    with suppress(LowRankError):  # A part of the model may not fit the settings by itself.
                        first_plan = plan_with(self._settings, dense)
                self._check_schedule(plan_with)
            missed = {name: place.missed for name, place in placed.items()}
            owner = {param: each for each in self._script_optimizers for param in parameters_of(each)}
            roles = {s.name: Role(group_of[s.param], missed.get(s.name, steps), owner.get(s.param)) for s in shards}
            agree = partial(require_agreement, among=layout.topology.holders)
            agree({f"the shape of {shard.name}": shard.info.shape for shard in shards})
            agree({f"the group of {name}": role.group for name, role in roles.items()})
            agree({f"the rule of {name}": rule for name, rule in plan.rules.items()})
            engine = _engine_for(Parts(layout, plan, self._settings, roles, first_plan), self.groups)
            engine.parts.after_step = self.budget.after_step
            engine.connect()
            on_failure.pop_all()
        if reshaped and steps:
            warnings.warn(f"{reshaped[0].name} has changed its shape, so its moments begin anew.", stacklevel=1)
        self._names |= {shard.param: shard.name for shard in layout.shards}
        return engine

    def _check_schedule(self, plan_with: Callable[[Settings, dict[str, int]], Plan]) -> None:
        """Raise at the start for a budget that a schedule would reach only later."""
        if isinstance(schedule := self._settings.bits, tuple) and not self._names:
            plan_with(self._settings.at(min(bits for _, bits in schedule)), {})

    def _with_rule(self, shard: Shard, group: Mapping[str, Any]) -> Parameter:
        if self._script_optimizers:
            return shard.info
        if saved := self._saved_rules.get(shard.key):
            return replace(shard.info, rule=saved, use_muon=saved == "muon")
        return replace(shard.info, rule=group.get("rule"), use_muon=group.get("use_muon"))

    def _shards_of(self, trained: set[Tensor], layout: Layout) -> list[Shard]:
        """A parameter that was deleted from the model is left out."""
        untrained = {shard.name for shard in layout.shards if shard.param not in trained}
        for param in trained - {shard.param for shard in layout.shards}:
            if param not in self._names:
                raise LowRankError(
                    "The optimizer holds a tensor that is not a parameter of the model. Register it in the model, and "
                    "collect parameters after the model has been sharded."
                )
            if self._names[param] in untrained:
                raise LowRankError(
                    f"The model's {self._names[param]} is no longer the tensor that the optimizer holds, so it would "
                    "not be trained. Make the optimizer after sharding, after replacing layers, and after a load with "
                    "assign=True."
                )
        for shard in layout.shards:
            if shard.param in trained and shard.param.is_complex():
                raise LowRankError(
                    f"{shard.name} is complex, and lowrank trains real parameters only. Store it as torch.view_as_real "
                    "gives it, and call torch.view_as_complex in the forward pass."
                )
        if len(untrained) == len(layout.shards):
            raise LowRankError("The optimizer has no trainable parameter. Set requires_grad on some before this.")
        return [shard for shard in layout.shards if shard.param in trained]

    def _plan(
        self, shards: list[Shard], kept: Mapping[Key, Kept], layout: Layout, settings: Settings, ranks: dict[str, int]
    ) -> Plan:
        infos = sorted((shard.info for shard in shards), key=natural_order)
        element_size = layout.gradient_dtype.itemsize
        if settings.local_steps is not None:
            if not layout.replicated and layout.topology.nodes > 1 and not settings.store:
                raise LowRankError(
                    f"With local steps each node trains a whole model, but this one is {layout.name}, across "
                    f"{layout.topology.nodes} nodes. Give FSDP a mesh of (nodes, ranks_per_node), for FSDP1 with "
                    "HYBRID_SHARD. If all these ranks are one node, set 'node_size' to their number."
                )
            return plan_syncs(infos, settings, element_size)
        if len(ranks) < len(shards):
            # With those that are frozen for now, which the settings' patterns may name.
            known = {each.info.name: each.info for each in kept.values()} | {info.name: info for info in infos}
            ranks = make_plan(list(known.values()), settings, element_size).ranks | ranks
        return plan_with_ranks(infos, settings, element_size, ranks)


def _engine_for(parts: Parts, groups: Callable[[], Groups]) -> Engine:
    if not parts.settings.store:
        return Engine(EveryStep(parts) if parts.settings.local_steps is None else LocalSteps(parts))
    with on_every_rank(), needing_the_sites_extra():
        from .sites.strategy import SiteSteps
    return Engine(SiteSteps(parts, groups))
