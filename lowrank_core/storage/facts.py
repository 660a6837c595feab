"""What a checkpoint holds besides tensors. Every stored key is written out here, so that no renaming can change it."""

from collections.abc import Sequence
from typing import Any

from lowrank_core.engine.engine import Engine
from lowrank_core.errors import LowRankError
from lowrank_core.planning.budget import Plan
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


def check_structure(engine: Engine, facts: Facts) -> None:
    saved, current = facts["structure"], _structure(engine)
    for name in sorted(saved.keys() | current.keys()):
        then, now = saved.get(name), current.get(name)
        if then is None or now is None or then[1:] != now[1:]:
            raise LowRankError(
                f"The checkpoint is of a different model: {name} is {then[1:] if then else 'not trained'} there, and "
                f"{now[1:] if now else 'not trained'} here. Use the same model, or load the weights only."
            )
    if differing := engine.plan.muon ^ set(facts.get("muon", [])):
        rules = ("Adam", "Muon") if min(differing) in engine.plan.muon else ("Muon", "Adam")
        raise LowRankError(
            f"{min(differing)} has {rules[0]} in the checkpoint and {rules[1]} now. Use the 'rule' that the run began "
            "with, or load the weights only."
        )
    for name in current:
        if saved[name] != current[name]:
            raise LowRankError(
                f"{name} has rank {saved[name][0] or 'dense'} in the checkpoint and {current[name][0] or 'dense'} now. "
                "Ranks are fixed for a run: use the settings that it began with, or load the weights only."
            )


def structure(trained: Sequence[Parameter], plan: Plan) -> dict[str, list[int]]:
    """For each parameter, the rank (0 if dense), then the shape."""
    ranks = {name: matrix.rank for name, matrix in plan.matrices.items()}
    return {parameter.name: [ranks.get(parameter.name, 0), *parameter.shape] for parameter in trained}


def _structure(engine: Engine) -> dict[str, list[int]]:
    return structure([shard.info for shard in engine.shards], engine.plan)


def _stored_stats(stats: Stats) -> Facts:
    return {
        "steps": stats.steps,
        "skipped_steps": stats.skipped_steps,
        "refreshes": stats.refreshes,
        "repairs": stats.repairs,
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
