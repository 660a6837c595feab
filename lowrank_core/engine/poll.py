"""The messages of one attempt at a step, and the reading of their headers, in which the ranks vote."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.devices import upload
from lowrank_core.links.link import Link
from lowrank_core.links.message import Message
from lowrank_core.log import phase

from .parts import Parts
from .vote import NAME_LENGTH, name_numbers, require_name


class Ballot(NamedTuple):
    """A rank's numbers for a vote."""

    numbers: Sequence[float] = ()
    on_device: Tensor | None = None
    """More numbers, which the host would have to wait for."""


NO_BALLOT = Ballot()


class Poll:
    def __init__(self, parts: Parts, link: Link, name: str, sent: Counter[str]) -> None:
        """`sent` gets the size of the node's messages, by kind."""
        self.link, self.sent = link, sent
        self._name, self._topology, self._codec = name, parts.layout.topology, parts.plan.codec
        self.messages: list[Message] = []
        self._unsent: list[Tensor] = []

    def new_message(self, purpose: str, ballot: Ballot = NO_BALLOT) -> Message:
        """Only the last message has a ballot."""
        name, more = f"{self._name}, {purpose}", ballot.on_device
        numbers = [*name_numbers(name), *ballot.numbers]
        if more is not None and self.link.nodes > 1:
            header = torch.cat([upload(numbers, torch.float32, more.device), more.float()])
        else:  # With no link thread to fetch them, they come to the host in the step's one wait.
            header = torch.tensor(numbers, dtype=torch.float32, device="cpu")
            self._unsent = [] if more is None else [more.double()]
        self.sent["control"] += header.nbytes * self._topology.node_size
        self.messages.append(Message(name, header, self._codec))
        return self.messages[-1]

    def ask(self, purpose: str, ballot: Ballot) -> list[float]:
        """Collective. Send nothing but the ballot, and return the largest of each entry."""
        self.link.start(self.new_message(purpose, ballot), 0)
        self.link.wait()
        return self.read([])[0]

    def read(self, figures: Sequence[Tensor]) -> tuple[list[float], list[list[float]]]:
        """Once all replies are there, return the largest of all ballots, and `figures` from each rank of the node.

        This is the step's wait for the device. The ranks meet on their hosts, so a rank whose link is slower than the
        others' does not hold up a collective of the devices.
        """
        headers = [message.reply.header.double() for message in self.messages if message.reply is not None]
        with phase("vote"):
            measured = [torch.cat([*self._unsent, *figures]).cpu()] if self._unsent or figures else []
            by_rank = self._topology.neighbours.gather_lists(
                torch.cat([*headers, *measured]), f"{self._name}, the vote"
            )
        voted = sum(map(len, [*headers, *self._unsent]))
        largest = [max(entries) for entries in zip(*(row[:voted] for row in by_rank))]
        for message in self.messages:
            require_name(message.name, largest[:NAME_LENGTH])
            del largest[:NAME_LENGTH]
        return largest, [row[voted:] for row in by_rank]
