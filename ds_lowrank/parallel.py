"""`deepspeed.moe` and Ulysses. Both exchange activations in every layer, so their groups have to stay inside a node."""

import functools
from collections.abc import Mapping

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import Topology, from_node_size, machines, resolve_node_size, within_nodes
from lowrank_core.layout.experts import Expert
from lowrank_core.layout.gradients import scale_each_gradient
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import clean_name

from . import _deepspeed

EXPERTS = "deepspeed_moe.experts.deepspeed_experts"
"""The list of a layer's experts, by its path in the layer."""


def topology_around(model: nn.Module, sequences: dist.ProcessGroup | None, node_size: int | None) -> Topology:
    """Collective. On a single machine, a node is by default the fewest ranks that hold whole groups."""
    groups = {"ep_size": [_deepspeed.expert_group(layer) for layer in _spread_layers(model).values()]}
    groups["the sequence-parallel size"] = [] if sequences is None else [sequences]
    own = [(degree, dist.get_process_group_ranks(group)) for degree, each in groups.items() for group in set(each)]
    everyones = sorted(each for theirs in gather_json(own) for each in theirs)

    def crossing(size: int) -> list[tuple[str, list[int]]]:
        return [(degree, ranks) for degree, ranks in everyones if min(ranks) // size != max(ranks) // size]

    if node_size is None and everyones and len(machines()) == 1:
        node_size = next(size for size in range(1, world_size() + 1) if not world_size() % size and not crossing(size))
    node_size = resolve_node_size(node_size)
    for degree, ranks in crossing(node_size):
        raise LowRankError(
            f"The ranks {ranks} exchange activations in every layer, and a node has {node_size}, so those would cross "
            f"the slow link. Set {degree} to a divisor of {node_size}, with consecutive ranks in a group. If several "
            "machines share a fast link, set 'node_size' to the number of their ranks."
        )
    return from_node_size(node_size)


def spread_experts(model: nn.Module, topology: Topology) -> dict[Tensor, Expert]:
    """Collective. Experts are numbered through the whole layer, as in stock's checkpoints."""
    layers, experts = _spread_layers(model), dict[Tensor, Expert]()
    with on_every_rank():
        for path, layer in layers.items():
            _check(path, layer.get_submodule(EXPERTS))

    @functools.cache
    def copies_for(group: dist.ProcessGroup) -> Topology:
        return within_nodes(topology, group.rank())

    for path, layer in layers.items():
        group = _deepspeed.expert_group(layer)
        for name, param in layer.get_submodule(EXPERTS).named_parameters():
            index, _, rest = name.partition(".")
            numbers = range(int(index), layer.num_experts, layer.num_local_experts)
            names = [clean_name(f"{path}.{EXPERTS}.{number}.{rest}") for number in numbers]
            experts[param] = Expert(names, group.rank(), copies_for(group))
    return experts


def weigh_gradients(model: nn.Module, experts: Mapping[Tensor, Expert], parts: int, patches: Patches) -> None:
    """Make the mean over the ranks that hold a parameter the gradient that stock would take.

    Stock adds up the `parts` of a sequence. An expert's gradient is already a sum over its group's tokens. Frozen
    parameters count too, since lowrank learns that they are trained only after their first backward pass.
    """
    for param in filter(Tensor.is_floating_point, model.parameters()):
        if (factor := parts / (len(experts[param].names) if param in experts else 1)) != 1:
            patches.keep(scale_each_gradient(param, factor))


def _spread_layers(model: nn.Module) -> Mapping[str, MoE]:
    return {path: each for path, each in model.named_modules() if isinstance(each, MoE) and each.ep_size > 1}


def _check(path: str, experts: nn.Module) -> None:
    for name in sorted(experts.state_dict().keys() & dict(experts.named_buffers()).keys()):
        raise LowRankError(
            f"{path}.{EXPERTS}.{name} is a buffer of an expert, which lowrank's checkpoints would lose. Make it a "
            "frozen parameter, or register it with persistent=False."
        )
