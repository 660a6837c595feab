"""lowrank as a contestant, through its public interface."""

import json
from typing import Any

import torch
from torch import Tensor

import fsdp_lowrank

from .contestant import Contestant, LossOf
from .workload import Groups


class Ours(Contestant):
    def make_optimizers(self, groups: Groups) -> list[torch.optim.Optimizer]:
        run = self.run
        settings: dict[str, Any] = {"rule": run.rule, "max_grad_norm": self.max_grad_norm, "seed": run.seed}
        if run.bits is not None:
            settings["compression"] = 32 / run.bits
        if run.momentum is not None and run.rule == "muon":
            settings["momentum"] = run.momentum
        elif run.momentum is not None:
            groups = [group | {"betas": (run.momentum, group["betas"][1])} for group in groups]
        self.optimizer = fsdp_lowrank.wrap(self.model, groups, **settings | json.loads(run.settings))
        return [self.optimizer]

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        loss_of(batch).backward()
        self.optimizer.step()
        self.bytes_sent = self.optimizer.stats.bytes_sent
