"""DeepSpeed's functions for reading and editing what ZeRO holds, where lowrank holds it instead."""

from typing import Any, NoReturn

from torch import Tensor

from lowrank_core import LowRankError, watch
from lowrank_core.comm.groups import shared_peers
from lowrank_core.comm.topology import Topology, consecutive_nodes
from lowrank_core.links.repair import reconcile
from lowrank_core.patches import LIBRARY_PATCHES

from . import _deepspeed
from .stage3 import is_partitioned_in_nodes


def redirect() -> None:
    if LIBRARY_PATCHES.is_first("DeepSpeed's functions for weights"):
        _deepspeed.around_gathered_parameters(_before_an_edit, _send_to_other_nodes, LIBRARY_PATCHES)
        _deepspeed.answer_for_fragments(_fragments_of, LIBRARY_PATCHES)


def _before_an_edit(params: list[Tensor], modifier_rank: int) -> int:
    """DeepSpeed takes the weights from this rank of each node."""
    for optimizer in watch.training(params):
        optimizer.engine.before_weights_are_loaded()
    in_nodes = list(filter(is_partitioned_in_nodes, params))
    return modifier_rank % _deepspeed.partition_group_of(in_nodes[0]).size() if in_nodes else modifier_rank


def _send_to_other_nodes(params: list[Tensor], modifier_rank: int) -> None:
    """Only weights whose checksums differ cross the link."""
    if in_nodes := list(filter(is_partitioned_in_nodes, params)):
        node_size = _deepspeed.partition_group_of(in_nodes[0]).size()
        topology = Topology(None, *shared_peers(consecutive_nodes(node_size)))
        partitions = [_deepspeed.partition(param)[: _deepspeed.held_length(param)] for param in in_nodes]
        purpose = "an edit under GatheredParameters"
        reconcile(partitions, topology, partitions[0].device, purpose, source=modifier_rank // node_size)


def _fragments_of(param: Tensor) -> "_NoFragments":
    if not watch.training([param]):
        raise AttributeError("The parameter is not ZeRO's.")
    return _NoFragments(_deepspeed.is_partitioned(param))


class _NoFragments:
    """Below stage 3, the `safe_get_*` functions give None for what is not there. All else is refused."""

    def __init__(self, is_stage_3: bool) -> None:
        self._is_stage_3 = is_stage_3

    def __getattr__(self, method: str) -> Any:
        return (lambda *arguments: None) if method.startswith("get") and not self._is_stage_3 else _refuse


def _refuse(*arguments: Any) -> NoReturn:
    raise LowRankError(
        "DeepSpeed's safe_get_* and safe_set_* cannot work with LowRankAdam, which keeps no dense gradient or "
        "moment. Read and edit the weights themselves, under ZeRO-3 inside deepspeed.zero.GatheredParameters, and read "
        "the gradient's norm from engine.get_global_grad_norm()."
    )
