"""Bytes, memory and time of a step, by arithmetic. docs/planning.md states the model and how well it holds."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from lowrank_core.comm.link import hops, sent_per_byte
from lowrank_core.engine.workspace import MOST_ROUNDED_BITS
from lowrank_core.planning.budget import Plan, make_plan
from lowrank_core.planning.parcels import cut, make_batches, parcel_count
from lowrank_core.planning.schedule import PEAK
from lowrank_core.planning.syncs import SyncPlan, plan_syncs
from lowrank_core.settings import Settings, read_settings

from .shapes import ModelShape
from .step_cost import StepCost, local_step_cost, step_cost

SHARDED = ("zero3", "fsdp2", "fsdp1")
ADAMW_PASSES = 7
"""How often fused AdamW reads or writes an fp32 number for each weight."""
BACKWARD = 2 / 3
"""Its share of a pass."""
DENSE_OVERLAP = 0.5
SHARED_BYTES = 6
"""With local steps, of a parameter's shared weight and outer momentum."""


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
    """The same for fp32 without them, and for fp64."""
    memory_speed: float
    memory: float
    node_link: float
    """Bytes a second that a device can receive from the others of its node."""
    kernel_seconds: float
    """That a launch takes of the host."""

    def step_seconds(self, cost: StepCost, tensor_cores: bool = True) -> float:
        """As if nothing overlapped: not the host with the device, nor projecting with the backward pass."""
        launches = (cost.kernels + cost.node_collectives) * self.kernel_seconds
        matmuls = cost.matmul_operations / (self.tensor_flops if tensor_cores else self.plain_flops)
        matmuls += cost.bf16_operations / self.flops
        transfers = cost.memory_bytes / self.memory_speed + cost.node_bytes / self.node_link
        return launches + matmuls + cost.fp64_operations / self.plain_flops + transfers

    @property
    def goodput(self) -> float:
        """An Ethernet frame of 1,514 bytes carries 1,448 of TCP's payload."""
        return self.link * 1448 / 1514


@dataclass(frozen=True)
class Estimate:
    sent: float
    peak_sent: float
    memory: float
    compute_seconds: float
    waiting_seconds: float

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.waiting_seconds


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    tokens: int
    """For each device in a step."""
    element_size: int
    hardware: Hardware

    @property
    def pass_seconds(self) -> float:
        attention = self.shape.layers * self.shape.width * self.shape.sequence_length
        return 6 * (self.shape.multiplied + attention) * self.tokens / self.hardware.flops

    def _working_memory(self) -> float:
        """Activations of one sequence with recomputation, its logits, and a block's weights and gradients, twice."""
        shape = self.shape
        activations = shape.sequence_length * (
            self.element_size * shape.width * (shape.layers + 40) + 10 * shape.vocabulary
        )
        return activations + 4 * self.element_size * max(shape.in_blocks / shape.layers, shape.width * shape.vocabulary)

    def _weights_and_gradients(self, shards: int, whole_weights: bool) -> float:
        """With the fp32 master weights of a 16-bit model."""
        size = self.element_size
        return self.shape.numel * (size / (1 if whole_weights else shards) + (size + 4 * (size < 4)) / shards)

    def lowrank(self, backend: str, settings: dict[str, Any]) -> Estimate:
        hardware, plan = self.hardware, plan_for(self.shape, settings, self.element_size)
        sent = sent_bytes(self.shape, settings, self.element_size, hardware.nodes, hardware.node_size, backend)
        chosen, matrices = read_settings(settings), plan.matrices.values()
        if isinstance(plan, SyncPlan):
            return self._with_local_steps(backend, chosen, plan, sent)
        compressed = sum(m.rows * m.columns for m in matrices)
        state = sum((m.rows + m.columns + 2 * m.rank) * m.rank for m in matrices) + 2 * (self.shape.numel - compressed)
        state += sum(m.numel - 2 * m.rank**2 for m in matrices if m.muon_shape)
        state += compressed * (chosen.residual and not chosen.offload)
        state -= self.shape.numel * (chosen.offload and self.element_size < 4)
        memory = (
            self._weights_and_gradients(hardware.node_size, backend not in SHARDED) + 4 * state / hardware.node_size
        )
        if sent.gathers:
            memory -= self.shape.numel * (self.element_size + 4 * (self.element_size < 4)) * (1 - 1 / hardware.nodes)

        rounded_weights = self.element_size < 4 and backend.startswith("zero")
        cost = step_cost(self.shape.parameters, plan, hardware.node_size, rounded_weights)
        step = hardware.step_seconds(cost, tensor_cores=plan.bits <= MOST_ROUNDED_BITS)
        hidden = self._hidden(plan, sent.cores / hardware.goodput)
        waiting = sent.total / hardware.goodput - hidden + hardware.round_trip * hops(hardware.nodes) / 2
        return Estimate(sent.total, sent.peak, memory + self._working_memory(), self.pass_seconds + step, waiting)

    def _with_local_steps(self, backend: str, settings: Settings, plan: SyncPlan, sent: Bytes) -> Estimate:
        """A step waits if the link carries less than a sync a step, or if one sync takes longer than its delay."""
        assert settings.sync_delay is not None
        hardware, shape = self.hardware, self.shape
        state = sum(p.numel * (SHARED_BYTES + (4 if p.name in plan.muon else 8)) for p in shape.parameters)
        if settings.offload:
            state = -4 * shape.numel * (self.element_size < 4)  # The master weights go too.
        memory = self._weights_and_gradients(hardware.node_size, backend not in SHARDED) + state / hardware.node_size
        compute = self.pass_seconds + hardware.step_seconds(local_step_cost(shape.parameters, plan, hardware.node_size))
        transfer = sent.total / hardware.goodput
        travel = transfer + hardware.round_trip * hops(hardware.nodes) / 2
        waiting = max(0, transfer - compute, travel / settings.sync_delay - compute)
        return Estimate(sent.total, sent.peak, memory + self._working_memory(), compute, waiting)

    def _hidden(self, plan: Plan, transfer: float) -> float:
        """The seconds of the transfer that pass before backward is over. Parcels queue for the link."""
        backward, free_at, hidden = BACKWARD * self.pass_seconds, 0.0, 0.0
        batches = make_batches(self.shape.parameters, plan, {})
        for parcel in cut(self.shape.parameters, batches, parcel_count(plan)):
            size = sum(plan.matrices[matrix.name].average_bytes for i in parcel.batches for matrix in batches[i])
            start = max(free_at, parcel.ready * backward)
            free_at = min(backward, start + transfer * size / plan.average_bytes)
            hidden += free_at - start
        return hidden

    def dense(self, across_nodes: bool, overlap: float) -> Estimate:
        """AdamW, sharded inside each node or over all devices, with transfers hidden behind `overlap` of the pass."""
        hardware = self.hardware
        shards = hardware.node_size * (hardware.nodes if across_nodes else 1)
        sent = self.shape.numel * self.element_size * sent_per_byte(hardware.nodes) * (1.5 if across_nodes else 1)
        memory = self._weights_and_gradients(shards, False) + 8 * self.shape.numel / shards + self._working_memory()
        step, transfer = 4 * ADAMW_PASSES * self.shape.numel / shards / hardware.memory_speed, sent / hardware.goodput
        waiting = max(0, transfer - overlap * self.pass_seconds) + hardware.round_trip * min(2, hardware.nodes - 1)
        return Estimate(sent, sent, memory, self.pass_seconds + step, waiting)
