"""What a checkpoint holds besides tensors. Every stored key is written out here, so that no renaming can change it."""

from collections.abc import Sequence
from typing import Any

from lowrank_core.binding import Binding, Places
from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError
from lowrank_core.planning.budget import make_plan
from lowrank_core.planning.parcels import natural_order
from lowrank_core.planning.schedule import Clock
from lowrank_core.planning.selection import Parameter
from lowrank_core.stats import Stats

Facts = dict[str, Any]


def describe(engine: Engine) -> Facts:
    clocks = zip(engine.matrices, engine.schedule.clocks)
    return {
        "node": engine.layout.topology.node,
        "nodes": engine.layout.topology.nodes,
        "seed": engine.settings.seed,
        "expected": [engine.expected_clip, engine.expected_loss_scale],
        "peak_norm": engine.peak_norm,
        "stats": _stored_stats(engine.stats),
        "structure": _structure(engine),
        "ranks_from": _what_decides_ranks(engine),
        "missed": {name: role.missed for name, role in engine.roles.items() if role.missed},
        "untrained": [shard.name for shard in engine.layout.shards if shard.name not in engine.roles],
        "muon": sorted(engine.plan.muon),
        "clocks": {shard.name: _stored_clock(clock) for batch, clock in clocks for shard in batch.shards},
        "recent_passes": list(engine.habits.recent_passes),
        "holding_steps": engine.habits.holding_steps,
    }


def restore_facts(engine: Engine, facts: Facts) -> None:
    expected_clip, expected_loss_scale = facts["expected"]
    engine.resume(_read_stats(facts["stats"]), expected_clip, expected_loss_scale, facts.get("peak_norm", 0.0))
    clocks = [[_read_clock(facts["clocks"][shard.name]) for shard in batch.shards] for batch in engine.matrices]
    engine.schedule.resume(clocks)
    # These decide in which order micro-batches are added. A checkpoint need not have them.
    engine.habits.resume(facts.get("recent_passes", []), facts.get("holding_steps", 0))


def saved_step(facts: Facts) -> int:
    """The same on every node. With local steps, each skips by itself."""
    return facts["local"]["steps"] if "local" in facts else facts["stats"]["steps"]


def saved_places(binding: Binding, facts: Facts) -> Places:
    """What the run was training when it was saved. That may differ from what it began with, and what is frozen now."""
    engine, saved, held = binding.engine, facts["structure"], binding.held
    is_local = engine.settings.local_steps is not None
    if is_local != ("local" in facts):
        raise LowRankError(
            f"The checkpoint is of a run {'without' if is_local else 'with'} local steps, whose optimizer has other "
            f"state. {'Remove' if is_local else 'Set'} 'local_steps', or load the weights only."
        )
    shards = {shard.name: shard for shard in engine.layout.shards if shard.param in held}
    for name in sorted(saved.keys() | engine.roles.keys() - set(facts.get("untrained", []))):
        then = saved[name][1:] if name in saved else "not trained"
        now = list(shards[name].info.shape) if name in shards else "not trained"
        if then != now:
            raise LowRankError(
                f"The checkpoint is of a different model: {name} is {then} there, and {now} here. Use the same model, "
                "or load the weights only."
            )
    ranks = {name: rank for name, (rank, *_) in saved.items()}
    if not is_local and facts.get("ranks_from") != _what_decides_ranks(engine):
        _check_ranks(engine, sorted((shards[name].info for name in saved), key=natural_order), ranks)
    return {shards[name].param: (rank, facts.get("missed", {}).get(name, 0)) for name, rank in ranks.items()}


def check_rules(engine: Engine, facts: Facts) -> None:
    if differing := engine.plan.muon ^ set(facts.get("muon", [])):
        rules = ("Adam", "Muon") if min(differing) in engine.plan.muon else ("Muon", "Adam")
        raise LowRankError(
            f"{min(differing)} has {rules[0]} in the checkpoint and {rules[1]} now. Use the 'rule' that the run began "
            "with, or load the weights only."
        )


def _check_ranks(engine: Engine, trained: Sequence[Parameter], saved: dict[str, int]) -> None:
    """The settings must give the saved ranks, now or as version 1 read them."""
    arguments = trained, engine.settings, engine.layout.gradient_dtype.itemsize
    compressed, now = {name: rank for name, rank in saved.items() if rank}, make_plan(*arguments).ranks
    if compressed == now or compressed == make_plan(*arguments, as_version_1=True).ranks:
        return
    name = min(name for name in saved if saved[name] != now.get(name, 0))
    raise LowRankError(
        f"{name} has rank {saved[name] or 'dense'} in the checkpoint and {now.get(name, 'dense')} now. Ranks are fixed "
        "for a run: use the settings that it began with, or load the weights only."
    )


def _what_decides_ranks(engine: Engine) -> Facts:
    settings = engine.settings
    return {
        "compression": settings.compression and settings.compression / engine.layout.gradient_dtype.itemsize,
        "ranks": [settings.rank, settings.embedding_rank],
        "refresh": [settings.refresh_every, settings.embedding_refresh_every],
        "patterns": [list(settings.compress), list(settings.dense)],
        "wire_bits": settings.wire_bits,
        "preset": settings.preset,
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
    }


def _read_stats(stored: Facts) -> Stats:
    return Stats(
        steps=stored["steps"],
        skipped_steps=stored["skipped_steps"],
        refreshes=stored["refreshes"],
        repairs=stored["repairs"],
        rejected_syncs=stored.get("rejected_syncs", 0),
        bytes_by_kind=stored["bytes_by_kind"],
        dense_bytes=stored["dense_bytes"],
        grad_norm=stored["grad_norm"],
        captured=stored["captured"],
    )


def _stored_clock(clock: Clock) -> Facts:
    return {
        "credit": clock.credit,
        "side": clock.side,
        "rate": clock.rate,
        "refreshed_at": clock.refreshed_at,
        "refreshes": clock.refreshes,
    }


def _read_clock(stored: Facts) -> Clock:
    return Clock(
        credit=stored["credit"],
        side=stored["side"],
        rate=stored["rate"],
        refreshed_at=stored["refreshed_at"],
        refreshes=stored["refreshes"],
    )
