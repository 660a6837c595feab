"""`lowrank plan`."""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.settings import read_settings
from lowrank_tools import units
from lowrank_tools.planner import measured, text
from lowrank_tools.planner.bill import S3_PRICES, Prices, store_bill
from lowrank_tools.planner.choice import Choice, choose
from lowrank_tools.planner.configs import UsersConfig, trainers_arguments
from lowrank_tools.planner.estimate import Estimate, Hardware
from lowrank_tools.planner.to_the_loss import LARGER_BATCHES, Goal, accumulating, best_dense
from lowrank_tools.training.config_file import read_config

from .plan_flags import DTYPE, NODES, STEPS, add_flags, read_goal, read_hardware, read_workload

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> None:
    result, hardware, config = _plan(args)
    written = _write_configs(result, config, args.write_config, hardware) if args.write_config else []
    if args.json:
        print(json.dumps(result, indent=2))
        return
    devices = " + ".join(map(str, args.devices_per_node))
    devices = devices if args.devices_per_node[1:] else f"{args.nodes or NODES} × {devices}"
    devices += f" devices in {hardware.nodes} islands" if hardware.machine_size else " devices"
    active = f" ({result['active_parameters']:,} active)" * (result["active_parameters"] < result["parameters"])
    lines = [
        f"{args.model}: {result['parameters']:,} parameters{active} in {result['dtype']}, on {devices}, linked at "
        f"{units.rate(hardware.link)} with a round trip of {args.round_trip}",
        f"Assumed for a device: {result['tokens_per_device']:,} tokens a step in sequences of "
        f"{result['sequence_length']:,}, {args.device_tflops:g} TFLOP/s ({args.device_fp64_tflops:g} in fp64), "
        f"{args.device_memory}, activation checkpointing",
        *("", *text.table(result), "", result["verdict"]),
        *(text.bill(result) if "store" in result and result["lowrank"]["fits"] else ()),
        *(text.advice(result, hardware) if result["lowrank"]["fits"] and hardware.nodes > 1 else ()),
        *([f"Wrote {path}" for path in written] or ["--write-config FILE writes the DeepSpeed config."]),
    ]
    print("\n".join(lines))


def predict(args: argparse.Namespace) -> dict[str, Any]:
    return _plan(args)[0]


def _plan(args: argparse.Namespace) -> tuple[dict[str, Any], Hardware, dict[str, Any]]:
    """Return the result, and the config as it is written to a file."""
    theirs = UsersConfig(read_config(args.config) if args.config else {}, dict(args.set))
    are_sites = "store" in theirs.settings
    given = ({"site": "site-1", "founder": "site-1"} if are_sites else {}) | theirs.settings
    hardware, dtype = (
        read_hardware(args, read_settings(given).node_size, are_sites),
        args.dtype or theirs.dtype or DTYPE,
    )
    work, may_batch = read_workload(args, theirs, hardware, dtype)
    choice = choose(work, given, may_batch, args.busy)
    goal, steps = read_goal(args, work), args.steps or STEPS
    if hardware.node_size > 1 and hardware.nodes > 1 and not are_sites:  # The launcher cannot tell of islands.
        choice.settings["node_size"] = hardware.node_size
    if hardware.nodes_a_machine > 1:
        theirs.notes.append("A larger machine counts as several nodes. --set store=URL plans sites instead.")
    if are_sites:
        choice.settings.update(site=given["site"], founder="site-1")
    config = theirs.rewritten(choice, dtype)
    result = {"format_version": FORMAT_VERSION, "model": args.model, "parameters": work.shape.numel, "dtype": dtype}
    result |= {"active_parameters": work.shape.active, "expert_parallel": work.expert_parallel}
    result |= {"tokens_per_device": work.tokens, "sequence_length": work.shape.sequence_length, "steps": steps}
    if are_sites:
        egress = S3_PRICES.egress if args.traffic_price is None else args.traffic_price
        prices = Prices(egress, args.read_price, args.write_price, args.storage_price)
        result["store"] = store_bill(choice, given, steps, prices)
    result |= _comparison(choice, given, goal, args)
    has_batch = bool(args.batch or args.tokens_per_device or theirs.batch(hardware.devices)[1])
    result |= {"batch_was_given": has_batch, "batches": _other_batches(choice, given, goal, args)}
    result |= {"notes": theirs.notes, "deepspeed_config": config, "training_arguments": trainers_arguments(config)}
    return result, hardware, theirs.for_any_script(config)


def _other_batches(choice: Choice, given: dict[str, Any], goal: Goal, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the same comparison with more accumulation on both sides."""
    rows = []
    for times in (1, *LARGER_BATCHES[:4]) if choice.fits else ():
        work = accumulating(choice.work, times)
        ours = choose(work, given, False, args.busy) if times > 1 else choice
        dense = best_dense(work, args.dense_overlap)
        run = goal.of_lowrank(ours) | {"bits": ours.bits, "local_steps": (given | ours.settings).get("local_steps")}
        rows.append({"lowrank": run, "dense": goal.reached_by(dense.work, dense.estimate)})
    return rows


def _comparison(choice: Choice, given: dict[str, Any], goal: Goal, args: argparse.Namespace) -> dict[str, Any]:
    work, ours, hardware, bits = choice.work, choice.estimate, choice.work.hardware, choice.bits
    dense, settings = best_dense(work, args.dense_overlap), read_settings(given | choice.settings)
    recipe = {"stage": choice.stage, "settings": dict(args.set) | choice.settings, "bits": bits}
    recipe |= {"micro_batch": work.micro_batch, "accumulation": work.accumulation}
    nearest = measured.nearest(settings.rule, settings.local_steps, hardware.nodes, bits)
    tighter = measured.next_tighter(nearest, bits)
    loss = nearest._asdict() | {"tighter": tighter and tighter._asdict()}
    loss["uncounted_lead"] = measured.lead(settings.rule, settings.local_steps)
    runs = {"lowrank": goal.of_lowrank(choice), "dense": goal.reached_by(dense.work, dense.estimate)}
    runs["accumulating"] = goal.of_best_batch(dense, args.dense_overlap)
    gain = runs["accumulating"]["seconds"] / runs["lowrank"]["seconds"]
    return {
        "lowrank": _figures(ours, hardware, args) | recipe,
        "dense": _figures(dense.estimate, hardware, args) | {"sharded_across_nodes": dense.is_across_nodes},
        "speed_up": dense.estimate.seconds / ours.seconds,
        "to_the_loss": runs | {"speed_up": gain},
        "helps": hardware.nodes > 1 and choice.fits and (gain >= text.WORTHWHILE or not runs["dense"]["fits"]),
        "verdict": text.verdict(ours, runs, hardware),
        "loss": loss | {"beyond": measured.beyond(settings.local_steps, hardware.nodes, bits)},
    }


def _figures(estimate: Estimate, hardware: Hardware, args: argparse.Namespace) -> dict[str, Any]:
    steps = args.steps or STEPS
    device_hours = steps * estimate.seconds / 3600 * hardware.devices
    gigabytes = steps * estimate.sent_by_all / 1e9
    return {
        "bytes_a_step": round(estimate.sent),
        "bytes_with_headers": round(estimate.sent_with_headers),
        "peak_bytes": round(estimate.peak_sent),
        "memory": round(estimate.memory),
        "host_memory": round(estimate.host_memory),
        "fits": hardware.holds(estimate),
        "step_seconds": estimate.seconds,
        "waiting_seconds": estimate.waiting_seconds,
        "offload_seconds": estimate.offload_seconds,
        "node_seconds": estimate.node_seconds,
        "busy": estimate.busy,
        "compute_cost": None if args.device_price is None else device_hours * args.device_price,
        "traffic_cost": None if args.traffic_price is None else gigabytes * args.traffic_price,
    }


def _write_configs(result: dict[str, Any], config: dict[str, Any], path: Path, hardware: Hardware) -> list[Path]:
    """Sites get one each, which differ in the site's name."""
    configs = {path: config}
    if hardware.are_sites:
        sites = [f"site-{number}" for number in range(1, hardware.nodes + 1)]
        configs = {path.with_stem(f"{path.stem}-{site}"): _for_site(configs[path], site) for site in sites}
    if not result["lowrank"]["fits"]:
        raise LowRankError(f"No config is written. {result['verdict']}")
    if result["expert_parallel"] > 1 and result["lowrank"]["stage"] == 3:
        raise LowRankError(
            "No config is written: this plan shards the weights, and DeepSpeed cannot do that with deepspeed.moe. Use "
            "FSDP2, or plan without --expert-parallel."
        )
    if taken := [each for each in configs if each.exists()]:
        raise LowRankError(f"{taken[0]} exists already. Name a new file, or remove that one.")
    for each, content in configs.items():
        each.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return list(configs)


def _for_site(config: dict[str, Any], site: str) -> dict[str, Any]:
    named = copy.deepcopy(config)
    named["optimizer"]["params"]["site"] = site
    return named
