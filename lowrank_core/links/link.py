"""What the engine asks of the way to the other nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from lowrank_core.comm.stopwatch import Stopwatch
from lowrank_core.comm.topology import Topology

from . import repair
from .gauge import Gauge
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

    def __init__(self, topology: Topology, device: torch.device, dtype: torch.dtype, channels: int = CHANNELS) -> None:
        """Means are taken in `dtype`."""
        self.nodes, self.node = topology.nodes, topology.node
        self.waits, self.gauge = Stopwatch(), Gauge()
        self._topology, self._device, self._dtype = topology, device, dtype

    @abstractmethod
    def start(self, message: Message, channel: int) -> Transfer:
        """Begin to average `message`. It waits neither for the device nor for another rank.

        Messages that are under way together have different channels.
        """

    @abstractmethod
    def wait(self, transfer: Transfer | None = None) -> None:
        """Return once this message has its reply; by default, once all have. No other rank of the node takes part."""

    def wait_as_node(self, transfer: Transfer) -> None:
        """Return once every rank of the node has this reply. Collective in the node.

        Call it before a collective of the devices, whose timeout would count the slowest rank's transfer.
        """
        self.wait(transfer)
        self._topology.neighbours.barrier("the wait for the other nodes")

    def measure_latency(self) -> None:  # noqa: B027
        """Collective, before the first step. A link that fills in `Reply.reading` tells its gauge."""

    def reconcile(self, tensors: Sequence[Tensor], purpose: str) -> tuple[int, int]:
        """Make `tensors` equal to the first node's. Collective. Return how many differed, and the bytes a rank sent."""
        return repair.reconcile(tensors, self._topology, self._device, purpose)
