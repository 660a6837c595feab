"""What the engine asks of the way to the other nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from lowrank_core.comm.stopwatch import Stopwatch

from .message import Message

Transfer = Future[Any]
"""A message that is under way."""

CHANNELS = 4
"""The most messages that are under way at once, unless a link is made for more."""


class Link(ABC):
    """Joins this rank to its counterpart on every other node.

    A message's reply gives the mean, what arrived of this node's term, and who took part. So all that went in has
    arrived, or is known to its sender.
    """

    nodes: int
    node: int
    waits: Stopwatch

    @abstractmethod
    def start(self, message: Message, channel: int) -> Transfer:
        """Begin to average `message`. It waits neither for the device nor for another rank.

        Messages that are under way together have different channels.
        """

    @abstractmethod
    def wait(self, transfer: Transfer | None = None) -> None:
        """Return once this message has its reply; by default, once all have. No other rank of the node takes part."""

    @abstractmethod
    def wait_as_node(self, transfer: Transfer) -> None:
        """Return once every rank of the node has this reply. Collective in the node.

        Call it before a collective of the devices, whose timeout would count the slowest rank's transfer.
        """

    @abstractmethod
    def reconcile(self, tensors: Sequence[Tensor], purpose: str) -> tuple[int, int]:
        """Make `tensors` equal to the first node's. Collective. Return how many differed, and the bytes a rank sent."""
