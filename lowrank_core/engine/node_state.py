"""State that is the same on every node (bases, moments), split among a node's ranks except while it is in use."""

from math import prod

import torch
from torch import Tensor

from lowrank_core.comm.collectives import Group, all_gather, position, size
from lowrank_core.spans import Span, ceil_div, even_share, pad_to


class NodeState:
    """Named fields for `count` parameters of one shape. Each rank holds an even share of every parameter's field."""

    def __init__(self, fields: dict[str, Tensor], group: Group) -> None:
        """`fields` are the first values, (count, ...) each."""
        self._group = group
        self._shapes = {name: value.shape[1:] for name, value in fields.items()}
        self._held: dict[str, Tensor] = {}
        self.keep(fields)

    def span(self, name: str) -> Span:
        return even_share(prod(self._shapes[name]), size(self._group), position(self._group))

    def shares(self, index: int) -> dict[str, tuple[Span, Tensor]]:
        """Writable views of what this rank holds for one parameter."""
        return {name: (self.span(name), held[index]) for name, held in self._held.items()}

    def held(self) -> list[Tensor]:
        return list(self._held.values())

    def gather(self, *names: str, members: Span | None = None) -> dict[str, Tensor]:
        """The whole of these fields, or of all, for these parameters or for all. Collective in the node."""
        names = names or tuple(self._shapes)
        held = {name: members.of(self._held[name]) if members else self._held[name] for name in names}
        if self._group is None:
            return {name: held[name].unflatten(1, self._shapes[name]) for name in names}
        widths = [ceil_div(prod(self._shapes[name]), self._group.size()) for name in names]
        mine = torch.cat([pad_to(held[name], width) for name, width in zip(names, widths)], 1)
        return {
            name: parts.transpose(0, 1).flatten(1)[:, : prod(self._shapes[name])].unflatten(1, self._shapes[name])
            for name, parts in zip(names, all_gather(mine, self._group).split(widths, 2))
        }

    def keep(self, fields: dict[str, Tensor]) -> None:
        for name, value in fields.items():
            span = self.span(name)
            share = value.flatten(1)[:, span.start : span.stop]
            if name not in self._held:
                self._held[name] = share.clone(memory_format=torch.contiguous_format)
            elif share.data_ptr() != self._held[name].data_ptr() or share.stride() != self._held[name].stride():
                self._held[name].copy_(share)
