"""What a checkpoint holds besides tensors. Every stored key is written out here, so that no renaming can change it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lowrank_core.binding import Binding, Place, Places
from lowrank_core.comm.collectives import world_rank
from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.budget import Plan, make_plan
from lowrank_core.planning.chunks import natural_order
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.planning.schedule import Clock
from lowrank_core.planning.selection import select_rules
from lowrank_core.settings import Settings
from lowrank_core.stats import Stats

Facts = dict[str, Any]


def describe(binding: Binding) -> Facts:
    engine = binding.engine
    return {
        "bits": binding.budget.bits,
        "rank": world_rank(),
        "node": engine.layout.topology.node,
        "nodes": engine.layout.topology.nodes,
        "seed": engine.settings.seed,
        "expected": [engine.expected_clip, engine.expected_loss_scale],
        "peak_norm": engine.peak_norm,
        "stats": _stored_stats(engine.stats),
        "structure": _structure(engine),
        "ranks_from": _what_decides_ranks(engine),
        "missed": {name: role.missed for name, role in engine.roles.items() if role.missed},
        "updates": {shard.name: int(count) for shard, count in engine.parts.counts.views.items()},
        "untrained": [shard.name for shard in engine.layout.shards if shard.name not in engine.roles],
        "rule": engine.settings.rule,
        "rules": engine.plan.rules,
        "clocks": {name: stored_clock(clock) for name, clock in engine.strategy.clocks().items()},
        "recent_passes": list(engine.forecast.recent_passes),
        "changing_buffers": engine.parts.buffers.changing,
    }


def restore_facts(engine: Engine, facts: Facts) -> None:
    expected_clip, expected_loss_scale = facts["expected"]
    engine.resume(_read_stats(facts["stats"]), expected_clip, expected_loss_scale, facts["peak_norm"])
    engine.strategy.resume_clocks({name: read_clock(clock) for name, clock in facts["clocks"].items()})
    for shard, count in engine.parts.counts.views.items():
        count.fill_(facts["updates"][shard.name])
    engine.forecast.resume(facts["recent_passes"])  # It decides in which order micro-batches are added.
    engine.parts.buffers.add_changing(facts["changing_buffers"])


def saved_step(facts: Facts) -> int:
    """Return a count of steps that is the same on every node. With local steps, each skips by itself."""
    return facts["local"]["steps"] if "local" in facts else facts["stats"]["steps"]


def saved_settings(binding: Binding, facts: Facts) -> Settings:
    """Return the settings to go on with. A run that began under the rule "adam" needs no setting to keep it."""
    given = binding.given_settings
    return replace(given, rule="adam") if (facts["rule"], given.rule) == ("adam", "eigen") else given


def has_new_budget(engine: Engine, facts: Facts) -> bool:
    """Return whether the user has changed the settings. If not, the run goes on with the budget that it had reached."""
    is_fixed = bool(engine.settings.store) and facts["bits"] is not None  # Sites all have the settings' budget.
    return is_fixed or facts["ranks_from"] not in (None, _what_decides_ranks(engine))


def saved_places(binding: Binding, settings: Settings, facts: Facts) -> Places:
    """Return what the run was training when it was saved. That may differ from what is frozen now."""
    engine, saved, held = binding.engine, facts["structure"], set(binding.held)
    is_local = engine.settings.local_steps is not None
    if is_local != ("local" in facts):
        raise LowRankError(
            f"The checkpoint is of a run {'without' if is_local else 'with'} local steps, whose optimizer has other "
            f"state. {'Remove' if is_local else 'Set'} 'local_steps', or load the weights only."
        )
    shards = {shard.name: shard for shard in engine.layout.shards if shard.param in held}
    for name in sorted(saved.keys() | engine.roles.keys() - set(facts["untrained"])):
        then = saved[name][1:] if name in saved else "not trained"
        now = list(shards[name].info.shape) if name in shards else "not trained"
        if then != now:
            raise LowRankError(
                f"The checkpoint is of a different model: {name} is {then} there, and {now} here. Use the same model, "
                "or load the weights only."
            )
    kept_rules = _rules_to_keep(binding, settings, [shards[name] for name in saved], facts)
    ranks = {name: rank for name, (rank, *_) in saved.items()}
    if not is_local and facts["ranks_from"] != (deciding := _what_decides_ranks(engine)):
        infos = sorted((shards[name].info for name in saved), key=natural_order)
        plan = make_plan(infos, settings, engine.layout.gradient_dtype.itemsize)
        _check_ranks(plan, ranks, deciding, facts["ranks_from"])
    return {shards[n].key: Place(rank, facts["missed"].get(n, 0), kept_rules.get(n)) for n, rank in ranks.items()}


def _rules_to_keep(binding: Binding, settings: Settings, shards: Sequence[Shard], facts: Facts) -> dict[str, str]:
    """Return the saved rules that the settings no longer give. A run may have such rules only from its own past."""
    if any(role.optimizer for role in binding.engine.roles.values()):
        return {}
    groups = {param: group for group in binding.groups() for param in group["params"]}
    infos = [
        replace(s.info, rule=groups[s.param].get("rule"), use_muon=groups[s.param].get("use_muon")) for s in shards
    ]
    now, saved = select_rules(infos, settings), facts["rules"]
    differing = {name: saved[name] for name, rule in now.items() if saved[name] != rule}
    by_shape = select_rules([replace(info, is_hidden=True) for info in infos], settings)
    for name, rule in sorted(differing.items(), key=lambda item: item[1] != facts["rule"]):
        if rule != by_shape[name]:
            raise LowRankError(
                f"{name} has {rule.title()} in the checkpoint and {now[name].title()} now. Use the 'rule' that the run "
                "began with, or load the weights only."
            )
    return differing


def _check_ranks(plan: Plan, saved: dict[str, int], now: Facts, then: Facts | None) -> None:
    """Cores follow a new budget to another rank. Nothing turns dense or compressed, or changes its eigenbases' rank."""
    ranks = plan.ranks
    differing = sorted(name for name in saved if saved[name] != ranks.get(name, 0))
    if then is not None and all(then[key] == now[key] for key in ("patterns", "preset", "codec")):
        with_own_bases = [name for name in differing if saved[name] and isinstance(plan.matrices.get(name), EigenPlan)]
        differing = with_own_bases if any(now["ranks"]) else []
    if not differing:
        return
    name = differing[0]
    difference = f"{name} has rank {saved[name] or 'dense'} in the checkpoint and {ranks.get(name, 'dense')} now."
    if then is not None:
        raise LowRankError(
            f"{difference} That is fixed for a run. Use the settings that it began with, of which 'bits' may change."
        )
    if world_rank() == 0:  # It does not say which settings it was made with.
        warnings.warn(f"{difference} The run goes on with the checkpoint's ranks.", stacklevel=1)


def _what_decides_ranks(engine: Engine) -> Facts:
    settings = engine.settings
    first = settings.budget(engine.layout.gradient_dtype.itemsize)
    return {
        "bits": f"{settings.bits} from {first}" if isinstance(settings.bits, str | tuple) else first,
        "ranks": [settings.rank, settings.embedding_rank],
        "refresh": [settings.refresh_every, settings.embedding_refresh_every],
        "patterns": [list(settings.compress), list(settings.dense)],
        "wire_bits": settings.wire_bits,
        "preset": settings.preset,
        "codec": settings.codec,
    }


def _structure(engine: Engine) -> dict[str, list[int]]:
    """For each trained parameter, the rank (0 if dense), then the shape."""
    ranks = engine.plan.ranks
    return {shard.name: [ranks.get(shard.name, 0), *shard.info.shape] for shard in engine.shards}


def _stored_stats(stats: Stats) -> Facts:
    return {
        "steps": stats.steps,
        "skipped_steps": stats.skipped_steps,
        "refreshes": stats.refreshes,
        "repairs": stats.repairs,
        "rejected_syncs": stats.rejected_syncs,
        "bytes_by_kind": stats.bytes_by_kind,
        "dense_bytes": stats.dense_bytes,
        "grad_norm": stats.grad_norm,
        "captured": stats.captured,
        "budgets": stats.budgets,
    }


def _read_stats(stored: Facts) -> Stats:
    return Stats(
        steps=stored["steps"],
        skipped_steps=stored["skipped_steps"],
        refreshes=stored["refreshes"],
        repairs=stored["repairs"],
        rejected_syncs=stored["rejected_syncs"],
        bytes_by_kind=stored["bytes_by_kind"],
        dense_bytes=stored["dense_bytes"],
        grad_norm=stored["grad_norm"],
        captured=stored["captured"],
        budgets={int(step): bits for step, bits in stored["budgets"].items()},
    )


def stored_clock(clock: Clock) -> Facts:
    return {
        "credit": clock.credit,
        "side": clock.side,
        "rate": clock.rate,
        "refreshed_at": clock.refreshed_at,
        "refreshes": clock.refreshes,
    }


def read_clock(stored: Facts) -> Clock:
    return Clock(
        credit=stored["credit"],
        side=stored["side"],
        rate=stored["rate"],
        refreshed_at=stored["refreshed_at"],
        refreshes=stored["refreshes"],
    )
