"""lowrank as a contestant: the real engine and the real link on every node."""

import json
from typing import Any

from torch import Tensor

from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.settings import Settings, read_settings

from .contestant import Contestant, LossOf, Run
from .threaded_nodes import ThreadedNodes
from .workload import RECIPES, Groups


def settings_of(run: Run) -> Settings:
    chosen = {"rule": run.rule, "max_grad_norm": RECIPES[run.workload.recipe].max_grad_norm, "seed": run.seed}
    optional = {"bits": run.bits, "momentum": run.muon_momentum}
    chosen |= {key: value for key, value in optional.items() if value is not None}
    return read_settings(chosen | json.loads(run.settings))


class Ours(Contestant):
    def make_optimizers(self, groups: Groups) -> list[Any]:
        self.nodes = ThreadedNodes(self.model, groups, settings_of(self.run), self.run.nodes)
        return [self.nodes]

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.nodes.step(self.gradients_by_node(loss_of, batch))
        self.bytes_sent = self.nodes.engines[0].stats.bytes_sent / sent_per_byte(max(2, self.run.nodes))
