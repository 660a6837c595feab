"""The layout of a model sharded with `fully_shard`."""

import warnings
from collections.abc import Collection
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardPlacement

from lowrank_core import LowRankError
from lowrank_core._torch import local_part
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.comm.collectives import Group, reduce_scatter, size, world_size
from lowrank_core.comm.groups import group_of_one, shared_group
from lowrank_core.comm.topology import Topology, consecutive_nodes, from_node_size, resolve_node_size, spanning_warning
from lowrank_core.layout.builder import build_layout
from lowrank_core.layout.gradients import after_each_gradient
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.layout.visible import VisibleGradients
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Describer, Parameter, clean_name, distinct_parameters
from lowrank_core.spans import Span, ceil_div, even_share, pad_to

from . import _torch, pipeline
from .fsdp2_hybrid import EXPERTS_FIX, HYBRID_FIX, hybrid_layout


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, the root still shows its unsharded weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def fsdp2_layout(model: nn.Module, trained: Collection[Tensor], node_size: int | None, stages: Group) -> Layout:
    groups, describe = _torch.fsdp2_groups(model), Describer(model)
    if stages is not None:
        describe.add_other_stages(gather_json(describe.ends))
    names: dict[Any, list[str]] = {param: names for names, param in distinct_parameters(model)}
    with on_every_rank():
        for param, (name, *_) in names.items():
            _check(name, param, param in trained, model)
        infos = {param: describe(names[param], param.shape) for param in names if isinstance(param, DTensor)}
        _check_experts(groups, infos)
        _check_stages(infos, size(stages))
    options: dict[str, Any] = {
        "own_parameters": {clean_name(names[param][0]): param for param in names if param not in infos}
    }
    options |= {"is_current": _torch.fsdp2_is_unchanged(groups), "reshard": partial(reshard, model)}
    is_flat = all(
        param.placements == (ShardPlacement(0),) and param.device_mesh.size() == world_size() for param in infos
    )
    if is_flat and resolve_node_size(node_size) < world_size():
        return _flat_layout(model, groups, infos, trained, node_size, **options)
    return hybrid_layout(model, groups, infos, trained, node_size, stages, **options)


def _flat_layout(
    model: nn.Module,
    groups: list[Any],
    infos: dict[Any, Parameter],
    trained: Collection[Tensor],
    node_size: int | None,
    **options: Any,
) -> Layout:
    """The model is sharded across nodes. FSDP would reduce over all ranks, so the gradients are taken before it can."""
    if message := spanning_warning(HYBRID_FIX):
        warnings.warn(message, stacklevel=1)
    device, reduce_dtype = _torch.fsdp2_device_and_dtype(groups[0])
    topology, shards = from_node_size(node_size), []
    for param, info in infos.items():
        weight_span = _rows(info, param.device_mesh.size(), param.device_mesh.get_coordinate()[-1])
        gradient_span = _rows(info, topology.node_size, topology.local_rank)
        shards.append(Shard(info, param, weight_span, partial(_torch.flat_shard, param), gradient_span))
    taken = [shard for shard in shards if shard.param in trained]
    gradients = _NodeGradients(shards, trained, groups, topology, device, reduce_dtype)
    options |= {"name": "fully sharded FSDP2", "replicated": False, "check": gradients.take_what_fsdp_has_reduced}
    dtype = reduce_dtype or (taken or shards)[0].param.dtype
    layout = build_layout(model, shards, gradients, topology, device, dtype, **options)
    gradients.hook_unsharded_weights(model, layout.patches)
    for group in groups:
        _torch.fsdp2_on_gather(group, layout.gathers.add, layout.patches)
    return layout


class _NodeGradients(VisibleGradients):
    """Each `.grad` is the node's mean, as a DTensor that is sharded by rows over the node's ranks.

    It is reduced in the backward pass itself. That takes far less time than the gathers of weights between nodes do.
    """

    lockstep = True

    def __init__(
        self,
        shards: list[Shard],
        trained: Collection[Tensor],
        groups: list[Any],
        topology: Topology,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__({shard.name: shard.param for shard in shards if shard.param in trained}, device)
        self.are_read_in_background, self._is_first_step = True, True
        self._topology, self._reduce_dtype = topology, dtype
        # A frozen parameter may be unfrozen at any step, and one that another optimizer trains is left to FSDP.
        self._shards = {s.param: s for s in shards if s.param in trained or not s.param.requires_grad}
        self._group_of = {param: group for group in groups for param in _torch.fsdp2_parameters(group)}
        # Not the topology's group, whose collectives run beside the backward pass.
        self._node = None if topology.fast is None else shared_group(consecutive_nodes(topology.node_size))
        self._mesh = DeviceMesh.from_group(self._node or group_of_one(), device.type)

    def hook_unsharded_weights(self, model: nn.Module, patches: Patches) -> None:
        """Gradients go to the unsharded weights, which a module shows until its forward ends. They last for the run."""
        waiting = {
            (module, attribute): self._shards[param]
            for module in model.modules()
            for attribute, param in module.named_parameters(recurse=False)
            if param in self._shards
        }
        hooked: set[Shard] = set()

        @torch.compiler.disable
        def hook_unsharded(module: nn.Module, args: Any, output: Any) -> None:
            for owner, attribute in list(waiting):
                if not isinstance(unsharded := getattr(owner, attribute), DTensor):
                    shard = waiting.pop((owner, attribute))
                    if shard not in hooked:
                        hooked.add(shard)
                        patches.keep(after_each_gradient(unsharded, self._reduce, shard))

        for module in model.modules():
            if isinstance(module, FSDPModule):
                patches.keep(module.register_forward_hook(hook_unsharded, prepend=True))

    def take_what_fsdp_has_reduced(self) -> None:
        """FSDP has itself reduced the gradient of a parameter that was added in this step. Later, that is an error."""
        for param, shard in self._shards.items():
            gradient = param.grad
            if gradient is None or (isinstance(gradient, DTensor) and gradient.device_mesh == self._mesh):
                continue
            if not self._is_first_step or not isinstance(gradient, DTensor):
                raise LowRankError(
                    f"The .grad of {shard.name} is not sharded over the node. Either it was assigned, where an edit in "
                    "place would work, or FSDP reduced it densely because the weight was used outside its module's "
                    f"forward. Call the module, or use a hybrid layout. {HYBRID_FIX}"
                )
            param.grad = None
            self._add(shard, shard.gradient_span.of(gradient.full_tensor().flatten()).clone())
        self._is_first_step = False

    def _reduce(self, shard: Shard, unsharded: Tensor) -> None:
        ranks = self._topology.node_size
        assert unsharded.grad is not None
        whole, unsharded.grad = unsharded.grad.to(self._reduce_dtype or unsharded.dtype).flatten(), None
        if (divide_factor := _torch.fsdp2_divide_factor(self._group_of[shard.param])) is not None:
            whole = whole * (world_size() / divide_factor)
        width = ceil_div(shard.info.shape[0], ranks) * prod(shard.info.shape[1:])
        share = reduce_scatter(pad_to(whole, ranks * width).view(ranks, width), self._node, mean=True)
        self.drop_spent()
        self._add(shard, share[: shard.gradient_span.length])
        self.arrived(shard.name)

    def _add(self, shard: Shard, share: Tensor) -> None:
        param = shard.param
        rows = share.to(param.dtype).view(len(share) // max(1, prod(param.shape[1:])), *param.shape[1:])
        if param.grad is None:
            gradient = DTensor.from_local(
                rows, self._mesh, [ShardPlacement(0)], shape=param.shape, stride=param.stride()
            )
            param.grad = gradient.to(param.device)
        else:
            local_part(param.grad).add_(rows.to(param.device))


def _rows(info: Parameter, ranks: int, rank: int) -> Span:
    rows, width = even_share(info.shape[0], ranks, rank), prod(info.shape[1:])
    return Span(rows.start * width, rows.stop * width)


def _check(name: str, param: Any, is_trained: bool, model: nn.Module) -> None:
    if param.is_meta:
        raise LowRankError(f"{name} is on the meta device. Call to_empty and initialize the weights before wrap.")
    if not is_trained or isinstance(param, DTensor):
        return
    # Inside a module that is sharded, a plain parameter is one of fully_shard's ignored_params.
    if not any(isinstance(each, FSDPModule) and param in set(each.parameters()) for each in model.modules()):
        raise LowRankError(
            f"{name} is not sharded. Call fully_shard on the root module too, and call wrap before the first forward."
        )


def _check_experts(groups: list[Any], infos: dict[Any, Parameter]) -> None:
    """Only FSDP's meshes tell which ranks hold copies of an expert."""
    in_groups = {param for group in groups for param in _torch.fsdp2_parameters(group)}
    for param, info in infos.items():
        if param not in in_groups and "ep" in (param.device_mesh.mesh_dim_names or ()):
            raise LowRankError(f"{info.name} has expert parallelism, but FSDP ignores it. {EXPERTS_FIX}")


def _check_stages(infos: dict[Any, Parameter], stages: int) -> None:
    if (ranks := stages * max(param.device_mesh.size() for param in infos)) != world_size():
        raise LowRankError(
            f"The model lies on {ranks} of the {world_size()} ranks. To shard inside each node: {HYBRID_FIX} "
            f"{pipeline.FIX}"
        )
