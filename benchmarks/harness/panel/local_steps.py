"""lowrank's local steps on whole tensors. The tests hold every back end to this."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lowrank_core.codecs.levels import BLOCK
from lowrank_core.method.outer import outer_step
from lowrank_core.planning.chunks import natural_order
from lowrank_core.planning.syncs import Fragment, plan_syncs
from lowrank_core.settings import read_settings
from lowrank_core.spans import pad_to, round_up

from .contestant import Run
from .nodes import Nodes
from .workload import Groups

Arrived = dict[Fragment, tuple[Tensor, Tensor]]
"""The mean delta, and what arrived of each node's. Both are zero outside the windows."""


class LocalSteps(Nodes):
    def __init__(self, model: nn.Module, groups: Groups, run: Run) -> None:
        super().__init__(model, groups, run)
        dtype = next(model.parameters()).dtype
        given = {key: self.options.get(key) for key in ("local_steps", "wire_bits")}
        settings = read_settings(given | {"compression": 8 * dtype.itemsize / self.budget})
        self.plan = plan_syncs(sorted(self.infos.values(), key=natural_order), settings, dtype.itemsize)
        if dtype != torch.float64:
            self.outer_buffers = {name: buffer.bfloat16() for name, buffer in self.outer_buffers.items()}
        self.in_flight: deque[Arrived] = deque()

    def sync(self) -> None:
        if len(self.in_flight) == self.options["sync_delay"]:
            self._land(self.in_flight.popleft())
        self.in_flight.append(self._send_part(*self.plan.part_after(self.steps)))

    def finish(self) -> None:
        while self.in_flight:
            self._land(self.in_flight.popleft())
        for part in self.plan.whole_parts():
            for (name, span, *_), (mean, _) in self._send_part(part, 0).items():
                self.shared[name][span.slice] -= mean

    def _send_part(self, part: Sequence[Fragment], turn: int) -> Arrived:
        deltas = {each.name: self.shared[each.name] - self.weights[each.name] for each in part}
        arrived = {name: (torch.zeros_like(delta[0]), torch.zeros_like(delta)) for name, delta in deltas.items()}
        for bits in {each.bits for each in part}:
            windows = [(each.name, window) for each in part if each.bits == bits for window in each.windows(turn)]
            padded = [pad_to(deltas[name][:, span.slice], round_up(span.length, BLOCK)) for name, span in windows]
            if not padded:
                continue
            lengths = [values.shape[1] for values in padded]
            means, sent = self.send(torch.cat(padded, 1), bits)
            for (name, span), mean, own in zip(windows, means.split(lengths), sent.split(lengths, 1)):
                arrived[name][0][span.slice] = mean[: span.length]
                arrived[name][1][:, span.slice] = own[:, : span.length]
        return {f: (arrived[f.name][0][f.span.slice], arrived[f.name][1][:, f.span.slice]) for f in part}

    def _land(self, arrived: Arrived) -> None:
        for (name, span, *_), (mean, sent) in arrived.items():
            change = outer_step(mean, self.outer_buffers[name][span.slice], self.outer_lr, self.outer_momentum)
            self.shared[name][span.slice] -= change
            self.weights[name][:, span.slice] += sent - change
