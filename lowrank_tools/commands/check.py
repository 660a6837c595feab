"""`lowrank check`: launched like a training job, it tries the back ends and the links on the cluster itself."""

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import torch

from lowrank_core.choices import CHOICES
from lowrank_core.comm.agreement import all_ranks, gather_json
from lowrank_core.comm.collectives import all_to_all, over_gloo, world_rank, world_size
from lowrank_core.comm.topology import Topology, from_node_size, machines
from lowrank_tools import islands, units
from lowrank_tools.training import audit
from lowrank_tools.training.backends import BACKENDS, Setup, has_deepspeed
from lowrank_tools.training.launch import process_group, rank_device, say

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
    parser.add_argument("--rule", choices=CHOICES["rule"], help="default: lowrank's own")
    parser.add_argument("--node-size", type=at_least(1), help="ranks that share a fast link")
    parser.add_argument("--json", action="store_true", help="end with the results as one line of JSON")
    add_launch(parser, timeout=120)


def run(args: argparse.Namespace) -> int:
    with process_group(args.timeout), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Advice on layouts is of no use for the probe.
        counts = machines()
        topology = from_node_size(args.node_size or (math.gcd(*counts) if len(counts) > 1 else None))
        device = rank_device()
        names = set(gather_json(torch.cuda.get_device_name() if device.type == "cuda" else "CPU"))
        say(f"{world_size()} ranks on {len(counts)} machines, {' and '.join(sorted(names))}, torch {torch.__version__}")
        findings, links = {}, {}
        for backend in args.backend:
            if backend.startswith("zero") and not all(gather_json(has_deepspeed())):
                say(f"{backend:6} not checked: DeepSpeed is not installed on every node")
                continue
            findings[backend] = _examine(backend, args.rule, topology.node_size)
            say(f"{backend:6} {findings[backend]}")
        for name, send, ranks, lanes in (
            ("inside a node", _send_in_node, topology.node_size, 1),
            ("between nodes", _send_between_nodes, topology.nodes, topology.node_size),
        ):
            if ranks > 1:
                round_trip, rate = _measure(partial(send, topology, device), ranks)
                if send is _send_in_node and not over_gloo(topology.fast, device):
                    round_trip *= 2  # NCCL sends without asking first, so its hop is half of one.
                links[name] = {"round_trip_seconds": round_trip, "bytes_a_second": rate * lanes}
                say(f"{name}: {units.rate(rate * lanes)}, round trip {units.duration(round_trip)}")
        between = _between_machines(counts) if len(counts) > 2 else {}
        if args.json:
            figures = {
                key: {name: getattr(each, key) for name, each in findings.items()} for key in Finding.__annotations__
            }
            say(json.dumps(figures | {"links": links} | between))
    return int(not findings or not all(finding.is_sound for finding in findings.values()))


def _examine(backend: str, rule: str | None, node_size: int) -> Finding:
    """Both runs accumulate, clip, and overlap several buckets and chunks with backward, as a large model does."""
    settings = {"rule": rule, "node_size": node_size, "max_grad_norm": 0.3}
    with audit.as_for_a_large_model():
        exact = audit.audit_against_reference(Setup(backend, settings, accumulation=2))
        shipped = audit.audit_error_feedback(Setup(backend, settings | {"offload": True}, dtype="bf16", accumulation=2))
    return Finding(exact.error, shipped.error, exact.replicas_agree and shipped.replicas_agree)


def _between_machines(counts: list[int]) -> dict[str, object]:
    """Measure from each machine to the next, one pair at a time, and say which share a fast link."""
    links = []
    for index, first in enumerate(accumulate(counts[:-2], initial=0)):
        lanes = min(counts[index : index + 2])
        pairs = [(first + lane, first + counts[index] + lane) for lane in range(lanes)]
        partners = [pair[1 - pair.index(world_rank())] for pair in pairs if world_rank() in pair]
        round_trip, rate = _measure(partial(_send_to, partners), 2)
        links.append(islands.Link(round_trip, rate * lanes))
        say(f"machine {index} to {index + 1}: {units.rate(rate * lanes)}, round trip {units.duration(round_trip)}")
    found = islands.find_islands(counts, links)
    say(islands.advice(counts, found))
    return {"between_machines": [link._asdict() for link in links], "islands": found}


def _send_to(partners: list[int], size: int) -> None:
    outgoing, incoming = ({each: torch.zeros(size, dtype=torch.uint8) for each in partners} for _ in range(2))
    all_ranks().swap(outgoing, incoming, "the measurement of the links between machines")


def _send_in_node(topology: Topology, device: torch.device, size: int) -> None:
    assert topology.fast is not None
    sizes = [size] * topology.node_size
    all_to_all(torch.empty(sum(sizes), dtype=torch.uint8, device=device), sizes, sizes, topology.fast)[0].item()


def _send_between_nodes(topology: Topology, device: torch.device, size: int) -> None:
    topology.counterparts.all_gather(torch.zeros(size, dtype=torch.uint8), "the measurement of the link")


def _measure(send: Callable[[int], None], ranks: int) -> tuple[float, float]:
    """Return the round trip, and the bytes a second that a rank sends while all ranks send. The slowest rank counts.

    `send` gives that many bytes to each of the other `ranks`.
    """

    def seconds(size: int, repeats: int) -> float:
        times = []
        all_ranks().barrier("the measurement of the links")
        for _ in range(repeats):
            began = time.perf_counter()
            for _ in range(2):
                send(size)
            times.append((time.perf_counter() - began) / 2)
        return max(gather_json(median(times)))

    # Gloo tells a peer that it is ready before the peer sends, so a hop is a whole round trip.
    hop, size = seconds(1, 9), 1 << 16
    while (taken := seconds(size, 1)) < 0.25 + 4 * hop and size * ranks < LARGEST_PROBE:
        size *= 2
    return hop, size * (ranks - 1) / max(taken - hop, taken / 2)
