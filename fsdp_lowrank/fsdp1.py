"""The layout of a model wrapped in `FullyShardedDataParallel`, and its communication hook."""

import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import Topology, from_node_size, from_sharding, resolve_node_size, spanning_warning
from lowrank_core.layout.builder import build_layout
from lowrank_core.layout.gradients import after_each_gradient
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.selection import Describer

from ._torch import FlatMember, FlatUnit, fsdp1_units
from .fsdp1_gradients import ShardedAcrossNodes, UnitGradients

HYBRID_FIX = "Use sharding_strategy=ShardingStrategy.HYBRID_SHARD, with a device_mesh of (nodes, ranks_per_node)."


def comm_hook(optimizer: Any, gradient: Tensor, output: Tensor | None = None) -> None:
    """For `model.register_comm_hook(optimizer, comm_hook)`, after `wrap(model, register_hook=False)`."""
    if not isinstance(getattr(optimizer, "flat_model", None), FlatModel):
        raise LowRankError("comm_hook's state must be the optimizer that fsdp_lowrank.wrap returned for this model.")
    optimizer.flat_model.gradients.reduce(gradient, output)


class FlatModel:
    def __init__(
        self, model: nn.Module, trained: Collection[Tensor], node_size: int | None, before: "FlatModel | None"
    ) -> None:
        """`before` is the layout of the same model that this one replaces."""
        self._units = units = fsdp1_units(model)
        members = [(unit, member) for unit in units for member in unit.members()]
        with on_every_rank():
            self._check(trained, members)
        first = units[0]
        spans_nodes = first.sharded and first.between_nodes is None and resolve_node_size(node_size) < world_size()
        topology = _topology(first, spans_nodes, node_size)

        describe, paths = Describer(model), {module: path for path, module in model.named_modules()}
        shards, named = [], {}
        for unit, member in members:
            info = describe([f"{paths[module]}.{name}" for module, name in member.owners], member.shape)
            gradient_span = topology.share(info.numel) if spans_nodes else member.own
            span_of, weight = partial(unit.span_in, member), partial(_weight, unit, member)
            fill = partial(_fill, span_of)
            shards.append(Shard(info, member.param, member.own, weight, gradient_span, span_of, fill, member.number))
            named[info.name] = unit, member
        trained_names = [shard.name for shard in shards if shard.param in trained]
        kind = ShardedAcrossNodes if spans_nodes else UnitGradients
        self.gradients: UnitGradients = kind(named, trained_names, topology, before.gradients if before else None)
        name = "fully sharded FSDP1" if spans_nodes else "hybrid FSDP1" if first.sharded else "FSDP1 with no sharding"
        options = {
            "name": name,
            "replicated": not spans_nodes,
            "check": self._require_reduced,
            "reshard": self._reshard,
        }
        self.layout = build_layout(model, shards, self.gradients, topology, first.device, first.reduce_dtype, **options)

        for index, unit in enumerate(units):
            self.layout.patches.callback(unit.set_hook, None, None)
            self.layout.patches.keep(after_each_gradient(unit.flat, self._note, index))
            if spans_nodes:
                unit.on_gather(self.layout.gathers.add, self.layout.patches)

    def _note(self, index: int, flat: Tensor) -> None:
        """The communication hook is not told which unit calls it. This runs just before it does."""
        self.gradients.current = self._units[index]

    def _reshard(self) -> None:
        for unit in self._units:
            if unit.flat.grad is None:  # Or else backward has done it.
                unit.reshard()

    def _require_reduced(self) -> None:
        for unit in self._units:
            if unit.flat.grad is not None and unit.flat.grad.numel() != unit.shard().numel():
                raise LowRankError(
                    "The last backward pass before optimizer.step() ran under no_sync. Run that one outside it."
                )

    def _check(self, trained: Collection[Tensor], members: list[tuple[FlatUnit, FlatMember]]) -> None:
        if set(trained) - {member.param for _, member in members}:
            raise LowRankError(
                "Some trainable parameters are outside FSDP. Pass wrap the root FSDP module, with no ignored_states."
            )
        if len({(unit.sharded, unit.between_nodes is None, unit.group.size()) for unit in self._units}) > 1:
            raise LowRankError("The FSDP units use different sharding strategies. Use one for the whole model.")
        unit = self._units[0]
        ranks = unit.group.size() * (1 if unit.between_nodes is None else unit.between_nodes.size())
        if ranks != world_size():
            raise LowRankError(
                f"FSDP covers {ranks} of the {world_size()} ranks. Pipeline and tensor parallelism need "
                f"FSDP2. To shard inside each node: {HYBRID_FIX}"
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


def _topology(unit: FlatUnit, spans_nodes: bool, node_size: int | None) -> Topology:
    if spans_nodes:
        if message := spanning_warning(HYBRID_FIX):
            warnings.warn(message, stacklevel=1)
        return from_node_size(node_size)
    mine = dist.get_process_group_ranks(unit.group) if unit.sharded else [dist.get_rank()]
    nodes = [list(ranks) for ranks in sorted(set(map(tuple, gather_json(mine))))]
    return from_sharding(nodes, node_size, HYBRID_FIX)


def _weight(unit: FlatUnit, member: FlatMember) -> Tensor:
    return member.in_shard.of(unit.shard())


def _fill(span_of: Callable[[Tensor], Tensor], tensor: Tensor, values: Tensor) -> None:
    span_of(tensor).copy_(values)
