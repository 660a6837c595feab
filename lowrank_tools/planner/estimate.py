"""Bytes, memory and time of a step, by arithmetic. docs/measured/planner.md has the model and its errors."""

import functools
import json
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lowrank_core.codecs.levels import ENCODING_BYTES
from lowrank_core.engine.workspace import MOST_ROUNDED_BITS
from lowrank_core.links.process_group import hops, sent_per_byte
from lowrank_core.method.eigen.slab import LARGE_FIELDS
from lowrank_core.planning.budget import Plan, make_plan
from lowrank_core.planning.chunks import chunk_count, cut, make_batches
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.planning.schedule import PEAK
from lowrank_core.planning.store_traffic import REQUESTS_IN_A_ROW, snapshot_bytes, store_traffic
from lowrank_core.planning.syncs import SyncPlan, plan_syncs
from lowrank_core.settings import Settings, read_settings
from lowrank_core.spans import ceil_div

from .shapes import ModelShape
from .step_cost import StepCost, largest_encoding, local_step_cost, step_cost

SHARDED = ("zero3", "fsdp2", "fsdp1")
ADAMW_PASSES = 7
"""How often fused AdamW reads or writes an fp32 number for each weight."""
BACKWARD = 2 / 3
"""Its share of a pass."""
DENSE_OVERLAP = 0.5
DENSE_BUCKET_BYTES = 25 << 20
"""DDP's default. The last bucket leaves only when backward is over."""
SHARED_BYTES = 6
"""With local steps, of a parameter's shared weight and outer momentum."""
OFFLOAD_TRIPS = 1.2
"""How often, in a step, an offloaded byte goes to the device and back. Sketches read the residual again."""
PAYLOAD_SHARE = 1448 / (1514 + 66 / 2)
"""A frame of 1,514 bytes carries 1,448 of TCP's payload. A node gets as many, and acknowledges two with 66 bytes."""
SNAPSHOT_COPIES = 2
"""A site's hosts hold a part of a snapshot, and some of it again while that is encrypted."""


def plan_for(shape: ModelShape, settings: dict[str, Any], element_size: int) -> Plan:
    return _plan_for(shape, json.dumps(settings), element_size)


@functools.cache
def _plan_for(shape: ModelShape, settings: str, element_size: int) -> Plan:
    chosen = read_settings(json.loads(settings))
    return (plan_syncs if chosen.local_steps else make_plan)(shape.parameters, chosen, element_size)


@dataclass(frozen=True)
class Bytes:
    """What one node sends in a step."""

    cores: float
    """With the sketches and the dense vectors."""
    peak: float
    gathers: float
    all_reduce: float

    @property
    def total(self) -> float:
        return self.cores + self.gathers


def sent_bytes(
    shape: ModelShape, settings: dict[str, Any], element_size: int, nodes: int, node_size: int, backend: str
) -> Bytes:
    plan, share = plan_for(shape, settings, element_size), sent_per_byte(nodes)
    gathers = 0.0
    if backend in SHARDED and node_size == 1 and not isinstance(plan, SyncPlan):
        # FSDP gathers blocks for backward too. ZeRO-3 keeps up to 1e9 parameters that it will soon need again.
        again = max(0, shape.numel - 1e9) if backend == "zero3" else shape.in_blocks
        gathers = (shape.numel + again) * element_size * share / 2
    fixed = [m.core_bytes if m.adaptive else m.peak_bytes for m in plan.matrices.values()]
    everything = plan.fixed_bytes + sum(m.peak_bytes for m in plan.matrices.values())
    peak = min(everything, max(PEAK * plan.average_bytes, plan.fixed_bytes + sum(fixed)))
    return Bytes(plan.average_bytes * share, peak * share + gathers, gathers, plan.all_reduce_bytes * share)


@dataclass(frozen=True)
class Hardware:
    nodes: int
    node_size: int
    link: float
    """Bytes a second that a node can send."""
    round_trip: float
    flops: float
    """Sustained by one device in the forward and backward pass."""
    tensor_flops: float
    """The same for fp32 matmuls on tensor cores."""
    plain_flops: float
    """The same for fp32 without them."""
    fp64_flops: float
    memory_speed: float
    memory: float
    node_link: float
    """Bytes a second that a device can receive from the others of its node."""
    kernel_seconds: float
    """That a launch takes of the host."""
    host_memory: float = math.inf
    """Of a machine, or of an island."""
    host_link: float = math.inf
    """Bytes a second between a device and host memory, each way."""
    sizes: tuple[int, ...] = ()
    """The devices of each machine, if that is not one node. An island counts as one machine."""
    are_sites: bool = False
    """Whether machines are sites, and the round trip is the store's. `node_size` is then the smallest one's."""
    island_link: float = math.inf
    """Bytes a second that a machine can receive from the others of its island."""
    machine_size: int | None = None
    """The devices of a real machine, if there are islands."""

    @property
    def machines(self) -> tuple[int, ...]:
        return self.sizes or (self.node_size,) * self.nodes

    @property
    def devices(self) -> int:
        return sum(self.machines)

    @property
    def nodes_a_machine(self) -> int:
        return 1 if self.are_sites else max(self.machines) // self.node_size

    @functools.cached_property
    def loads(self) -> tuple[float, float]:
        """What the busiest machine sends, and what all do, as multiples of what a node sends in an all-reduce."""
        counts = [size // self.node_size for size in self.machines]
        loads = [count * (self.nodes - count) / max(1, self.nodes - 1) for count in counts]
        return max(loads), sum(loads)

    @property
    def latency(self) -> float:
        """Until all nodes have a mean."""
        return self.round_trip * (REQUESTS_IN_A_ROW if self.are_sites else hops(self.nodes) / 2)

    def ring_speed(self, devices: int) -> float:
        """Of a gather or a reduction among so many neighbours. Their data enters each machine once."""
        return self.node_link if devices <= (self.machine_size or devices) else min(self.node_link, self.island_link)

    def all_to_all_speed(self, devices: int) -> float:
        """A machine's devices share its link, for what comes from other machines."""
        near = min(devices, self.machine_size or devices)
        from_afar = (devices - near) / max(1, devices - 1)
        return min(self.node_link, self.island_link / near / from_afar) if from_afar else self.node_link

    def holds(self, estimate: "Estimate") -> bool:
        return estimate.memory <= self.memory and estimate.host_memory <= self.host_memory

    def step_seconds(self, cost: StepCost, tensor_cores: bool = True) -> float:
        """As if nothing overlapped: not the host with the device, nor projecting with the backward pass."""
        launches = (cost.kernels + cost.node_collectives) * self.kernel_seconds
        matmuls = cost.matmul_operations / (self.tensor_flops if tensor_cores else self.plain_flops)
        matmuls += cost.bf16_operations / self.flops
        transfers = cost.memory_bytes / self.memory_speed + cost.node_bytes / self.all_to_all_speed(self.node_size)
        return launches + matmuls + cost.fp64_operations / self.fp64_flops + transfers

    @property
    def goodput(self) -> float:
        return self.link * PAYLOAD_SHARE


@dataclass(frozen=True)
class Estimate:
    sent: float
    """By the busiest machine, in a step."""
    peak_sent: float
    sent_by_all: float
    memory: float
    host_memory: float
    compute_seconds: float
    node_seconds: float
    """Of the traffic inside a node, that compute does not hide."""
    offload_seconds: float
    waiting_seconds: float
    """For other nodes."""

    @property
    def sent_with_headers(self) -> float:
        return self.sent / PAYLOAD_SHARE

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.node_seconds + self.offload_seconds + self.waiting_seconds

    @property
    def busy(self) -> float:
        """Return the share of a step in which the devices compute."""
        return self.compute_seconds / self.seconds


class _State(NamedTuple):
    """The optimizer's bytes in a node."""

    on_devices: float
    offloaded: float
    moved: float
    """To the devices and back, in a step."""


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    tokens: int
    """For each device in a step."""
    element_size: int
    hardware: Hardware
    accumulation: int = 1
    expert_parallel: int = 1

    @property
    def micro_batch(self) -> int:
        return ceil_div(self.tokens, self.shape.sequence_length * self.accumulation)

    @property
    def batch(self) -> int:
        """Return the tokens of all devices in a step."""
        return self.tokens * self.hardware.devices

    @property
    def pass_seconds(self) -> float:
        """Of all micro-batches."""
        attention = self.shape.layers * self.shape.width * self.shape.sequence_length
        return 6 * (self.shape.multiplied + attention) * self.tokens / self.hardware.flops

    @property
    def activations_a_sequence(self) -> float:
        """With recomputation, and its logits."""
        shape = self.shape
        return shape.sequence_length * (self.element_size * shape.width * (shape.layers + 40) + 10 * shape.vocabulary)

    def lowrank(self, backend: str, settings: dict[str, Any]) -> Estimate:
        hardware, shape, chosen = self.hardware, self.shape, read_settings(settings)
        plan = plan_for(shape, settings, self.element_size)
        sent = sent_bytes(shape, settings, self.element_size, hardware.nodes, hardware.node_size, backend)
        if isinstance(plan, SyncPlan):
            state = self._local_state(plan, chosen)
            step = hardware.step_seconds(local_step_cost(shape.parameters, plan, hardware.node_size))
        else:
            state = self._state(plan, chosen)
            rounded_weights = self.element_size < 4 and backend.startswith("zero")
            cost = step_cost(shape.parameters, plan, hardware.node_size, rounded_weights)
            step = hardware.step_seconds(cost, tensor_cores=plan.bits <= MOST_ROUNDED_BITS)
        memory = self._weights_and_gradients(hardware.node_size, backend not in SHARDED) + self._working_memory()
        memory += state.on_devices / hardware.node_size
        memory += ENCODING_BYTES * largest_encoding(shape.parameters, plan, hardware.node_size)
        if sent.gathers:
            memory -= shape.numel * self.element_size * (1 - 1 / hardware.nodes)
        (most, total), in_transit, delay = hardware.loads, 0.0, chosen.sync_delay
        if hardware.are_sites and isinstance(plan, SyncPlan):  # Its delay grows by itself, up to a whole round.
            traffic, delay = store_traffic(plan, max(2, hardware.nodes), hardware.node_size), len(plan.parts)
            most = max(traffic.downloaded, traffic.uploaded) / sent.total if sent.total else 0.0
            total = hardware.nodes * traffic.downloaded / sent.total if sent.total else 0.0
            in_transit = SNAPSHOT_COPIES * snapshot_bytes(plan) / len(plan.parts)
        estimate = Estimate(
            sent=most * sent.total,
            peak_sent=most * sent.peak,
            sent_by_all=total * sent.total,
            memory=memory,
            host_memory=hardware.nodes_a_machine * state.offloaded + in_transit,
            compute_seconds=self.pass_seconds + step,
            node_seconds=self._node_seconds(hardware.node_size, backend in SHARDED),
            offload_seconds=state.moved / hardware.node_size / hardware.host_link,
            waiting_seconds=0,
        )
        transfer = estimate.sent / hardware.goodput
        if delay:  # It waits if the link carries less than a sync a step, or a sync outlasts its delay.
            waiting = max(transfer, (transfer + hardware.latency) / delay) - estimate.seconds
        else:
            waiting = transfer - self._hidden(plan, most * sent.cores / hardware.goodput) + hardware.latency
        return replace(estimate, waiting_seconds=max(0, waiting))

    def dense(self, across_nodes: bool, overlap: float, wire_bytes: int) -> Estimate:
        """AdamW, sharded inside each node or over all devices. Transfers hide behind `overlap` of the last pass.

        Across nodes it is credited with one reduction and two gathers a step, however many micro-batches it takes.
        """
        hardware, numel, machines = self.hardware, self.shape.numel, len(self.hardware.machines)
        shards = hardware.devices if across_nodes else min(hardware.machines)
        sent = numel * wire_bytes * sent_per_byte(machines) * (1.5 if across_nodes else 1)
        memory = self._weights_and_gradients(shards, False) + (8 * numel + self._masters) / shards
        leaves_early = max(0, 1 - DENSE_BUCKET_BYTES / (numel * wire_bytes))
        hidden = overlap * leaves_early * self.pass_seconds / (1 if across_nodes else self.accumulation)
        return Estimate(
            sent=sent,
            peak_sent=sent,
            sent_by_all=machines * sent,
            memory=memory + self._working_memory(),
            host_memory=0,
            compute_seconds=self.pass_seconds + 4 * ADAMW_PASSES * numel / shards / hardware.memory_speed,
            node_seconds=self._node_seconds(min(hardware.machines), sharded_weights=True),
            offload_seconds=0,
            waiting_seconds=max(0, sent / hardware.goodput - hidden) + hardware.round_trip * min(2, machines - 1),
        )

    @property
    def _masters(self) -> int:
        """The bytes that keep a 16-bit model's weights at full precision."""
        return 4 * self.shape.numel * (self.element_size < 4)

    def _state(self, plan: Plan, settings: Settings) -> _State:
        matrices = [m for m in plan.matrices.values() if not isinstance(m, EigenPlan)]
        in_frames = [m for m in plan.matrices.values() if isinstance(m, EigenPlan)]
        compressed = sum(m.numel for m in matrices)
        numbers = sum((m.rows + m.columns + 2 * m.rank) * m.rank for m in matrices)
        numbers += 2 * (self.shape.numel - sum(m.numel for m in plan.matrices.values()))
        numbers += sum(m.numel - 2 * m.rank**2 for m in matrices if m.rule == "muon")
        small, large = 4 * numbers, 4 * compressed * settings.residual + self._masters
        for matrix in in_frames:
            sizes = matrix.state_bytes(rounds=plan.bits <= MOST_ROUNDED_BITS)
            large += sum(size for name, size in sizes.items() if name in LARGE_FIELDS)
            small += sum(size for name, size in sizes.items() if name not in LARGE_FIELDS)
        if settings.offload:
            return _State(small, large, OFFLOAD_TRIPS * large)
        return _State(small + large, 0, 0)

    def _local_state(self, plan: SyncPlan, settings: Settings) -> _State:
        own = sum(p.numel * (4 if p.name in plan.muon else 8) for p in self.shape.parameters) + self._masters
        shared = SHARED_BYTES * self.shape.numel
        if settings.offload:
            return _State(0, own + shared, own + 2 * shared / len(plan.parts))
        return _State(own + shared, 0, 0)

    def _working_memory(self) -> float:
        """A micro-batch's activations, and a block's weights and gradients, twice."""
        shape = self.shape
        largest_block = max((shape.in_blocks - self._on_other_ranks) / shape.layers, shape.width * shape.vocabulary)
        return self.micro_batch * self.activations_a_sequence + 4 * self.element_size * largest_block

    def _weights_and_gradients(self, shards: int, whole_weights: bool) -> float:
        numel = self.shape.numel
        return self.element_size * (
            (numel - self._on_other_ranks if whole_weights else numel / shards) + numel / shards
        )

    @property
    def _on_other_ranks(self) -> float:
        """Return the parameters of the experts that a device never has whole."""
        return self.shape.in_experts * (1 - 1 / self.expert_parallel)

    @property
    def _routing_seconds(self) -> float:
        """In each layer a token goes to its experts and back, in the forward pass and in the backward pass."""
        shape, degree = self.shape, self.expert_parallel
        moved = 4 * self.tokens * shape.experts_a_token * shape.layers * shape.width * self.element_size
        return moved * (1 - 1 / degree) / self.hardware.all_to_all_speed(degree)

    def _node_seconds(self, devices: int, sharded_weights: bool) -> float:
        """Each micro-batch reduces the gradients, and gathers sharded weights twice. Whole ones are gathered a step."""
        shape, degree = self.shape, self.expert_parallel
        of_experts = shape.in_experts / degree * (1 - min(1, degree / devices))
        numbers = (shape.numel - shape.in_experts) * (1 - 1 / devices) + of_experts
        once = numbers * self.element_size / self.hardware.ring_speed(devices)
        in_passes = once * self.accumulation * (3 if sharded_weights else 1)
        return max(0, in_passes - self.pass_seconds) + (0 if sharded_weights else once) + self._routing_seconds

    def _hidden(self, plan: Plan, transfer: float) -> float:
        """The seconds of the transfer that pass before the last backward pass is over. Chunks queue for the link."""
        backward, free_at, hidden = BACKWARD * self.pass_seconds / self.accumulation, 0.0, 0.0
        batches = make_batches(self.shape.parameters, plan, {})
        for chunk in cut(self.shape.parameters, batches, chunk_count(plan)):
            size = sum(plan.matrices[matrix.name].average_bytes for i in chunk.batches for matrix in batches[i])
            start = max(free_at, chunk.ready * backward)
            free_at = min(backward, start + transfer * size / plan.average_bytes)
            hidden += free_at - start
        return hidden
