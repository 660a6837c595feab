"""A plan, in words."""

import json
from collections.abc import Callable
from typing import Any

from lowrank_core.planning.store_traffic import Traffic
from lowrank_tools import units

from .estimate import Estimate, Hardware
from .to_the_loss import DENSE_WIRE_BYTES

WORTHWHILE = 1.1
"""A smaller speed-up than this is within the estimate's error."""
_IF_IT_RUNS = ("step_seconds", "waiting_seconds", "offload_seconds", "node_seconds", "tokens", "seconds", "cost")


def verdict(ours: Estimate, runs: dict[str, Any], hardware: Hardware) -> str:
    if hardware.nodes == 1:
        return "Compression will not help: on one node nothing crosses a slow link."
    if not hardware.holds(ours):
        return (
            "Compression will not help: the model does not fit on one node, and sharding it across nodes puts its "
            f"weights on the slow link. Use nodes with more {'host ' * (ours.memory <= hardware.memory)}memory, or "
            "--islands if machines share a fast link."
        )
    busy = f"The devices compute for {ours.busy:.0%} of a step."
    if not runs["dense"]["fits"]:
        return f"Dense training would not fit, and lowrank does. {busy}"
    same, best = (runs[name]["seconds"] / runs["lowrank"]["seconds"] for name in ("dense", "accumulating"))
    larger = f"AdamW with a batch of {units.count(runs['accumulating']['batch'])} tokens"
    if best < WORTHWHILE:
        rival = "AdamW" if same < WORTHWHILE else larger
        share = same if same < WORTHWHILE else best
        return f"Compression will not help: {rival} reaches the same loss in {share:.2f} of lowrank's time."
    also = f", and {best:,.1f}× sooner than {larger}" if best < same else ""
    return f"lowrank should reach the loss {same:,.1f}× sooner than AdamW{also}. {busy}"


def table(result: dict[str, Any]) -> list[str]:
    rows: list[tuple[str, str, Callable[[float], str]]] = [
        ("batch, in tokens", "batch", units.count),
        ("bits a parameter a step", "bits", "{:.3g}".format),
        ("bytes a step, from a node", "bytes_with_headers", units.size),
        ("memory a device", "memory", units.size),
        ("host memory a node", "host_memory", units.size),
        ("step time", "step_seconds", units.duration),
        ("of which waiting for the link", "waiting_seconds", units.duration),
        ("of which offload's copies", "offload_seconds", units.duration),
        ("of which traffic in the node", "node_seconds", units.duration),
        ("tokens to the same loss", "tokens", units.count),
        ("time to the same loss", "seconds", units.long_duration),
        ("cost to the same loss", "cost", "{:,.0f}".format),
    ]
    runs, dense = result["to_the_loss"], result["dense"] | {"bits": 8 * DENSE_WIRE_BYTES}
    sides = {"lowrank": result["lowrank"] | runs["lowrank"], "AdamW": dense | runs["dense"]}
    if dense["fits"] and runs["accumulating"]["batch"] > runs["dense"]["batch"]:
        sides["accumulating"] = {key: dense[key] for key in ("bits", "bytes_with_headers")} | runs["accumulating"]
    lines = [f"{'':32}" + "".join(f"{name:>14}" for name in sides)]
    for label, key, show in rows:
        if key == "waiting_seconds" or any(side.get(key) for side in sides.values()):
            absent = "does not fit" if key == "step_seconds" else "–"
            cells = (
                "" if key not in side else show(side[key]) if side["fits"] or key not in _IF_IT_RUNS else absent
                for side in sides.values()
            )
            lines.append((f"{label:32}" + "".join(f"{cell:>14}" for cell in cells)).rstrip())
    return lines


def _batches(result: dict[str, Any]) -> list[str]:
    """Show several if the user has named none. Otherwise, name a larger one that is clearly sooner."""
    rows = result["batches"]
    if result["batch_was_given"]:
        best = min((row["lowrank"] for row in rows), key=lambda run: run["seconds"])
        if (gain := rows[0]["lowrank"]["seconds"] / best["seconds"]) < WORTHWHILE:
            return []
        return [f"With --batch {units.count(best['batch'])}, lowrank should be {gain:.1f}× sooner than with yours."]
    lines = ["", "No --batch was given. The time to the same loss at others:"]
    lines.append(f"{'batch':>10}{'bits':>16}{'lowrank':>14}{'AdamW':>14}")
    for ours, dense in ((row["lowrank"], row["dense"]) for row in rows):
        bits = f"{ours['bits']:.3g}" + ", local" * bool(ours["local_steps"])
        times = (units.long_duration(run["seconds"]) if run["fits"] else "does not fit" for run in (ours, dense))
        lines.append(f"{units.count(ours['batch']):>10}{bits:>16}" + "".join(f"{time:>14}" for time in times))
    return [*lines, ""]


def bill(result: dict[str, Any]) -> list[str]:
    store, steps = result["store"], result["steps"]
    an_hour = Traffic(*(store[key] for key in Traffic._fields))
    rest, prices = store["requests_cost"] + store["storage_cost"], store["prices"]
    return [
        f"The store: in an hour, each site will use about {an_hour}. It holds up to {units.size(store['stored'])}.",
        f"Its bill for {steps:,} steps ({store['hours']:,.1f} hours): {rest:,.2f} with free egress, and "
        f"{rest + store['egress_cost']:,.2f} at {prices['egress']:g} a GB. Of that, requests are "
        f"{store['requests_cost']:,.2f} and storage is {store['storage_cost']:,.2f}.",
    ]


def advice(result: dict[str, Any], hardware: Hardware) -> list[str]:
    ours = result["lowrank"]
    settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in ours["settings"].items()) or "the defaults"
    mesh = f"FSDP2 on a ({hardware.nodes}, {hardware.node_size}) mesh" if hardware.node_size > 1 else "DDP"
    mesh = "FSDP2 over each site" if hardware.are_sites else mesh
    layout, degree = f"ZeRO stage {ours['stage']}, or {mesh}", result["expert_parallel"]
    if degree > 1:
        layout = f"{mesh} with an expert-parallel degree of {degree}"
        layout += f", or ZeRO stage 2 with deepspeed.moe's ep_size={degree}" * (ours["stage"] == 2)
    arguments = ", ".join(f"{key}={value}" for key, value in result["training_arguments"].items())
    lines = [
        f"Settings: {settings}.",
        f"Layout: {layout}. Sequences a device: {ours['accumulation']} × {ours['micro_batch']} (micro-batches × size).",
        *([f"Under Trainer: {arguments}."] if arguments else ()),
    ]
    return lines + _evidence(result) + result["notes"] + _batches(result)


def _evidence(result: dict[str, Any]) -> list[str]:
    loss, runs = result["loss"], result["to_the_loss"]
    local = f", {loss['local_steps']} local steps on {loss['nodes']} nodes" if loss["local_steps"] else ""
    worst = "" if loss["most_tokens"] is None else f" Its worst workload needed {loss['most_tokens']:+.0%}."
    lines = [
        f"Tokens: {runs['lowrank']['tokens'] / runs['dense']['tokens'] - 1:+.0%} against tuned AdamW. The nearest "
        f"measurement has a loss of {loss['gap']:+.1%}, with rule {loss['rule']}{local} at {loss['bits']:.3g} bits."
        f"{worst} Its models had up to {units.count(loss['parameters'])} parameters, and yours has "
        f"{result['parameters'] / loss['parameters']:,.{int(result['parameters'] < 10 * loss['parameters'])}f} times "
        "as many."
    ]
    if lead := loss["uncounted_lead"]:
        saved = f"At its best budget, this rule saved a mean of {lead:.0%} of AdamW's tokens on those."
        lines.append(f"{saved} The plan does not count on that.")
    if tighter := loss["tighter"]:
        lines.append(
            f"This plan sends less. The next measurement, at {tighter['bits']:.3g} bits: {tighter['gap']:+.1%}."
        )
    if loss["beyond"]:
        lines.append(f"This plan lies beyond all measurements: {', and '.join(loss['beyond'])}. Try a short run first.")
    return lines
