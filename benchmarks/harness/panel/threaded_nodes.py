"""Real engines for several nodes in one process. Only the sockets between them are replaced, by queues."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core.comm.peers import Peers
from lowrank_core.comm.topology import Topology
from lowrank_core.engine.engine import Engine
from lowrank_core.engine.parts import Parts, Role
from lowrank_core.engine.vote import Intent
from lowrank_core.groups import group_defaults
from lowrank_core.layout.shard import Layout, NodeSpans, Shard
from lowrank_core.layout.taken import TakenGradients
from lowrank_core.planning.budget import Plan, make_plan
from lowrank_core.planning.chunks import natural_order
from lowrank_core.planning.selection import Describer, Parameter, distinct_parameters
from lowrank_core.settings import Settings
from lowrank_core.spans import Span
from lowrank_core.strategies.every_step.strategy import EveryStep

TIMEOUT_SECONDS = 120


def describe(model: nn.Module) -> dict[Tensor, Parameter]:
    describer = Describer(model)
    return {param: describer(names, param.shape) for names, param in distinct_parameters(model)}


def plan_for(model: nn.Module, settings: Settings) -> Plan:
    parameters = sorted(describe(model).values(), key=natural_order)
    return make_plan(parameters, settings, next(model.parameters()).element_size())


class Queues:
    """There is one for each sender, receiver and tag."""

    def __init__(self) -> None:
        self._queues: dict[tuple[int, int, int], SimpleQueue[Tensor]] = defaultdict(SimpleQueue)
        self._lock = Lock()

    def between(self, sender: int, receiver: int, tag: int) -> "SimpleQueue[Tensor]":
        with self._lock:
            return self._queues[sender, receiver, tag]


class QueuedPeers(Peers):
    def __init__(self, queues: Queues, nodes: int, node: int) -> None:
        super().__init__(None, [f"node {each}" for each in range(nodes)], node, TIMEOUT_SECONDS)
        self._queues = queues

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], purpose: str, tag: int = 0) -> None:
        for peer, tensor in outgoing.items():
            self._queues.between(self.position, peer, tag).put(tensor.clone())
        for peer, tensor in incoming.items():
            tensor.copy_(self._queues.between(peer, self.position, tag).get(timeout=self.timeout))


class ThreadedNodes:
    """Each node is one rank on a thread. The first trains the model's own weights, and the others train copies."""

    def __init__(self, model: nn.Module, groups: Sequence[dict[str, Any]], settings: Settings, nodes: int) -> None:
        self._infos, self._plan, self._settings = describe(model), plan_for(model, settings), settings
        self.param_groups = [group_defaults(settings) | group for group in groups]
        self._gradients = [TakenGradients() for _ in range(nodes)]
        self._threads = ThreadPoolExecutor(nodes, initializer=torch.set_flush_denormal, initargs=(True,))
        queues = Queues()
        self.engines = [self._engine(QueuedPeers(queues, nodes, node)) for node in range(nodes)]

    def step(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Each parameter's gradients are stacked by node. They are used up."""

        def step_node(node: int) -> None:
            for param, by_node in gradients.items():
                self._gradients[node].add(self._infos[param].name, by_node[node], in_backward=False)
            engine = self.engines[node]
            engine.commit(engine.prepare(Intent(self._settings.max_grad_norm, commits=True)), self.param_groups)

        list(self._threads.map(step_node, range(len(self.engines))))

    def _engine(self, peers: Peers) -> Engine:
        shards, node_spans = [], {}
        for param, info in self._infos.items():
            weight, whole = param.detach().view(-1), Span(0, info.numel)
            weight = weight.clone() if peers.position else weight
            shards.append(Shard(info, weight, whole, weight.detach, whole))
            node_spans[info.name] = NodeSpans([whole], [whole])
        gradients, topology = self._gradients[peers.position], Topology(counterparts=peers)
        layout = Layout(shards, node_spans, gradients, topology, weight.device, weight.dtype)
        roles = {
            self._infos[param].name: Role(index)
            for index, group in enumerate(self.param_groups)
            for param in group["params"]
        }
        return Engine(EveryStep(Parts(layout, self._plan, self._settings, roles)))
