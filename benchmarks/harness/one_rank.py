"""One rank of a cluster by itself: the real engine on its shards, with groups that only know their size."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowrank_core.comm.peers import Peers
from lowrank_core.comm.topology import Topology
from lowrank_core.engine.engine import Engine
from lowrank_core.engine.parts import Parts, Role
from lowrank_core.engine.vote import Intent
from lowrank_core.groups import group_defaults
from lowrank_core.layout.shard import Layout, NodeSpans, Shard
from lowrank_core.layout.taken import TakenGradients
from lowrank_core.patches import Patches
from lowrank_core.planning.budget import make_plan
from lowrank_core.planning.selection import Parameter
from lowrank_core.settings import read_settings
from lowrank_core.spans import Span, even_share
from lowrank_core.strategies.every_step.strategy import EveryStep


class StandInGroup:
    def __init__(self, ranks: int, rank: int) -> None:
        self.size, self.rank = lambda: ranks, lambda: rank


class EchoingPeers(Peers):
    """Every peer answers with what it was sent."""

    def __init__(self, ranks: int, position: int) -> None:
        super().__init__(None, ["a stand-in"] * ranks, position, timeout=60)

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], purpose: str, tag: int = 0) -> None:
        for peer, tensor in incoming.items():
            tensor.copy_(outgoing[peer])


def stand_in_topology(nodes: int, node_size: int) -> Topology:
    """For the second rank of a node, which owns an embedding of a Llama besides its part of the other matrices."""
    fast: Any = StandInGroup(node_size, 1) if node_size > 1 else None
    return Topology(fast, EchoingPeers(node_size, min(1, node_size - 1)), EchoingPeers(nodes, 0))


def stand_in_collectives(gather: Any, reduce: Any, all_to_all: Any) -> Patches:
    """These take the place of NCCL's collectives in the node."""
    patches = Patches()
    patches.replace(dist, "all_gather_single", gather)
    patches.replace(dist, "reduce_scatter_single", reduce)
    patches.replace(dist, "all_to_all_single", all_to_all)
    patches.replace(dist, "get_backend_config", lambda group: "cuda:nccl")
    return patches


class OneRank:
    """Of a model that computes in bf16. Its shards are fp32 for "fsdp2", and bf16 for "zero".

    It is given its shares of the gradients: dense training reduces those too, and gathers the weights.
    """

    def __init__(
        self, parameters: Sequence[Parameter], backend: str, topology: Topology, device: torch.device, **chosen: Any
    ) -> None:
        shards, node_spans = [], {}
        dtype = torch.float32 if backend == "fsdp2" else torch.bfloat16
        for parameter in parameters:
            spans = _spans(parameter, backend, topology.node_size)
            node_spans[parameter.name] = NodeSpans(spans, spans)
            span = spans[topology.local_rank]
            weight = torch.zeros(span.length, dtype=dtype, device=device)
            shards.append(Shard(parameter, weight, span, weight.detach, span))
        self._gradients, settings = TakenGradients(), read_settings(chosen)
        layout = Layout(shards, node_spans, self._gradients, topology, device, torch.bfloat16)
        plan = make_plan(parameters, settings, layout.gradient_dtype.itemsize)
        self.engine = Engine(EveryStep(Parts(layout, plan, settings, dict.fromkeys(node_spans, Role(group=0)))))

    def new_gradients(self) -> dict[str, Tensor]:
        return {shard.name: torch.empty_like(shard.param) for shard in self.engine.layout.shards}

    def step(self, gradients: dict[str, Tensor]) -> None:
        """Uses up `gradients`, from the last to the first."""
        while gradients:
            self._gradients.add(*gradients.popitem())
        settings = self.engine.settings
        averages = self.engine.prepare(Intent(settings.max_grad_norm, commits=True))
        self.engine.commit(averages, [group_defaults(settings)])


def _spans(parameter: Parameter, backend: str, ranks: int) -> list[Span]:
    if backend != "fsdp2":
        return [even_share(parameter.numel, ranks, rank) for rank in range(ranks)]
    width = parameter.numel // parameter.shape[0]
    rows = [even_share(parameter.shape[0], ranks, rank) for rank in range(ranks)]
    return [Span(span.start * width, span.stop * width) for span in rows]
