"""An optimizer's hold on a model. An engine is made for one set of parameters, and replaced when that set changes."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .comm.agreement import gather_json, on_every_rank, require_agreement
from .engine import handover
from .engine.engine import Engine
from .engine.exchange import Averages
from .engine.handover import Kept
from .engine.parts import Role
from .engine.vote import Intent, Vote
from .errors import LowRankError
from .layout.shard import Layout, Shard
from .local.engine import LocalEngine
from .planning.budget import Plan, make_plan, plan_with_ranks
from .planning.parcels import natural_order
from .planning.syncs import SyncPlan, plan_syncs
from .settings import Settings
from .sites.engine import SiteEngine

LayOut = Callable[[Collection[Tensor]], Layout]
"""A back end's. Takes over the gradients of these parameters, in the model as it is now. Collective."""
Groups = list[dict[str, Any]]
Places = Mapping[Tensor, tuple[int, int]]
"""For a parameter, its rank (0 if dense) and the steps of the run that it has missed."""


class Binding:
    def __init__(
        self, groups: Callable[[], Groups], settings: Settings, lay_out: LayOut, nodes_own: Sequence[Optimizer]
    ) -> None:
        """Collective. `groups` gives the optimizer's parameter groups, as they are then. `nodes_own` step some."""
        self._groups, self._settings, self._lay_out, self._nodes_own = groups, settings, lay_out, nodes_own
        self._set_aside: dict[Tensor, Kept] = {}
        """The state of parameters that are frozen for now, in host memory."""
        self._names: dict[Tensor, str] = {}
        """Of all that the model has had."""
        self._answered: Vote | None = None
        self.engine = self._build([param for param in self._group_of if param.requires_grad], {}, {}, steps=0)
        self.is_open = True

    def prepare(self, intent: Intent) -> Averages:
        """Collective. The engine's, for the parameters that are to be trained now.

        A change is announced in the step's vote, so all ranks turn to it at the same point. That step is sent twice.
        """
        if not self.is_open:
            self._follow(self._wanted_anywhere())
        wanted = self._wanted()
        has_gradient = any(param.grad is not None for param in wanted)
        averages = self.engine.prepare(replace(intent, has_gradient=has_gradient, changed=not self._fits(wanted)))
        agreed = averages.vote.intent
        if not agreed.changed or averages.vote is self._answered:
            return averages
        self._answered, wanted = averages.vote, self._wanted_anywhere()
        if not wanted or all(gather_json(self._fits(wanted))):
            return averages
        self._follow(wanted)
        return self.engine.prepare(replace(intent, has_gradient=agreed.has_gradient))

    @contextmanager
    def trying(self, places: Places) -> Iterator[None]:
        """Collective, between steps. Train these from a blank state; but if the block fails, go on as before."""
        before, kept = self.places, handover.kept_by(self.engine)
        self._replace(places, places)
        try:
            yield
        except Exception:
            self._replace(before, before)
            handover.inherit_state(self.engine, kept)
            raise
        self._set_aside = {}

    def close(self) -> None:
        self.engine.close()
        self.is_open = False

    @property
    def held(self) -> Collection[Tensor]:
        """The optimizer's parameters, frozen ones too."""
        return self._group_of.keys()

    @property
    def places(self) -> Places:
        ranks, roles = self.engine.plan.ranks, self.engine.roles
        return {shard.param: (ranks.get(shard.name, 0), roles[shard.name].missed) for shard in self.engine.shards}

    @property
    def _group_of(self) -> dict[Tensor, int]:
        return {param: index for index, group in enumerate(self._groups()) for param in group["params"]}

    def _fits(self, wanted: set[Tensor]) -> bool:
        engine, group_of = self.engine, self._group_of
        trained = {shard.param: engine.roles[shard.name].group for shard in engine.shards}
        return trained == {param: group_of[param] for param in wanted} and engine.layout.is_current()

    def _wanted(self) -> set[Tensor]:
        """As for AdamW, a parameter that is frozen after its backward pass still takes that step."""
        arrivals, present = self.engine.arrivals, {shard.param for shard in self.engine.layout.shards}
        with_gradient = {shard.param for shard in self.engine.shards if shard.name in arrivals}
        wanted = {param for param in self.held if param.requires_grad or param in with_gradient}
        return {param for param in wanted if param in present or param not in self._names}

    def _wanted_anywhere(self) -> set[Tensor]:
        require_agreement({"the sizes of the parameter groups": [len(group["params"]) for group in self._groups()]})
        held, wanted = list(self.held), self._wanted()
        everyones = gather_json([index for index, param in enumerate(held) if param in wanted])
        return {held[index] for indices in everyones for index in indices}

    def _follow(self, wanted: set[Tensor]) -> None:
        old, was_open = self.engine, self.is_open
        if was_open:
            old.before_parameters_change()
        current = handover.kept_by(old)
        kept = self._set_aside | current
        if was_open:
            old.layout.topology.lease.set_busy(False)
        places = {param: (each.rank, old.stats.steps - each.steps) for param, each in kept.items()}
        self._replace(wanted, places, kept)
        trained = {shard.param: shard.info.shape for shard in self.engine.shards}
        fitting = {param: each for param, each in kept.items() if trained.get(param) == each.info.shape}
        handover.inherit_state(self.engine, fitting)
        if was_open:
            handover.inherit_gradients(self.engine, old)
        if len(fitting) < len(trained) or not fitting.keys() <= current.keys():
            self.engine.peak_norm = 0.0  # More parameters have a larger norm, which is no spike.
        frozen = {param: each.on_host() for param, each in current.items() if param not in trained}
        self._set_aside = {param: each for param, each in self._set_aside.items() if param not in trained} | frozen

    def _replace(self, trained: Collection[Tensor], places: Places, kept: Mapping[Tensor, Kept] = {}) -> None:
        old = self.engine
        self.close()
        self.engine = self._build(trained, places, kept, old.stats.steps)
        self.is_open = True
        self.engine.follow(old)

    @torch.no_grad()
    def _build(self, trained: Collection[Tensor], places: Places, kept: Mapping[Tensor, Kept], steps: int) -> Engine:
        """A parameter with no place gets the rank that it would have had from the start, and has missed all `steps`."""
        layout, group_of = self._lay_out(set(trained)), self._group_of
        layout.topology.set_timeout(self._settings.link_timeout)
        with ExitStack() as on_failure:
            on_failure.push(layout.patches)
            with on_every_rank():
                shards = self._shards_of(set(trained), layout)
                for shard in shards:
                    shard.info = replace(shard.info, use_muon=self._groups()[group_of[shard.param]].get("use_muon"))
                reshaped = [s for s in shards if s.param in kept and kept[s.param].info.shape != s.info.shape]
                placed = {s.name: places[s.param] for s in shards if s.param in places and s not in reshaped}
                plan = self._plan(shards, {name: rank for name, (rank, _) in placed.items()}, kept, layout)
            missed = {name: count for name, (_, count) in placed.items()}
            own = {param: each for each in self._nodes_own for group in each.param_groups for param in group["params"]}
            roles = {s.name: Role(group_of[s.param], missed.get(s.name, steps), own.get(s.param)) for s in shards}
            require_agreement({f"the shape of {shard.name}": shard.info.shape for shard in shards})
            require_agreement({f"the group of {name}": role.group for name, role in roles.items()})
            engine = _engine_for(layout, plan, self._settings, roles)
            engine.connect()
            on_failure.pop_all()
        if reshaped and steps:
            warnings.warn(f"{reshaped[0].name} has changed its shape, so its moments begin anew.", stacklevel=1)
        self._names |= {shard.param: shard.name for shard in layout.shards}
        return engine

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
        if len(untrained) == len(layout.shards):
            raise LowRankError("The optimizer has no trainable parameter. Set requires_grad on some before this.")
        return [shard for shard in layout.shards if shard.param in trained]

    def _plan(self, shards: list[Shard], ranks: dict[str, int], kept: Mapping[Tensor, Kept], layout: Layout) -> Plan:
        infos = sorted((shard.info for shard in shards), key=natural_order)
        element_size = layout.gradient_dtype.itemsize
        if self._settings.local_steps is not None:
            if not layout.replicated and layout.topology.nodes > 1 and not self._settings.lighthouse:
                raise LowRankError(
                    f"With local steps each node trains a whole model, but this one is {layout.name}, across "
                    f"{layout.topology.nodes} nodes. Give FSDP a mesh of (nodes, ranks_per_node), for FSDP1 with "
                    "HYBRID_SHARD. If all these ranks are one node, set 'node_size' to their number."
                )
            return plan_syncs(infos, self._settings, element_size)
        if len(ranks) < len(shards):
            # With those that are frozen for now, which the settings' patterns may name.
            known = {each.info.name: each.info for each in kept.values()} | {info.name: info for info in infos}
            ranks = make_plan(list(known.values()), self._settings, element_size).ranks | ranks
        return plan_with_ranks(infos, self._settings, element_size, ranks)


def _engine_for(layout: Layout, plan: Plan, settings: Settings, roles: Mapping[str, Role]) -> Engine:
    if not isinstance(plan, SyncPlan):
        return Engine(layout, plan, settings, roles)
    return (SiteEngine if settings.lighthouse else LocalEngine)(layout, plan, settings, roles)
