"""The flags of `lowrank plan`, and the cluster, the workload and the goal that they describe."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.spans import ceil_div
from lowrank_tools import units
from lowrank_tools.planner.bill import S3_PRICES
from lowrank_tools.planner.configs import UsersConfig
from lowrank_tools.planner.estimate import DENSE_OVERLAP, Hardware, Workload
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.planner.to_the_loss import TOKENS_A_PARAMETER, Goal
from lowrank_tools.training.backends import DTYPES

from .arguments import add_settings, at_least, not_negative, positive, share

TF32_PACE = 0.5
"""Of tensor cores, against their pace in 16 bits."""
NODES, TOKENS, DTYPE, STEPS = 2, 16384, "bf16", 10000
"""Where neither a flag nor the config says."""
MOST_NODES, MOST_DEVICES, MOST_TOKENS = 100_000, 1024, 10**8


def _sizes(given: str) -> list[int]:
    return [at_least(1, MOST_DEVICES)(each) for each in given.split(",")]


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add(name: str, text: str, **options: Any) -> None:
        default = "" if options.get("default") is None else " (default: %(default)s)"
        parser.add_argument(name, help=text + default, **options)

    tokens = at_least(1, MOST_TOKENS)
    add("model", "a preset of lowrank train, a name on the Hugging Face hub, a config file or a model's folder")
    add("--nodes", f"machines (default: {NODES})", type=at_least(1, MOST_NODES))
    add("--devices-per-node", "one number, or one for each machine, such as 8,8,4,4", type=_sizes, default="8")
    add("--islands", "groups of machines with a fast link inside; each is a node", type=at_least(1, MOST_NODES))
    add("--expert-parallel", "devices that share a layer's experts out", type=at_least(1), default=1)
    add("--link", "a node's rate to the others, or a whole island's, such as 10Gbps or 1.25GB/s", required=True)
    add("--upload", "what a node can send, if that is less than --link")
    add("--round-trip", "between two nodes, or of a request to a store", default="1ms")
    add("--batch", "the tokens of all devices in one step, such as 4M (default: the config's, or several)")
    add("--tokens-per-device", f"the same for one device (default: {TOKENS})", type=tokens)
    add("--run-tokens", f"that AdamW would train on, such as 140B (default: {TOKENS_A_PARAMETER} a parameter)")
    add("--steps", "the same in steps", type=at_least(1))
    add("--critical-batch", "the batch that costs a fifth more tokens than a small one (default: by the run's tokens)")
    add("--busy", "choose the fewest tokens that leave devices this share of a step without waiting", type=share)
    add("--sequence-length", "default: the preset's, or at most 2048", type=tokens)
    add("--micro-batch-size", "sequences in one pass (default: the config's, or as many as fit)", type=tokens)
    add("--dtype", f"of weights and gradients (default: the config's, or {DTYPE})", choices=DTYPES)
    add("--device-tflops", "sustained in training", type=positive, default=400)
    add("--device-fp32-tflops", "sustained in matmuls without tensor cores", type=positive, default=40)
    add("--device-fp64-tflops", "sustained in fp64; about 1 on an L4, A10G or L40S", type=positive, default=40)
    add("--device-memory", "of one device", default="80GB")
    add("--device-memory-speed", "sustained", default="2TB/s")
    add("--node-link", "what a device can receive from the others of its node", default="300GB/s")
    add("--island-link", "what a machine can receive from the others of its island", default="200GB/s")
    add("--host-memory", "of one machine", default="2TB")
    add("--host-link", "between a device and host memory, each way", default="25GB/s")
    add("--kernel-launch", "the host's time for one kernel", default="0.01ms")
    add("--dense-overlap", "the share of a pass that hides AdamW's transfers", type=share, default=DENSE_OVERLAP)
    add("--device-price", "of a device for an hour", type=not_negative)
    add("--traffic-price", "of a GB between nodes, or from a store", type=not_negative)
    add("--read-price", "of a million reads from a store", type=not_negative, default=S3_PRICES.reads)
    add("--write-price", "of a million writes to a store", type=not_negative, default=S3_PRICES.writes)
    add("--storage-price", "of a GB in a store for a month", type=not_negative, default=S3_PRICES.storage)
    add_settings(parser)
    add("--config", "your DeepSpeed config, to start from; it is left as it is", type=Path)
    add("--write-config", "a new file for the recommended DeepSpeed config", type=Path)
    add("--json", "print JSON", action="store_true")


def read_hardware(args: argparse.Namespace, node_size: int | None = None, are_sites: bool = False) -> Hardware:
    """One job needs nodes of one size, so a larger machine is several. A site is a whole machine."""
    sizes = args.devices_per_node if args.devices_per_node[1:] else args.devices_per_node * (args.nodes or NODES)
    if args.nodes not in (None, len(sizes)):
        raise LowRankError(f"--nodes is {args.nodes}, and --devices-per-node lists {len(sizes)}. Leave out --nodes.")
    machines_an_island, machine_size = _machines_an_island(sizes, args.islands, node_size), sizes[0]
    sizes = [machines_an_island * size for size in sizes[::machines_an_island]]
    node_size = min(sizes) if are_sites else node_size or math.gcd(*sizes)
    if not are_sites and any(size % node_size for size in sizes):
        raise LowRankError(f"'node_size' is {node_size}, which does not divide every machine's devices. Leave it out.")
    return Hardware(
        nodes=len(sizes) if are_sites else sum(sizes) // node_size,
        node_size=node_size,
        link=min(map(units.read_rate, (args.link, args.upload or args.link))),
        round_trip=units.read_duration(args.round_trip),
        flops=args.device_tflops * 1e12,
        tensor_flops=args.device_tflops * 1e12 * TF32_PACE,
        plain_flops=args.device_fp32_tflops * 1e12,
        fp64_flops=args.device_fp64_tflops * 1e12,
        memory_speed=units.read_rate(args.device_memory_speed),
        memory=units.read_size(args.device_memory),
        node_link=units.read_rate(args.node_link),
        kernel_seconds=units.read_duration(args.kernel_launch),
        host_memory=units.read_size(args.host_memory) * machines_an_island,
        host_link=units.read_rate(args.host_link),
        sizes=tuple(sizes),
        are_sites=are_sites,
        island_link=units.read_rate(args.island_link),
        machine_size=machine_size if machines_an_island > 1 else None,
    )


def _machines_an_island(sizes: list[int], islands: int | None, node_size: int | None) -> int:
    """A `node_size` above a machine's says the same as --islands."""
    if islands is None and (node_size or 1) <= max(sizes):
        return 1
    devices = sum(sizes) / islands if islands else node_size or 1
    if len(set(sizes)) > 1 or devices % sizes[0] or sum(sizes) % devices or node_size not in (None, devices):
        raise LowRankError(
            f"{len(sizes)} machines with {sum(sizes)} devices do not make islands of {node_size or devices:g} devices. "
            "Give machines of one size, and either --islands or 'node_size', so that each island has whole machines."
        )
    return int(devices) // sizes[0]


def read_workload(
    args: argparse.Namespace, theirs: UsersConfig, hardware: Hardware, dtype: str
) -> tuple[Workload, bool]:
    """With whether its micro-batches, of one sequence each, may be joined."""
    shape = describe_model(args.model)
    shape = replace(shape, sequence_length=args.sequence_length or shape.sequence_length)
    micro_batch, sequences = theirs.batch(hardware.devices)
    micro_batch = args.micro_batch_size or micro_batch
    if args.batch and args.tokens_per_device:
        raise LowRankError("Both --batch and --tokens-per-device give the batch. Leave one out.")
    if args.batch:
        sequences = _round_count(units.read_count(args.batch) / hardware.devices / shape.sequence_length)
        if not 1 <= sequences <= MOST_TOKENS / shape.sequence_length:
            raise LowRankError(
                f"--batch {args.batch} gives each of {hardware.devices} devices {sequences:,} sequences of "
                f"{shape.sequence_length:,} tokens. It is in tokens: give each from one sequence to {MOST_TOKENS:,}."
            )
    tokens = args.tokens_per_device or (sequences or 0) * shape.sequence_length or max(TOKENS, shape.sequence_length)
    accumulation = ceil_div(tokens, shape.sequence_length * (micro_batch or 1))
    degree, ranks = args.expert_parallel, math.gcd(hardware.node_size, *hardware.machines)
    if shape.experts % degree or ranks % degree:
        raise LowRankError(
            f"--expert-parallel is {degree}. It has to divide a layer's {shape.experts} experts, and a node's {ranks} "
            "devices, since experts stay inside a node."
        )
    return Workload(shape, tokens, DTYPES[dtype].itemsize, hardware, accumulation, degree), micro_batch is None


def _round_count(sequences: float) -> int:
    """Keep three binary digits, so that it splits into micro-batches. For most clusters, 4M then means 2^22."""
    unit = 2 ** max(0, round(sequences).bit_length() - 3)
    return round(sequences / unit) * unit


def read_goal(args: argparse.Namespace, work: Workload) -> Goal:
    if args.run_tokens and args.steps:
        raise LowRankError("Both --run-tokens and --steps give the length of the run. Leave one out.")
    tokens = units.read_count(args.run_tokens) if args.run_tokens else TOKENS_A_PARAMETER * work.shape.active
    tokens = args.steps * work.batch if args.steps else tokens
    critical_batch = units.read_count(args.critical_batch) if args.critical_batch else None
    return Goal(tokens, work.batch, critical_batch, args.device_price, args.traffic_price)
