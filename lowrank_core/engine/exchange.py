"""One attempt to get a step's gradients averaged over the nodes. It changes no state, so it can be thrown away."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowrank_core.comm import codec
from lowrank_core.comm.collectives import reduce_scatter, size
from lowrank_core.links.message import Message
from lowrank_core.log import phase
from lowrank_core.spans import pad_to, round_up

from .compressor import CAPTURED, Survey, Task
from .dense import DenseBatch
from .matrices import MatrixBatch
from .parts import Parts
from .vote import NAME_LENGTH, Vote, name_numbers, require_name


@dataclass(frozen=True)
class Request:
    """What a step sends. It is known before the step's backward pass."""

    name: str
    """Of the optimizer and the step."""
    tasks: dict[MatrixBatch, Task]
    factor: float
    with_captured: bool


@dataclass
class Averages:
    vote: Vote
    norm: float
    """Of the averaged gradient as backward made it, with any loss scale."""
    carriers: dict[MatrixBatch, Message]
    dense: dict[DenseBatch, Tensor]
    captured: list[float]

    @property
    def unscaled_norm(self) -> float:
        return self.norm / (self.vote.intent.loss_scale or 1.0)


class Exchange:
    """Parcels leave in their order. Every method is collective, in the node and among the nodes."""

    def __init__(self, parts: Parts, request: Request, attempt: int, sent: Counter[str]) -> None:
        """`sent` gets the size of the node's messages, by kind."""
        self._parts, self._request, self._sent = parts, request, sent
        self._name = f"{request.name}, attempt {attempt}"
        self._norm = parts.new_norm_sketch()
        self._messages: dict[str, Message] = {}
        self._carriers: dict[MatrixBatch, Message] = {}

    def send_early(self, parcel: int) -> None:
        """Any parcel but the last."""
        self._parts.link.start(self._project(parcel, []), parcel)

    def finish(self, first_parcel: int, vote: Vote) -> Averages:
        """Send the parcels from `first_parcel` on, the last with all that is not a matrix, and wait for all."""
        parts, last = self._parts, len(self._parts.parcels) - 1
        self._survey()
        for parcel in range(first_parcel, last):
            self.send_early(parcel)
        message = self._project(last, vote.to_numbers())
        shapes = self._put_rest(message)
        parts.link.start(message, last)
        parts.link.wait()

        dense = {batch: message.read(batch)[0].view(shape) for batch, shape in shapes.items()}
        measured = [*dense.values(), *([message.read("norm")[0]] if parts.matrices else [])]
        measured += [norms * self._request.factor for norms in parts.exact_norms()]
        norms = torch.stack([torch.linalg.vector_norm(values, dtype=torch.float64) for values in measured])
        figures = [torch.linalg.vector_norm(norms)[None]]
        if self._request.with_captured:
            figures.append(message.read(CAPTURED)[0][0].double())
        vote, by_rank = self._read_replies(figures)
        # Rounded, so that devices that add in another order still agree.
        norm = float(f"{math.hypot(*(row[0] for row in by_rank)):.7g}")
        return Averages(vote, norm / self._request.factor, self._carriers, dense, by_rank[0][1:])

    def vote_only(self, vote: Vote) -> Vote:
        self._parts.link.start(self._new_message("a vote", vote.to_numbers()), 0)
        self._parts.link.wait()
        return self._read_replies([])[0]

    def _new_message(self, part: str, vote: Sequence[float] = ()) -> Message:
        name = f"{self._name}, {part}"
        header = torch.tensor([*name_numbers(name), *vote], dtype=torch.float32, device="cpu")
        self._sent["control"] += header.nbytes * size(self._parts.workspace.node)
        self._messages[name] = Message(name, header)
        return self._messages[name]

    def _project(self, parcel: int, vote: Sequence[float]) -> Message:
        message = self._new_message(f"parcel {parcel}", vote)
        for batch in self._parts.parcels[parcel]:
            task, plan = self._request.tasks[batch], batch.plan
            with phase("project"):
                values = batch.start(task, self._norm, self._parts.first_folds[batch])
            with phase("encode"):
                message.put(batch, values, plan.bits)
            del values
            self._carriers[batch] = message
            if task.side is None:
                self._sent["cores"] += plan.core_bytes * len(batch.shards)
            else:
                self._sent["refresh"] += plan.sketch_bytes[task.side] * len(batch.shards)
        return message

    def _put_rest(self, message: Message) -> dict[DenseBatch, torch.Size]:
        """Returns the shapes of the dense gradients' shares."""
        parts, factor, node = self._parts, self._request.factor, self._parts.workspace.node

        def put(key: object, values: Tensor, bits: int, kind: str) -> None:
            message.put(key, values.reshape(1, -1), bits)
            self._sent[kind] += codec.wire_bytes(values.numel(), bits) * size(node)

        shapes = {}
        for batch in parts.dense:
            share = batch.start(factor)
            put(batch, share, parts.plan.dense_bits, "dense")
            shapes[batch] = share.shape
        if parts.matrices:
            sketch = self._norm.result().mul_(factor)
            slices = pad_to(sketch, round_up(len(sketch), size(node) * codec.BLOCK)).view(size(node), -1)
            put("norm", reduce_scatter(slices, node), parts.plan.norm_bits, "control")
        if self._request.with_captured:
            # Every node has these already, but other devices may round them otherwise, and decisions must not differ.
            put(CAPTURED, torch.cat([batch.state.padded[CAPTURED] for batch in parts.matrices]), 16, "control")
        return shapes

    def _survey(self) -> None:
        """The exchanges that compressors need before they can project."""
        tasks, link = self._request.tasks, self._parts.link
        surveys: dict[MatrixBatch, Survey] = {b: survey for b, task in tasks.items() if (survey := b.survey(task))}
        terms = {batch: next(survey) for batch, survey in surveys.items()}
        while terms:
            message = self._new_message(f"survey {len(self._messages)}")
            for batch, values in terms.items():
                message.put(batch, values, batch.plan.bits)
                self._sent["refresh"] += codec.wire_bytes(values.shape[1:].numel(), batch.plan.bits) * len(batch.shards)
            link.wait_as_node(link.start(message, 0))
            for batch in list(terms):
                try:
                    terms[batch] = surveys[batch].send(message.read(batch)[0])
                except StopIteration as end:
                    tasks[batch].new_bases = end.value
                    del terms[batch]

    def _read_replies(self, figures: Sequence[Tensor]) -> tuple[Vote, list[list[float]]]:
        """Return the vote of all ranks, and `figures` from each rank of the node.

        This is the step's wait for the device. The ranks meet on their hosts, so a rank whose link is slower than the
        others' does not hold up a collective of the devices.
        """
        headers = [message.reply.header for message in self._messages.values() if message.reply is not None]
        with phase("vote"):
            measured = [torch.cat(list(figures)).cpu()] if figures else []
            report = torch.cat([*(header.double() for header in headers), *measured])
            by_rank = self._parts.layout.topology.neighbours.gather_lists(report, f"{self._name}, the vote")
        header_length = sum(map(len, headers))
        largest = [max(entries) for entries in zip(*(row[:header_length] for row in by_rank))]
        for name in self._messages:
            require_name(name, largest[:NAME_LENGTH])
            del largest[:NAME_LENGTH]
        return Vote.from_numbers(largest), [row[header_length:] for row in by_rank]
