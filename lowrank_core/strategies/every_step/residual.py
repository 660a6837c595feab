"""Error feedback: all of a node's gradients that has not been sent yet."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from lowrank_core.engine.blocks import Block, Blocks
from lowrank_core.engine.workspace import Workspace


class Residual:
    """This rank's part of it for one batch, in stacks of whole rows. What other ranks hold of a row stays zero."""

    def __init__(self, blocks: Blocks, workspace: Workspace) -> None:
        self._columns, self._offload = blocks.columns, workspace.offload
        self._runs = blocks.runs
        self._stacks = [
            self._offload.zeros((members.length, span.rows(self._columns).length, self._columns), workspace.dtype)
            for members, span in self._runs
        ]

    def shares(self) -> list[Tensor]:
        """For each matrix, a flat and writable view of this rank's span."""
        return [
            share
            for (_, span), stack in zip(self._runs, self._stacks)
            for share in stack.flatten(1)[:, span.within(span.whole_rows(self._columns)).slice]
        ]

    @contextmanager
    def reading(self, block: Block) -> Iterator[Tensor]:
        with self._offload.on_device(self._rows(block), write_back=False) as rows:
            yield rows

    @contextmanager
    def changing(self, block: Block) -> Iterator[Tensor]:
        with self._offload.on_device(self._rows(block)) as rows:
            yield rows
            held = block.held.within(block.elements)
            for not_held in (rows.flatten(1)[:, : held.start], rows.flatten(1)[:, held.stop :]):
                if not_held.numel():
                    not_held.zero_()

    def _rows(self, block: Block) -> Tensor:
        members, stack = next(
            (members, stack)
            for (members, _), stack in zip(self._runs, self._stacks)
            if block.members.start < members.stop
        )
        return stack[block.members.within(members).slice, block.rows.within(block.shard.rows(self._columns)).slice]
