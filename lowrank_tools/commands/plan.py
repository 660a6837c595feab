"""`lowrank plan`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.deepspeed_params import MUON_TYPES, MuonParams, without_adam_keys
from lowrank_core.optimizer import GROUP_SETTINGS
from lowrank_tools import units
from lowrank_tools.planner.estimate import DENSE_OVERLAP, Estimate, Hardware, Workload
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.training.backends import DTYPES
from lowrank_tools.training.config_file import read_config, section, without_auto

from .arguments import add_settings, at_least, not_negative, positive, share

FORMAT_VERSION = 1
TF32_PACE = 0.5
"""Of tensor cores, against their pace in 16 bits."""
WORTHWHILE = 1.1
"""A smaller speed-up than this is within the estimate's error."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add, count = parser.add_argument, at_least(1)
    add("model", help="a preset of lowrank train, a transformers config file, or a model's folder")
    add("--nodes", type=count, default=2, help="machines")
    add("--devices-per-node", type=count, default=8, help="devices that share a fast link")
    add("--link", required=True, default=argparse.SUPPRESS, help="what a node can send, such as 10Gbps or 1.25GB/s")
    add("--round-trip", default="1ms", help="between two nodes")
    add("--tokens-per-device", type=count, default=16384, help="in one step")
    add("--dtype", choices=DTYPES, default="bf16", help="of weights and gradients")
    add("--device-tflops", type=positive, default=400, help="sustained in training")
    add("--device-fp32-tflops", type=positive, default=40, help="sustained in matmuls without tensor cores")
    add("--device-memory", default="80GB", help="of one device")
    add("--device-memory-speed", default="2TB/s", help="sustained")
    add("--node-link", default="300GB/s", help="what a device can receive from the others of its node")
    add("--kernel-launch", default="0.01ms", help="the host's time for one kernel")
    add("--dense-overlap", type=share, default=DENSE_OVERLAP, help="the share of compute that hides AdamW's transfers")
    add("--steps", type=count, default=10000, help="of the run that is priced")
    add("--device-price", type=not_negative, help="of a device for an hour")
    add("--traffic-price", type=not_negative, help="of a GB between nodes")
    add_settings(parser)
    add("--config", type=Path, help="your DeepSpeed config, to patch; it is left as it is")
    add("--write-config", type=Path, help="a new file for the recommended DeepSpeed config")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    result = predict(args)
    if args.write_config:
        if args.write_config.exists():
            raise LowRankError(f"{args.write_config} exists already. Name a new file, or remove that one.")
        args.write_config.write_text(json.dumps(result["deepspeed_config"], indent=2) + "\n", encoding="utf-8")
    print(json.dumps(result, indent=2) if args.json else _as_text(result, args))


def read_hardware(args: argparse.Namespace) -> Hardware:
    return Hardware(
        nodes=args.nodes,
        node_size=args.devices_per_node,
        link=units.read_rate(args.link),
        round_trip=units.read_duration(args.round_trip),
        flops=args.device_tflops * 1e12,
        tensor_flops=args.device_tflops * 1e12 * TF32_PACE,
        plain_flops=args.device_fp32_tflops * 1e12,
        memory_speed=units.read_rate(args.device_memory_speed),
        memory=units.read_size(args.device_memory),
        node_link=units.read_rate(args.node_link),
        kernel_seconds=units.read_duration(args.kernel_launch),
    )


def predict(args: argparse.Namespace) -> dict[str, Any]:
    hardware = read_hardware(args)
    config = read_config(args.config) if args.config else {}
    kind, params = _switched_over(section(config, "optimizer"))
    params |= dict(args.set)
    settings = MuonParams(without_auto(params)).settings if kind == "LowRankMuon" else without_auto(params)
    work = Workload(describe_model(args.model), args.tokens_per_device, DTYPES[args.dtype].itemsize, hardware)

    # The simplest layout that fits. Stage 3 on single devices would gather weights over the slow link.
    stages = (2, 3) if hardware.node_size > 1 else (2,)
    choices: list[tuple[int, dict[str, Any]]] = [(s, extra) for extra in ({}, {"offload": True}) for s in stages]
    estimates = [(s, extra, work.lowrank(f"zero{s}", settings | extra)) for s, extra in choices]
    stage, extra, ours = next((each for each in estimates if each[2].memory <= hardware.memory), estimates[-1])
    across_nodes = work.dense(False, args.dense_overlap).memory > hardware.memory
    dense = work.dense(across_nodes, args.dense_overlap)

    optimizer = {"type": kind, "params": params | extra}
    zero = section(config, "zero_optimization") | {"stage": stage}
    if stage == 3:
        zero.setdefault("stage3_gather_16bit_weights_on_model_save", True)
    if not config:
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
        config["gradient_accumulation_steps"] = math.ceil(args.tokens_per_device / work.shape.sequence_length)
        config |= {args.dtype: {"enabled": True}} if args.dtype != "fp32" else {}
    return {
        "format_version": FORMAT_VERSION,
        "model": args.model,
        "parameters": work.shape.numel,
        "lowrank": _figures(ours, hardware, args) | {"stage": stage, "settings": dict(args.set) | extra},
        "dense": _figures(dense, hardware, args) | {"sharded_across_nodes": across_nodes},
        "speed_up": dense.seconds / ours.seconds,
        "helps": args.nodes > 1 and ours.memory <= hardware.memory and dense.seconds >= WORTHWHILE * ours.seconds,
        "verdict": _verdict(ours, dense, hardware, offload=bool(extra)),
        "deepspeed_config": config | {"optimizer": optimizer, "zero_optimization": zero},
    }


def _switched_over(optimizer: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """lowrank's type for a config's optimizer, and the params that carry over to it."""
    kind, params = str(optimizer.get("type")).lower(), section(optimizer, "params")
    if kind in MUON_TYPES:
        return "LowRankMuon", without_adam_keys(params)
    if kind == "lowrankadam":
        return "LowRankAdam", without_adam_keys(params)
    return "LowRankAdam", {key: value for key, value in params.items() if key in GROUP_SETTINGS}


def _figures(estimate: Estimate, hardware: Hardware, args: argparse.Namespace) -> dict[str, Any]:
    device_hours = args.steps * estimate.seconds / 3600 * hardware.nodes * hardware.node_size
    gigabytes = args.steps * estimate.sent * hardware.nodes / 1e9
    return {
        "bytes_a_step": round(estimate.sent),
        "peak_bytes": round(estimate.peak_sent),
        "memory": round(estimate.memory),
        "fits": estimate.memory <= hardware.memory,
        "step_seconds": estimate.seconds,
        "waiting_seconds": estimate.waiting_seconds,
        "compute_cost": None if args.device_price is None else device_hours * args.device_price,
        "traffic_cost": None if args.traffic_price is None else gigabytes * args.traffic_price,
    }


def _verdict(ours: Estimate, dense: Estimate, hardware: Hardware, offload: bool) -> str:
    if hardware.nodes == 1:
        return "Compression will not help: on one node nothing crosses a slow link."
    if ours.memory > hardware.memory:
        return (
            "Compression will not help: the model does not fit on one node, and sharding it across nodes puts its "
            "weights on the slow link. Use nodes with more memory."
        )
    if dense.seconds < WORTHWHILE * ours.seconds:
        share = dense.waiting_seconds / dense.seconds
        return f"Compression will not help with speed: dense training waits for this link only {share:.0%} of the time."
    caveat = " Offload's copies to and from the host are not in that figure." if offload else ""
    caveat += " Dense training would not fit." if dense.memory > hardware.memory else ""
    return f"lowrank should make a step {dense.seconds / ours.seconds:.1f}× faster.{caveat}"


def _as_text(result: dict[str, Any], args: argparse.Namespace) -> str:
    ours, dense, money = result["lowrank"], result["dense"], "{:,.2f}".format
    rows: list[tuple[str, str, Any]] = [
        ("bytes a step, from each node", "bytes_a_step", units.size),
        ("in the largest step", "peak_bytes", units.size),
        ("memory a device", "memory", units.size),
        ("step time", "step_seconds", units.duration),
        ("of which waiting for the link", "waiting_seconds", units.duration),
        (f"compute cost, {args.steps:,} steps", "compute_cost", money),
        (f"traffic cost, {args.steps:,} steps", "traffic_cost", money),
    ]
    lines = [
        f"{args.model}: {result['parameters']:,} parameters in {args.dtype}, on {args.nodes} × {args.devices_per_node} "
        f"devices, linked at {units.rate(units.read_rate(args.link))} with a round trip of {args.round_trip}",
        f"Assumed for a device: {args.tokens_per_device:,} tokens a step, {args.device_tflops:g} TFLOP/s, "
        f"{args.device_memory}, activation checkpointing",
        f"\n{'':32}{'lowrank':>14}{'dense AdamW':>14}",
        *(
            f"{label:32}{show(ours[key]):>14}{show(dense[key]):>14}"
            for label, key, show in rows
            if ours[key] is not None
        ),
        f"\n{result['verdict']}",
    ]
    if ours["fits"] and args.nodes > 1:
        mesh = f"FSDP2 on a ({args.nodes}, {args.devices_per_node}) mesh" if args.devices_per_node > 1 else "DDP"
        settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in ours["settings"].items()) or "the defaults"
        lines.append(f"Layout: ZeRO stage {ours['stage']}, or {mesh}. Settings: {settings}.")
    lines.append(
        f"Wrote {args.write_config}" if args.write_config else "--write-config FILE writes the DeepSpeed config."
    )
    return "\n".join(lines)
