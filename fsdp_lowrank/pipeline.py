"""Pipeline parallelism inside a node. Each stage is a model of its own, whose copies lie on the other nodes."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import Group
from lowrank_core.comm.topology import Topology, from_parts, hosts
from lowrank_core.patches import Patches

from . import _torch

FIX = "Pipeline parallelism needs torch.distributed.pipelining, stages under FSDP2, and lowrank run or enable."


def before_schedules(found: Callable[[nn.Module, Group], None], patches: Patches) -> None:
    """Show `found` each of this rank's stages, with its pipeline, before a schedule steps.

    A stage's first forward pass would be too late: it waits for the stage before it, so the ranks could not meet there.
    """
    schedules = sys.modules.get("torch.distributed.pipelining.schedules")
    if schedules is None or not patches.is_first(schedules):
        return

    def step(stock: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
        for module, group in _torch.stages_of(schedule):
            found(module, group or dist.group.WORLD)
        return stock(schedule, *args, **kwargs)

    patches.around(schedules.PipelineScheduleSingle, "step")(step)
    patches.around(schedules.PipelineScheduleMulti, "step")(step)


def topology_of_stage(nodes: list[list[int]], node_size: int | None) -> Topology:
    """Collective. `nodes` has the ranks of each copy of this rank's stage."""
    stages, of_rank = sorted({tuple(map(tuple, theirs)) for theirs in gather_json(nodes)}), hosts()
    replicas = [[rank for ranks in of_replica for rank in ranks] for of_replica in zip(*stages)]
    if node_size not in (None, len(replicas[0])):
        raise LowRankError(f"node_size is {node_size}, but all stages lie on {len(replicas[0])} ranks. Correct it.")
    if len(set(of_rank)) > 1 and sum(len({of_rank[rank] for rank in each}) for each in replicas) > len(set(of_rank)):
        raise LowRankError(
            f"One pipeline lies on the ranks {replicas[0]}, whose machines it shares with another, so activations "
            f"would cross the slow link. Start the script with lowrank run --stages {len(stages)}."
        )
    return from_parts([list(map(list, stage)) for stage in stages])


def renumber(stages: int, node_size: int | None, patches: Patches) -> Callable[[int], int]:
    """Give every node ranks in all stages, of a mesh whose first dimension is the pipeline's.

    It changes the launcher's `RANK`. Return the function that gives the node of a new rank.
    """
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    node_size = node_size or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if ranks % node_size or node_size % stages:
        raise LowRankError(
            f"{ranks} ranks in nodes of {node_size} cannot have {stages} stages in each. Change --stages."
        )
    in_stage, (node, place) = node_size // stages, divmod(rank, node_size)
    patches.callback(os.environ.update, RANK=str(rank))
    os.environ["RANK"] = str(place // in_stage * (ranks // stages) + node * in_stage + place % in_stage)
    return lambda new_rank: new_rank % (ranks // stages) // in_stage
