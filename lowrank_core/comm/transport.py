"""NCCL takes InfiniBand wherever a machine has it, although that fabric does not reach from one island to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from lowrank_core._torch import around_new_groups
from lowrank_core.errors import LowRankError
from lowrank_core.patches import Patches


def sockets_between_nodes(node_size: int) -> Patches:
    """From here on, each new NCCL group that spans nodes uses sockets. Call it before `init_process_group`.

    A node is `node_size` consecutive ranks, and a group inside one is left alone. A `with` block on the result ends it.
    """
    return sockets_between(lambda rank: rank // node_size)


def sockets_between(node_of: Callable[[int], int]) -> Patches:
    if dist.is_initialized():
        raise LowRankError("The default process group has chosen its transport. Call sockets_between_nodes before it.")

    def options_for(ranks: Sequence[int], options: Any) -> Any:
        if len(set(map(node_of, ranks))) == 1:
            return None
        options = dist.ProcessGroupNCCL.Options() if options is None else options
        options.config.net_name = "Socket"
        return options

    patches = Patches()
    around_new_groups(options_for, patches.around)
    return patches
