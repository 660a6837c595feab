"""The layout of a model wrapped in `FullyShardedDataParallel`, and its communication hook."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import reduce_scatter, world_size
from lowrank_core.comm.topology import Topology, from_node_size, from_sharding, spanning_warning
from lowrank_core.layout.builder import build_layout, whole_gradients
from lowrank_core.layout.gradients import FrameworkGradients, TakenGradients, after_each_gradient
from lowrank_core.layout.shard import Shard
from lowrank_core.planning.selection import Describer

from ._torch import FlatMember, FlatUnit, fsdp1_units

HYBRID_FIX = "Use sharding_strategy=ShardingStrategy.HYBRID_SHARD, with a device_mesh of (nodes, ranks_per_node)."


def comm_hook(optimizer: Any, gradient: Tensor, output: Tensor | None = None) -> None:
    """For `model.register_comm_hook(optimizer, comm_hook)`, after `wrap(model, register_hook=False)`."""
    if not isinstance(getattr(optimizer, "flat_model", None), FlatModel):
        raise LowRankError("comm_hook's state must be the optimizer that fsdp_lowrank.wrap returned for this model.")
    optimizer.flat_model.reduce(gradient, output)


class FlatModel:
    """A hybrid or unsharded unit keeps its node's gradient in `.grad`. A fully sharded one hands it over whole."""

    def __init__(self, model: nn.Module, trained: Collection[Tensor], node_size: int | None) -> None:
        self._units = units = fsdp1_units(model)
        members = [(unit, member) for unit in units for member in unit.members()]
        with on_every_rank():
            self._check(trained, members)
        self._current = first = units[0]
        spans_world = first.sharded and first.between_nodes is None
        topology = _topology(first, spans_world, node_size)

        describe, paths = Describer(model), {module: path for path, module in model.named_modules()}
        self._taken: dict[FlatUnit, list[tuple[str, FlatMember]]] = {unit: [] for unit in units}
        shards, dtypes, readers = [], {}, {}
        for unit, member in members:
            info = describe([f"{paths[module]}.{name}" for module, name in member.owners], member.shape)
            gradient_span = topology.share(info.numel) if spans_world else member.own
            shards.append(Shard(info, member.param, member.own, partial(_weight, unit, member), gradient_span))
            if member.param in trained:
                self._taken[unit].append((info.name, member))
                dtypes[info.name] = unit.reduce_dtype
                readers[info.name] = partial(_reduced_gradient, unit, member)
        self._gradients: TakenGradients | FrameworkGradients = FrameworkGradients(readers)
        if spans_world:
            taken = [shard for shard in shards if shard.param in trained]
            self._gradients = whole_gradients(taken, dtypes, topology, first.device, lockstep=True)
        name = "fully sharded FSDP1" if spans_world else "hybrid FSDP1" if first.sharded else "FSDP1 with no sharding"
        self._readers = readers
        options = {"name": name, "replicated": not spans_world, "check": self._require_reduced}
        options |= {"reshard": self._reshard, "set_grad": self._set_grad}
        self.layout = build_layout(
            model, shards, self._gradients, topology, first.device, first.reduce_dtype, **options
        )

        for index, unit in enumerate(units):
            self.layout.patches.callback(unit.set_hook, None, None)
            self.layout.patches.keep(after_each_gradient(unit.flat, self._note, index))
            if spans_world and topology.nodes > 1:
                unit.on_gather(self.layout.gathers.add, self.layout.patches)

    def _note(self, index: int) -> None:
        """The communication hook is not told which unit calls it. This runs just before it does."""
        self._current = self._units[index]

    def _reshard(self) -> None:
        for unit in self._units:
            if unit.flat.grad is None:  # Or else backward has done it.
                unit.reshard()

    def _set_grad(self, shard: Shard, values: Tensor) -> None:
        if (gradient := self._readers[shard.name]()) is not None:
            gradient.copy_(values)

    def _require_reduced(self) -> None:
        for unit in self._units:
            if unit.flat.grad is not None and unit.flat.grad.numel() != unit.shard().numel():
                raise LowRankError(
                    "The last backward pass before optimizer.step() ran under no_sync. Run that one outside it."
                )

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
                f"FSDP covers {ranks} of the {world_size()} ranks. Pipeline parallelism is not supported, and tensor "
                f"parallelism needs FSDP2. To shard inside each node: {HYBRID_FIX}"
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
        if isinstance(self._gradients, FrameworkGradients):
            self._gradients.changed()
            if output is not None:
                topology = self.layout.topology
                output.copy_(reduce_scatter(gradient.view(topology.node_size, -1), topology.fast, mean=True))
            return
        assert output is not None
        for name, member in reversed(self._taken[self._current]):
            if member.param.requires_grad:
                self._gradients.add(name, member.in_flat.of(gradient))
        output.zero_()

    def zero_grad(self) -> None:
        for unit in self._units:
            unit.flat.grad = None


def _topology(unit: FlatUnit, spans_world: bool, node_size: int | None) -> Topology:
    if spans_world:
        if message := spanning_warning(HYBRID_FIX):
            warnings.warn(message, stacklevel=1)
        return from_node_size(node_size)
    mine = dist.get_process_group_ranks(unit.group) if unit.sharded else [dist.get_rank()]
    nodes = [list(ranks) for ranks in sorted(set(map(tuple, gather_json(mine))))]
    return from_sharding(nodes, node_size, HYBRID_FIX)


def _weight(unit: FlatUnit, member: FlatMember) -> Tensor:
    return member.in_shard.of(unit.shard())


def _reduced_gradient(unit: FlatUnit, member: FlatMember) -> Tensor | None:
    return None if unit.flat.grad is None else member.in_shard.of(unit.flat.grad)
