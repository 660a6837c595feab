"""`lowrank check`: launched like a training job, it tries the back ends and the links on the cluster itself."""

import argparse
import json
import time
import warnings
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist

from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import Group, collective_device, swap, world_size
from lowrank_core.comm.topology import from_node_size, machines
from lowrank_tools import units
from lowrank_tools.training import audit
from lowrank_tools.training.backends import BACKENDS, Setup, has_deepspeed
from lowrank_tools.training.launch import process_group, say

from .arguments import add_launch, at_least

LARGEST_PROBE = 1 << 27


class Finding(NamedTuple):
    distance_from_reference: float
    imbalance: float
    replicas_agree: bool

    @property
    def follows(self) -> bool:
        return self.distance_from_reference < audit.TOLERANCE

    @property
    def balances(self) -> bool:
        return self.imbalance < audit.BF16_TOLERANCE

    @property
    def is_sound(self) -> bool:
        return self.follows and self.balances and self.replicas_agree

    def __str__(self) -> str:
        return (
            f"{'follows' if self.follows else 'DOES NOT FOLLOW'} the reference (off by "
            f"{self.distance_from_reference:.0e}); in bf16, {'keeps' if self.balances else 'LOSES'} its gradients (off "
            f"by {self.imbalance:.0e}); replicas {'agree' if self.replicas_agree else 'DIFFER'}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, nargs="+", default=BACKENDS, help="default: all")
    parser.add_argument("--node-size", type=at_least(1), help="ranks that share a fast link")
    parser.add_argument("--json", action="store_true", help="end with the results as one line of JSON")
    add_launch(parser, timeout=120)


def run(args: argparse.Namespace) -> int:
    with process_group(args.timeout), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Advice on layouts is of no use for the probe.
        topology, device = from_node_size(args.node_size), collective_device()
        names = set(gather_json(torch.cuda.get_device_name() if device.type == "cuda" else "CPU"))
        say(
            f"{world_size()} ranks on {len(machines())} machines, {' and '.join(sorted(names))}, torch "
            f"{torch.__version__}"
        )
        findings, links = {}, {}
        for backend in args.backend:
            if backend.startswith("zero") and not all(gather_json(has_deepspeed())):
                say(f"{backend:6} not checked: DeepSpeed is not installed on every node")
                continue
            findings[backend] = _examine(backend, topology.node_size)
            say(f"{backend:6} {findings[backend]}")
        for name, group, lanes in (
            ("inside a node", topology.fast, 1),
            ("between nodes", topology.slow, topology.node_size),
        ):
            if group is not None:
                round_trip, rate = _measure(group)
                links[name] = {"round_trip_seconds": round_trip, "bytes_a_second": rate * lanes}
                say(f"{name}: {units.rate(rate * lanes)}, round trip {units.duration(round_trip)}")
        if args.json:
            figures = {
                key: {name: getattr(each, key) for name, each in findings.items()} for key in Finding.__annotations__
            }
            say(json.dumps(figures | {"links": links}))
    return int(not findings or not all(finding.is_sound for finding in findings.values()))


def _examine(backend: str, node_size: int) -> Finding:
    """Both runs accumulate, clip, and overlap several buckets and parcels with backward, as a large model does."""
    settings = {"node_size": node_size, "max_grad_norm": 0.3}
    with audit.as_for_a_large_model():
        exact = audit.audit_against_reference(Setup(backend, settings, accumulation=2))
        shipped = audit.audit_error_feedback(Setup(backend, settings | {"offload": True}, dtype="bf16", accumulation=2))
    return Finding(exact.error, shipped.error, exact.replicas_agree and shipped.replicas_agree)


def _measure(group: Group) -> tuple[float, float]:
    """The round trip, and the bytes a second that a rank sends while all ranks send. The slowest rank's figures."""
    assert group is not None
    ranks, device = group.size(), collective_device()

    def seconds(size: int, repeats: int) -> float:
        payload, times = torch.zeros(size, dtype=torch.uint8, device=device), []
        outgoing = {peer: payload for peer in range(ranks) if peer != group.rank()}
        dist.barrier()
        for _ in range(repeats):
            began = time.perf_counter()
            for _ in range(2):
                next(iter(swap(outgoing, group).values()))[0].item()
            times.append((time.perf_counter() - began) / 2)
        return max(gather_json(median(times)))

    # Gloo tells a peer that it is ready before the peer sends, so a hop is a whole round trip. NCCL's is half of one.
    hop, size = seconds(1, 9), 1 << 16
    while (taken := seconds(size, 1)) < 0.25 + 4 * hop and size * ranks < LARGEST_PROBE:
        size *= 2
    return hop * (1 if device.type == "cpu" else 2), size * (ranks - 1) / max(taken - hop, taken / 2)
