"""Nodes that train by themselves, in one process. Each has its own weights and moments, stacked along a first axis."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core.method import muon
from lowrank_core.method.clipping import EPS
from lowrank_core.planning.syncs import LAST_AVERAGE_BITS

from .contestant import Contestant, LossOf, Run
from .threaded_nodes import describe
from .wire import average, bits_a_number, wire_bytes
from .workload import Groups


class Nodes(Contestant):
    """A run's `settings` give `local_steps` and `sync_delay`, and may give a power for Adam's second beta."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        assert run.bits is not None and run.outer_lr is not None and run.outer_momentum is not None
        self.options: dict[str, Any] = json.loads(run.settings)
        self.nodes, self.outer_lr, self.outer_momentum = run.nodes, run.outer_lr, run.outer_momentum
        self.infos = describe(model)
        self.params = {info.name: param for param, info in self.infos.items()}
        self.shared = {name: param.detach().flatten().clone() for name, param in self.params.items()}
        self.weights = {name: shared.repeat(self.nodes, 1) for name, shared in self.shared.items()}
        self.outer_buffers = {name: torch.zeros_like(shared) for name, shared in self.shared.items()}
        self.budget = run.bits - bits_a_number(LAST_AVERAGE_BITS) / run.workload.steps
        """The last average is paid for first."""
        super().__init__(model, groups, run)

    def make_optimizers(self, groups: Groups) -> list[torch.optim.Optimizer]:
        self._for_muon: dict[tuple[int, int], list[Tensor]] = {}
        stacked = []
        for index, group in enumerate(groups):
            weights = [self.weights[self.infos[param].name] for param in group["params"]]
            if index == 0 and self.run.rule == "muon":
                for param, weight in zip(group["params"], weights):
                    self._for_muon.setdefault(self.infos[param].muon_shape, []).append(weight)
                weights = []
            beta1, beta2 = group["betas"]
            stacked.append(group | {"params": weights, "betas": (beta1, beta2 ** self.options.get("beta2_power", 1))})
        self._muon_buffers: dict[tuple[int, int], Tensor] = {}
        return [torch.optim.AdamW(stacked, fused=True)]

    def train_step(self, loss_of: LossOf, batch: Tensor) -> None:
        self.steps += 1
        gradients = [self._gradient(node, loss_of, part) for node, part in enumerate(batch.chunk(self.nodes))]
        with torch.no_grad():
            for weight, by_node in zip(self.weights.values(), zip(*gradients)):
                weight.grad = torch.stack(by_node).flatten(1)
            self._clip()
            self.optimizers[0].step()
            self._step_muon(self.optimizers[0].param_groups[0] | muon.OPTIONS)
            self.sync()
            if self.steps == self.run.workload.steps:
                self.finish()
        for name, param in self.params.items():
            param.data = self.shared[name].view_as(param)

    def sync(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        for name, shared in self.shared.items():
            shared -= self.send(shared - self.weights[name], LAST_AVERAGE_BITS)[0]

    def send(self, deltas: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        self.bytes_sent += wire_bytes(deltas.shape[1], bits)
        return average(deltas, bits)

    def _gradient(self, node: int, loss_of: LossOf, batch: Tensor) -> list[Tensor]:
        for name, param in self.params.items():
            param.data, param.grad = self.weights[name][node].view_as(param).clone(), None
        loss_of(batch).backward()
        return [_gradient_of(param) for param in self.params.values()]

    def _clip(self) -> None:
        if self.max_grad_norm:
            gradients = list(map(_gradient_of, self.weights.values()))
            norms = torch.stack([gradient.norm(dim=1) for gradient in gradients]).norm(dim=0)
            factors = (self.max_grad_norm / (norms + EPS)).clamp_max_(1)
            for gradient in gradients:
                gradient.mul_(factors[:, None])

    def _step_muon(self, group: dict[str, Any]) -> None:
        for shape, weights in self._for_muon.items():
            gradients = torch.cat([_gradient_of(weight).view(-1, *shape) for weight in weights])
            buffer = self._muon_buffers.setdefault(shape, torch.zeros_like(gradients))
            assert self.run.muon_momentum is not None
            ahead = muon.with_momentum(gradients, buffer, self.run.muon_momentum, nesterov=True)
            directions = muon.orthogonalize(ahead.bfloat16() if self.run.bf16 else ahead, group)
            for weight, direction in zip(weights, directions.flatten().split([each.numel() for each in weights])):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction.view_as(weight), alpha=muon.step_size(shape, group))


def _gradient_of(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
