"""A batch of matrices under the eigen rule. Each slab's state stays on its owner, and its gradient goes there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from lowrank_core.engine.parts import Parts
from lowrank_core.engine.strategy import Fields, is_unsent
from lowrank_core.layout.shard import Shard
from lowrank_core.links.message import Message
from lowrank_core.log import phase
from lowrank_core.method.eigen import energies
from lowrank_core.method.eigen.slab import LARGE_FIELDS, ROUNDED_FIELDS, Offer, Refresh, Stack, Step
from lowrank_core.method.norm_sketch import CountSketch
from lowrank_core.method.projection import BASES, ENERGIES, LEFT, RESIDUAL, RIGHT
from lowrank_core.method.refresh import orthonormalize, seeded_normal
from lowrank_core.planning.matrix_plans import EigenPlan
from lowrank_core.rules.rule import Hyperparameters, decay
from lowrank_core.spans import Span

from .batch import CompressedBatch
from .compressor import Task
from .slab_owners import SlabOwners, some_of


class EigenBatch(CompressedBatch):
    plan: EigenPlan

    def __init__(self, shards: Sequence[Shard], parts: Parts, turn: int) -> None:
        super().__init__(shards, parts)
        workspace, slab = self._workspace, self.plan.slab
        self.owners = SlabOwners(self.plan, len(shards), workspace.node, turn)
        self.state: dict[str, Tensor] = {}
        """The fields of this rank's slabs, stacked."""
        count, rounded = self.owners.mine.length, torch.bfloat16 if workspace.rounds else workspace.dtype
        for name, shape in slab.shapes.items():
            dtype = rounded if name in ROUNDED_FIELDS else workspace.dtype
            if name in LARGE_FIELDS:
                self.state[name] = workspace.offload.zeros((count, *shape), dtype)
            else:
                self.state[name] = torch.zeros((count, *shape), dtype=dtype, device=workspace.device)
        self.state[ENERGIES[LEFT]].fill_(energies.FIRST_GUESS)
        self.state[ENERGIES[RIGHT]].fill_(1)
        self._draw_bases()
        self._rounds = list(Span(0, count).blocks(slab.count_within(workspace.tactics.block_elements)))

    def send(self, task: Task, message: Message, norm: CountSketch, first_fold: int) -> Counter[str]:
        refresh, plan = _refresh_of(task), self.plan
        bits = plan.bits, plan.energy_bits(is_first=refresh is not None and refresh.is_first), plan.bits
        with phase("project"):
            self.add_to_norm(norm, first_fold)
            gradients = self._collect_gradients()
        for slabs in self._rounds:
            with phase("project"), self._state_of(slabs, is_changed=False) as state:
                stack = Stack(plan.slab, state, some_of(gradients, slabs), task.factor, plan.tiles)
                offer, message.notes[self, slabs] = stack.offer(refresh), stack.due
                del stack
            with phase("encode"):
                for name, values, its_bits in zip(Offer._fields, offer, bits):
                    if values is not None:
                        message.put((self, slabs, name), values, its_bits)
        refresh_bytes = 0 if refresh is None else plan.refresh_bytes(refresh.side, refresh.is_first)
        return Counter(cores=plan.core_bytes * len(self.shards), refresh=refresh_bytes * len(self.shards))

    def commit(self, task: Task, message: Message, factor: float, group: Hyperparameters) -> None:
        plan, workspace, gradients = self.plan, self._workspace, self._collect_gradients()
        step = Step(task.step, group["betas"][0], group["eps"], correction=factor / task.factor)
        shape = self.owners.mine.length, plan.slab.rows, plan.columns
        directions = torch.empty(shape, dtype=workspace.gradient_dtype, device=workspace.device)
        for slabs in self._rounds:
            keys = [(self, slabs, name) for name in Offer._fields]
            (entries, sent), *statistics = (message.read(key) for key in keys if message.has(key))
            mean = Offer(entries, *(values for values, _ in statistics))
            with self._state_of(slabs, is_changed=True) as state:
                stack = Stack(
                    plan.slab, state, some_of(gradients, slabs), factor, plan.tiles, message.notes[self, slabs]
                )
                stack.commit(mean, sent, _refresh_of(task), step, out=directions[slabs.slice])
        del gradients
        self._change_weights(self.owners.deal(directions, [each.weight for each in self._spans]), group)

    def captured(self) -> Tensor:
        """Return, for each matrix, this rank's term of the share of its energy that lies in the right bases."""
        energy = self.state[ENERGIES[RIGHT]].double()
        terms = energy[:, : self.plan.rank].sum(1) / energy.sum(1) / self.plan.slabs
        before, after = self.owners.mine.start, len(self.shards) * self.plan.slabs - self.owners.mine.stop
        return F.pad(terms, (before, after)).view(len(self.shards), -1).sum(1)

    def fields(self) -> list[Fields]:
        fields: list[Fields] = [{} for _ in self.shards]
        for index, its_fields in enumerate(fields):
            slabs = self.owners.own_slabs(index)
            for name, stack in self.state.items():
                if each := stack.shape[1:].numel():
                    span = Span(slabs.start * each, slabs.stop * each)
                    its_fields[name] = span, self.owners.own_part(stack, index).flatten()
        return fields

    def replicated_state(self) -> list[Tensor]:
        return [stack for name, stack in self.state.items() if not is_unsent(name)]

    def _draw_bases(self) -> None:
        """They are random, and the same on every layout."""
        for name in BASES:
            for index, shard in enumerate(self.shards):
                slabs = self.owners.own_slabs(index)
                for slab, basis in enumerate(self.owners.own_part(self.state[name], index), slabs.start):
                    columns = seeded_normal(self._parts.settings.seed, f"{shard.name} {name} {slab}", *basis.shape)
                    basis.copy_(orthonormalize(columns.to(basis)))

    def _collect_gradients(self) -> list[Tensor]:
        gradients, workspace = self._parts.layout.gradients, self._workspace
        shares = [gradients.share_or_zeros(each, workspace.device).to(workspace.gradient_dtype) for each in self.shards]
        return self.owners.collect(shares, [each.gradient for each in self._spans])

    @contextmanager
    def _state_of(self, slabs: Span, is_changed: bool) -> Iterator[dict[str, Tensor]]:
        """Give the state of some of this rank's slabs on the device. An offer needs no momentum."""
        state = {name: stack[slabs.slice] for name, stack in self.state.items()}
        with ExitStack() as stack:
            for name in LARGE_FIELDS if is_changed else (RESIDUAL,):
                state[name] = stack.enter_context(self._workspace.offload.on_device(state[name], is_changed))
            yield state

    def _change_weights(self, directions: Sequence[Tensor], group: Hyperparameters) -> None:
        step_size = float(group["lr"]) * self.plan.step_scale
        for shard, direction in zip(self.shards, directions):
            for span in shard.weight_span.blocks(self._workspace.tactics.block_elements):
                with self._parts.masters.changing(shard, span) as master:
                    master.mul_(decay(group)).sub_(span.within(shard.weight_span).of(direction), alpha=step_size)


def _refresh_of(task: Task) -> Refresh | None:
    if task.side is None:
        return None
    return Refresh(task.side, task.step - task.clock.refreshed_at[task.side], not task.clock.refreshes[task.side])
