"""The layout of a model wrapped in `FullyShardedDataParallel`, and its communication hook."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core.comm.collectives import gather_json, reduce_scatter, world_size
from lowrank_core.comm.topology import from_node_size, from_sharding, spanning_warning
from lowrank_core.errors import on_every_rank
from lowrank_core.layout.gradients import Collector
from lowrank_core.layout.shard import Layout, Shard, persistent_buffers
from lowrank_core.planning.selection import Describer
from lowrank_core.spans import Span

from ._torch import FlatMember, FlatUnit, fsdp1_units

HYBRID_FIX = "Use sharding_strategy=ShardingStrategy.HYBRID_SHARD, with a device_mesh of (nodes, ranks_per_node)."


def comm_hook(optimizer: Any, gradient: Tensor, output: Tensor | None = None) -> None:
    """For `model.register_comm_hook(optimizer, comm_hook)`, after `wrap(model, register_hook=False)`."""
    if not isinstance(getattr(optimizer, "flat_model", None), FlatModel):
        raise LowRankError("comm_hook's state must be the optimizer that fsdp_lowrank.wrap returned for this model.")
    optimizer.flat_model.reduce(gradient, output)


class FlatModel:
    """A hybrid or unsharded unit keeps its node's gradient in `.grad`. A fully sharded one hands it to a collector."""

    def __init__(self, model: nn.Module, trained: Collection[Tensor], node_size: int | None) -> None:
        self._units = units = fsdp1_units(model)
        members = [(unit, member) for unit in units for member in unit.members()]
        with on_every_rank():
            self._check(trained, members)
        first = units[0]
        spans_world = first.sharded and first.between_nodes is None
        if spans_world:
            if message := spanning_warning(HYBRID_FIX):
                warnings.warn(message, stacklevel=3)
            topology = from_node_size(node_size)
        else:
            mine = dist.get_process_group_ranks(first.group) if first.sharded else [dist.get_rank()]
            nodes = [list(ranks) for ranks in sorted(set(map(tuple, gather_json(mine))))]
            topology = from_sharding(nodes, node_size, HYBRID_FIX)

        taken = [(unit, member) for unit, member in members if spans_world and member.param in trained]
        self._taken: dict[FlatUnit, list[tuple[int, Span]]] = {unit: [] for unit in units}
        for index, (unit, member) in enumerate(taken):
            self._taken[unit].append((index, member.in_flat))
        numels, dtypes = [member.in_flat.length for _, member in taken], [unit.reduce_dtype for unit, _ in taken]
        self._collector = Collector(numels, dtypes, topology.fast, first.device) if spans_world else None
        indices = {id(member): index for index, (_, member) in enumerate(taken)}

        describe, paths, shards = Describer(model), {module: path for path, module in model.named_modules()}, []
        for unit, member in members:
            info = describe([f"{paths[module]}.{name}" for module, name in member.owners], member.shape)
            span, gradient = member.own, partial(_reduced_gradient, unit, member)
            if self._collector is not None:
                span, gradient = (
                    topology.share(info.numel),
                    partial(self._collector.gradient, indices.get(id(member), -1)),
                )
            shards.append(Shard(info, member.param, member.own, partial(_weight, unit, member), span, gradient))
        buffers = partial(persistent_buffers, model)
        self.layout = Layout(
            shards, topology, first.device, first.reduce_dtype.itemsize, buffers, not spans_world, self._collector
        )
        self._current = first
        for unit in units:
            # The hook is not told which unit calls it. This runs just before it does.
            if unit.flat.requires_grad:
                unit.flat.register_post_accumulate_grad_hook(lambda _, unit=unit: setattr(self, "_current", unit))
            if spans_world and topology.nodes > 1:
                unit.on_gather(self.layout.count_gather)

    def _check(self, trained: Collection[Tensor], members: list[tuple[FlatUnit, FlatMember]]) -> None:
        if set(trained) - {member.param for _, member in members}:
            raise LowRankError(
                "Some trainable parameters are outside FSDP. Pass wrap the root FSDP module, with none ignored."
            )
        if len({(unit.sharded, unit.between_nodes is None, unit.group.size()) for unit in self._units}) > 1:
            raise LowRankError("The FSDP units use different sharding strategies. Use one for the whole model.")
        unit = self._units[0]
        ranks = unit.group.size() * (1 if unit.between_nodes is None else unit.between_nodes.size())
        if ranks != world_size():
            raise LowRankError(
                f"FSDP covers {ranks} of the {world_size()} ranks. Tensor and pipeline parallelism are not supported. "
                f"To shard inside each node: {HYBRID_FIX}"
            )
        if any(unit.hook is not None for unit in self._units):
            raise LowRankError("The model already has a communication hook. Remove it: lowrank does the communication.")

    def register(self, optimizer: Any) -> None:
        for unit in self._units:
            unit.set_hook(optimizer, comm_hook)

    def require_hook(self) -> None:
        if any(unit.hook is None for unit in self._units):
            raise LowRankError(
                "Call model.register_comm_hook(optimizer, fsdp_lowrank.comm_hook) before the first forward."
            )

    def reduce(self, gradient: Tensor, output: Tensor | None) -> None:
        if output is None:
            return
        if self._collector is None:
            ranks = self.layout.topology.node_size
            output.copy_(reduce_scatter(gradient.div_(ranks).view(ranks, -1), self.layout.topology.fast))
            return
        for index, span in reversed(self._taken[self._current]):
            self._collector.add(index, span.of(gradient))
        output.zero_()

    def zero_grad(self) -> None:
        for unit in self._units:
            unit.flat.grad = None


def _weight(unit: FlatUnit, member: FlatMember) -> Tensor:
    return member.in_shard.of(unit.shard())


def _reduced_gradient(unit: FlatUnit, member: FlatMember) -> Tensor | None:
    if unit.flat.grad is not None and unit.flat.grad.numel() != unit.shard().numel():
        raise LowRankError("The last backward pass before optimizer.step() ran under no_sync. Run that one outside it.")
    return None if unit.flat.grad is None else member.in_shard.of(unit.flat.grad)
