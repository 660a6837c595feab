"""lowrank as a contestant: the real engine and the real link on every node."""

import json
from typing import Any

from torch import Tensor

from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.settings import read_settings

from .contestant import Contestant, LossOf
from .threaded_nodes import ThreadedNodes
from .workload import Groups


class Ours(Contestant):
    def make_optimizers(self, groups: Groups) -> list[Any]:
        run = self.run
        settings: dict[str, Any] = {"rule": run.rule, "max_grad_norm": self.max_grad_norm, "seed": run.seed}
        if run.bits is not None:
            settings["bits"] = run.bits
        if run.muon_momentum is not None:
            settings["momentum"] = run.muon_momentum
        chosen = read_settings(settings | json.loads(run.settings))
        self.nodes = ThreadedNodes(self.model, groups, chosen, run.nodes)
        return [self.nodes]

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.nodes.step(self.gradients_by_node(loss_of, batch))
        self.bytes_sent = self.nodes.engines[0].stats.bytes_sent / sent_per_byte(max(2, self.run.nodes))
