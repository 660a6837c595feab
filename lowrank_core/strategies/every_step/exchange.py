"""One attempt to get a step's compressed gradients averaged over the nodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.codecs.codec import BLOCK
from lowrank_core.comm.collectives import reduce_scatter, size
from lowrank_core.engine.parts import Parts
from lowrank_core.engine.poll import NO_BALLOT, Ballot, Poll
from lowrank_core.engine.strategy import Attempt
from lowrank_core.links.gauge import Reading
from lowrank_core.links.message import Message
from lowrank_core.method.norm_sketch import CountSketch, Hashes
from lowrank_core.spans import pad_to, round_up

from .batch import CompressedBatch
from .compressor import CAPTURED, Task
from .dense import DenseBatch
from .eigen import EigenBatch
from .matrices import MatrixBatch


class MessageLayout(NamedTuple):
    """What every step sends."""

    chunks: Sequence[Sequence[CompressedBatch]]
    dense: Sequence[DenseBatch]
    hashes: Hashes
    first_folds: Mapping[CompressedBatch, int]
    """Each batch's place in the sketch of the norm."""
    sketched: Sequence[MatrixBatch]
    in_frames: Sequence[EigenBatch]


class Exchange(Attempt):
    """Chunks leave in their order. The last also has all that is not a matrix."""

    def __init__(
        self,
        parts: Parts,
        layout: MessageLayout,
        poll: Poll,
        tasks: dict[CompressedBatch, Task],
        factor: float,
        adapts: bool,
    ) -> None:
        """A batch that has no task only counts in the norm. With `adapts`, the captured shares are sent too."""
        self._parts, self._layout, self._poll, self._adapts = parts, layout, poll, adapts
        self.tasks, self.factor = tasks, factor
        self.dense_means: dict[DenseBatch, Tensor] = {}
        self._norm = CountSketch(layout.hashes, parts.workspace.dtype)
        self.messages: dict[CompressedBatch, Message] = {}

    @property
    def reading(self) -> Reading | None:
        reply = self._poll.messages[-1].reply
        return None if reply is None else reply.reading

    def send_early(self, chunk: int) -> None:
        self._poll.link.start(self._project(chunk, NO_BALLOT), chunk)

    def last_message(self, first_chunk: int, ballot: Ballot) -> tuple[Message, int]:
        last = len(self._layout.chunks) - 1
        self._search_bases()
        for chunk in range(first_chunk, last):
            self.send_early(chunk)
        message = self._project(last, ballot)
        self._put_rest(message)
        return message, last

    def figures(self) -> list[Tensor]:
        message = self._poll.messages[-1]
        self.dense_means = {batch: message.read(batch)[0].view(batch.share_shape) for batch in self._layout.dense}
        measured = [*self.dense_means.values(), *([message.read("norm")[0]] if self._layout.first_folds else [])]
        norms = torch.stack([torch.linalg.vector_norm(values, dtype=torch.float64) for values in measured])
        return [torch.linalg.vector_norm(norms)[None], *(self._captured(message) if self._adapts else ())]

    def _captured(self, message: Message) -> list[Tensor]:
        """Return this rank's terms of each matrix's captured share. The sketched matrices come first."""
        is_first = self._parts.layout.topology.local_rank == 0
        sketched = [message.read(CAPTURED)[0][0].double().mul_(is_first)] if self._layout.sketched else []
        return [*sketched, *(batch.captured() for batch in self._layout.in_frames)]

    def gradients_were_scaled(self, factor: float) -> None:
        self.factor /= factor
        for task in self.tasks.values():
            task.factor = self.factor
            if task.scales is not None:
                task.scales.rows.div_(factor)

    def _project(self, chunk: int, ballot: Ballot) -> Message:
        message = self._poll.new_message(f"chunk {chunk}", ballot)
        for batch in self._layout.chunks[chunk]:
            task, first_fold = self.tasks.get(batch), self._layout.first_folds[batch]
            if task is None:
                batch.add_to_norm(self._norm, first_fold)
            else:
                self._poll.sent.update(batch.send(task, message, self._norm, first_fold))
                self.messages[batch] = message
        return message

    def _put_rest(self, message: Message) -> None:
        plan, node, matrices = self._parts.plan, self._parts.workspace.node, self._layout.first_folds

        def put(key: object, values: Tensor, bits: int, kind: str) -> None:
            message.put(key, values.reshape(1, -1), bits)
            self._poll.sent[kind] += plan.codec.size(values.numel(), bits) * size(node)

        for batch in self._layout.dense:
            put(batch, batch.start(self.factor), plan.dense_bits, "dense")
        if matrices:
            sketch = self._norm.result().mul_(self.factor)
            slices = pad_to(sketch, round_up(len(sketch), size(node) * BLOCK)).view(size(node), -1)
            put("norm", reduce_scatter(slices, node), plan.norm_bits, "control")
        if self._adapts and self._layout.sketched:
            # Every node has these already, but other devices may round them otherwise, and decisions must not differ.
            put(CAPTURED, torch.cat([batch.state.padded[CAPTURED] for batch in self._layout.sketched]), 16, "control")

    def _search_bases(self) -> None:
        """Make the exchanges that some compressors need before they can project."""
        poll, tasks = self._poll, self.tasks
        searches = {batch: search for batch, task in tasks.items() if (search := batch.search(task))}
        terms = {batch: next(search) for batch, search in searches.items()}
        while terms:
            message = poll.new_message(f"search for bases {len(poll.messages)}")
            for batch, values in terms.items():
                message.put(batch, values, batch.plan.bits)
                each_size = batch.plan.codec.size(values.shape[1:].numel(), batch.plan.bits)
                poll.sent["refresh"] += each_size * len(batch.shards)
            poll.link.wait_as_node(poll.link.start(message, 0))
            for batch in list(terms):
                try:
                    terms[batch] = searches[batch].send(message.read(batch)[0])
                except StopIteration as end:
                    tasks[batch].new_bases = end.value
                    del terms[batch]
