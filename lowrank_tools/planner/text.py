"""A plan, in words."""

import json
from collections.abc import Callable
from typing import Any

from lowrank_core.planning.store_traffic import Traffic
from lowrank_tools import units

from .estimate import Estimate, Hardware

WORTHWHILE = 1.1
"""A smaller speed-up than this is within the estimate's error."""
_IF_IT_RUNS = ("step_seconds", "waiting_seconds", "offload_seconds", "node_seconds", "compute_cost", "traffic_cost")


def verdict(ours: Estimate, dense: Estimate, hardware: Hardware, busy: float) -> str:
    if hardware.nodes == 1:
        return "Compression will not help: on one node nothing crosses a slow link."
    if not hardware.holds(ours):
        return (
            "Compression will not help: the model does not fit on one node, and sharding it across nodes puts its "
            f"weights on the slow link. Use nodes with more {'host ' * (ours.memory <= hardware.memory)}memory, or "
            "--islands if machines share a fast link."
        )
    if not hardware.holds(dense):
        saying = "Dense training would not fit, and lowrank does."
    elif dense.seconds < WORTHWHILE * ours.seconds:
        waiting = 1 - dense.busy
        return f"Compression will not help with speed: dense training waits for this link {waiting:.0%} of the time."
    else:
        saying = f"lowrank should make a step {dense.seconds / ours.seconds:,.1f}× faster."
    short = f", short of {busy:.0%}: that needs a faster link, more tokens a step or other settings"
    return f"{saying} The devices are busy {ours.busy:.0%} of the time{short if ours.busy < busy else ''}."


def table(result: dict[str, Any], steps: int) -> list[str]:
    money = "{:,.2f}".format
    rows: list[tuple[str, str, Callable[[float], str]]] = [
        ("bytes a step, from a node", "bytes_a_step", units.size),
        ("in the largest step", "peak_bytes", units.size),
        ("bytes a step, with headers", "bytes_with_headers", units.size),
        ("memory a device", "memory", units.size),
        ("host memory a node", "host_memory", units.size),
        ("step time", "step_seconds", units.duration),
        ("of which waiting for the link", "waiting_seconds", units.duration),
        ("of which offload's copies", "offload_seconds", units.duration),
        ("of which traffic in the node", "node_seconds", units.duration),
        (f"compute cost, {steps:,} steps", "compute_cost", money),
        (f"traffic cost, {steps:,} steps", "traffic_cost", money),
    ]
    sides, lines = (result["lowrank"], result["dense"]), [f"{'':32}{'lowrank':>14}{'dense AdamW':>14}"]
    for label, key, show in rows:
        if key == "waiting_seconds" or any(side[key] for side in sides):
            absent = "does not fit" if key == "step_seconds" else "–"
            cells = (show(side[key]) if side["fits"] or key not in _IF_IT_RUNS else absent for side in sides)
            lines.append(f"{label:32}" + "".join(f"{cell:>14}" for cell in cells))
    return lines


def bill(result: dict[str, Any], steps: int) -> list[str]:
    store = result["store"]
    an_hour = Traffic(*(store[key] for key in Traffic._fields))
    rest, prices = store["requests_cost"] + store["storage_cost"], store["prices"]
    return [
        f"The store: in an hour, each site will use about {an_hour}. It holds up to {units.size(store['stored'])}.",
        f"Its bill for {steps:,} steps ({store['hours']:,.1f} hours): {rest:,.2f} with free egress, and "
        f"{rest + store['egress_cost']:,.2f} at {prices['egress']:g} a GB. Of that, requests are "
        f"{store['requests_cost']:,.2f} and storage is {store['storage_cost']:,.2f}.",
    ]


def advice(result: dict[str, Any], hardware: Hardware) -> list[str]:
    ours, loss = result["lowrank"], result["loss"]
    settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in ours["settings"].items()) or "the defaults"
    mesh = f"FSDP2 on a ({hardware.nodes}, {hardware.node_size}) mesh" if hardware.node_size > 1 else "DDP"
    mesh = "FSDP2 over each site" if hardware.are_sites else mesh
    layout, degree = f"ZeRO stage {ours['stage']}, or {mesh}", result["expert_parallel"]
    if degree > 1:
        layout = f"{mesh} with an expert-parallel degree of {degree}"
        layout += f", or ZeRO stage 2 with deepspeed.moe's ep_size={degree}" * (ours["stage"] == 2)
    local = f", {loss['local_steps']} local steps on {loss['nodes']} nodes" if loss["local_steps"] else ""
    lines = [
        f"Settings: {settings}. That is {ours['bits']:.3g} bits a parameter a step.",
        f"Layout: {layout}. Sequences a device: {ours['accumulation']} × {ours['micro_batch']} (micro-batches × size).",
        f"Nearest measured loss: {loss['gap']:+.1%} against tuned AdamW, with rule {loss['rule']}{local} at "
        f"{loss['bits']:.3g} bits. No model in that measurement had over {loss['parameters'] / 1e6:.1f}M parameters.",
    ]
    if tighter := loss["tighter"]:
        lines.append(
            f"This plan sends less. The next measurement, at {tighter['bits']:.3g} bits: {tighter['gap']:+.1%}."
        )
    if loss["beyond"]:
        lines.append(f"This plan lies beyond all measurements: {', and '.join(loss['beyond'])}. Try a short run first.")
    return lines + result["notes"]
