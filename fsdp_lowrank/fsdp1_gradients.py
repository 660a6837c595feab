"""Where the gradients of a model in `FullyShardedDataParallel` are, and the work of its communication hook."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowrank_core import LowRankError
from lowrank_core._torch import scale_each
from lowrank_core.comm.agreement import all_ranks
from lowrank_core.comm.buckets import mean_shares
from lowrank_core.comm.collectives import reduce_scatter, world_rank
from lowrank_core.comm.topology import Topology
from lowrank_core.devices import upload
from lowrank_core.layout.taken import accumulate
from lowrank_core.layout.visible import VisibleGradients

from ._torch import FlatMember, FlatUnit

TOLERANCE = 1e-3
Members = Mapping[str, tuple[FlatUnit, FlatMember]]


class UnitGradients(VisibleGradients):
    """A hybrid or unsharded unit has its node's mean in `.grad`, once the backward pass is over."""

    lockstep, are_readable_in_backward = True, False

    def __init__(
        self, members: Members, trained: Sequence[str], topology: Topology, before: "UnitGradients | None"
    ) -> None:
        self._members, self._topology = members, topology
        self.current = next(iter(members.values()))[0]
        super().__init__({name: members[name][1].param for name in trained}, self.current.device)

    def own(self, name: str) -> Tensor | None:
        unit, member = self._members[name]
        return None if member.param.grad is None else unit.span_in(member, member.param.grad)

    def lacks(self, name: str) -> bool:
        """A rank that has no part of a parameter has no `.grad` for it either."""
        return not self.has(name) and self._members[name][1].own.length > 0

    def follow_edits(self) -> None:
        """Call it before a pass adds to the gradients."""

    def reduce(self, gradient: Tensor, output: Tensor | None) -> None:
        self.arrived("")
        if output is not None:
            output.copy_(reduce_scatter(gradient.view(self._topology.node_size, -1), self._topology.fast, mean=True))


class ShardedAcrossNodes(UnitGradients):
    """A `.grad` here has room for one rank's share of the world, and the node's mean takes more.

    So the mean is kept apart, and `.grad` shows this rank's slice of its own gradient. An edit of the slices carries
    over to the mean if it scales a gradient as a whole, as zeroing, unscaling and clipping do.
    """

    def __init__(
        self, members: Members, trained: Sequence[str], topology: Topology, before: "UnitGradients | None"
    ) -> None:
        super().__init__(members, trained, topology, before)
        self._means: dict[str, Tensor] = {}
        self._shown: dict[str, Tensor] = {}
        """What each `.grad` would be, had the script left it alone."""
        self._is_edited: dict[str, bool] = {}
        self.are_readable_in_backward = self.are_read_in_background = True
        if isinstance(before, ShardedAcrossNodes):  # It has those of parameters that were frozen until this step too.
            self._means, self._shown = before.kept()

    def kept(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return self._means, self._shown

    def share(self, name: str) -> Tensor | None:
        return self._means.get(name)

    def reduce(self, gradient: Tensor, output: Tensor | None) -> None:
        assert output is not None
        unit, node = self.current, self._topology.fast
        members = {name: each for name, (its_unit, each) in self._members.items() if its_unit is unit}
        members = {name: member for name, member in members.items() if member.param.requires_grad}
        wholes = [member.in_flat.of(gradient) for member in members.values()]
        means = wholes if node is None else mean_shares(wholes, list(map(len, wholes)), gradient, node)()
        # A GradScaler must see an overflow in any part of the gradient.
        torch.add(gradient.view(-1, len(output))[world_rank()], 0 * gradient.abs().amax(), out=output)
        for (name, member), mean in zip(members.items(), means):
            accumulate(self._means, name, mean)
            accumulate(self._shown, name, member.in_shard.of(output).clone())
        for name in reversed(members):
            self.arrived(name)

    def watch(self, names: Sequence[str]) -> None:
        self._is_edited |= dict.fromkeys(names, False)

    def edited(self) -> Tensor | None:
        return upload(True, torch.bool, self._device) if any(self._is_edited.values()) else None

    def collect(self) -> None:
        super().collect()
        self.follow_edits()

    def follow_edits(self) -> None:
        """Scale each mean as the script has scaled its `.grad`. Collective, as FSDP's passes are."""
        names = [name for name in self._shown if name in self._params]
        if not names:
            return
        if not any(map(self.has, self._params)):  # This rank has dropped them all, and the others need not have.
            for tensor in (*self._means.values(), *self._shown.values()):
                tensor.zero_()
            self._is_edited = dict.fromkeys(self._is_edited, True)
        sums = torch.stack([self._products(name) for name in names]).cpu()
        for name, (before, product, after) in zip(
            names, all_ranks().all_gather(sums, "the check of .grad").sum(0).tolist()
        ):
            if product**2 < (1 - TOLERANCE) * before * after:
                raise LowRankError(
                    f"The script has edited the gradient of {name} element by element. Where FSDP1 shards a model "
                    "across nodes, a gradient can only be scaled or zeroed as a whole. Use HYBRID_SHARD or fully_shard."
                )
            if before > 0 and abs(product / before - 1) > TOLERANCE / 10:
                scale_each([self._means[name], self._shown[name]], product / before)
                self._is_edited |= {name: True} if name in self._is_edited else {}

    def _products(self, name: str) -> Tensor:
        shown, now = self._shown[name].double(), self.own(name)
        if now is None or len(now) != len(shown):  # Under no_sync, `.grad` is not sharded.
            now = torch.zeros_like(shown) if now is None else shown
        now = now.to(shown)
        return torch.stack([shown @ shown, shown @ now, now @ now])

    def scale(self, factor: float) -> None:
        super().scale(factor)
        scale_each([*self._means.values(), *self._shown.values()], factor)

    def forget_step(self) -> None:
        super().forget_step()
        self._means, self._shown, self._is_edited = {}, {}, {}
