"""Nodes that train by themselves, in one process. Each has its own weights and moments, stacked along a first axis."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from lowrank_core.codecs import levels
from lowrank_core.codecs.levels import BLOCK, wire_bytes
from lowrank_core.method import muon
from lowrank_core.method.clipping import EPS
from lowrank_core.planning.selection import Describer, distinct_parameters
from lowrank_core.planning.syncs import LAST_AVERAGE_BITS
from lowrank_core.spans import ceil_div, pad_to, round_up

from .contestant import Contestant, LossOf, Run
from .workload import Groups


def rounded(values: Tensor, bits: int) -> Tensor:
    """(..., numbers) as they arrive through the codec."""
    blocks = pad_to(values, round_up(values.shape[-1], BLOCK)).unflatten(-1, (-1, BLOCK))
    return levels.decode(levels.encode(blocks, bits), bits, values.dtype).flatten(-2)[..., : values.shape[-1]]


def average(deltas: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """(nodes, numbers) -> their mean and what arrived of each, as over lowrank's link.

    Among more than two, each node averages a run and rounds it again. What that takes off counts as not sent by it.
    """
    sent, nodes = rounded(deltas, bits), len(deltas)
    if nodes <= 2:
        return sent.mean(0), sent
    exact = sent.mean(0)
    mean, run = rounded(exact, bits), BLOCK * ceil_div(ceil_div(len(exact), BLOCK), nodes)
    for node in range(nodes):
        its = slice(node * run, (node + 1) * run)
        sent[node, its] -= nodes * (exact[its] - mean[its])
    return mean, sent


class Nodes(Contestant):
    """A run's `settings` give `nodes`, Adam's `beta1` and Muon's `momentum`. Its own momentum is the outer one."""

    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        assert run.bits is not None and run.outer_lr is not None and run.momentum is not None
        self.options: dict[str, Any] = json.loads(run.settings)
        self.nodes, self.outer_lr, self.outer_momentum = self.options["nodes"], run.outer_lr, run.momentum
        describe = Describer(model)
        self.infos = {param: describe(names, param.shape) for names, param in distinct_parameters(model)}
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
            stacked.append(group | {"params": weights, "betas": (self.options["beta1"], group["betas"][1])})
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
            ahead = muon.with_momentum(gradients, buffer, self.options["momentum"], nesterov=True)
            directions = muon.orthogonalize(ahead.bfloat16() if self.run.bf16 else ahead, group)
            for weight, direction in zip(weights, directions.flatten().split([each.numel() for each in weights])):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction.view_as(weight), alpha=muon.step_size(shape, group))


def bits_a_number(bits: int) -> float:
    """With its part of a block's scale."""
    return 8 * wire_bytes(BLOCK, bits) / BLOCK


def _gradient_of(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
