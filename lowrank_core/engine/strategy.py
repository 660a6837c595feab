"""What the engine asks of a strategy, which decides what crosses between the nodes, and when."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from lowrank_core.layout.shard import Shard
from lowrank_core.links.link import Link
from lowrank_core.links.message import Message
from lowrank_core.method.projection import RESIDUAL
from lowrank_core.planning.schedule import Clock
from lowrank_core.rules.rule import Hyperparameters
from lowrank_core.spans import Span

from .parts import Parts
from .poll import Ballot, Poll
from .vote import Vote

Fields = dict[str, tuple[Span, Tensor]]
"""Writable, flat views of this rank's part of a parameter's state, by the names that checkpoints give them."""


def is_unsent(field: str) -> bool:
    """Return whether a field holds what its node has not sent yet. Those differ between nodes, and add up."""
    return field == RESIDUAL or field.startswith("unsent_")


class Attempt(ABC):
    """One try at averaging a step's gradients. It changes no state, so it can be thrown away. It is collective."""

    def send_early(self, chunk: int) -> None:  # noqa: B027
        """Send one of the strategy's `early_chunks`, during backward."""

    @abstractmethod
    def last_message(self, first_chunk: int, ballot: Ballot) -> tuple[Message, int]:
        """Send the chunks that are left but for the last. Return that one, which has the ballot, and its channel."""

    @abstractmethod
    def figures(self) -> list[Tensor]:
        """Once all replies are there, return figures for the host, in fp64. The first is this rank's norm."""

    def gradients_were_scaled(self, factor: float) -> None:  # noqa: B027
        """The gradients that were sent have since been multiplied by `factor` on every rank."""


class Update(NamedTuple):
    """A step that all ranks have agreed to apply."""

    attempt: Any
    figures: list[float]
    """Those after the norm, summed over the node's ranks."""
    clip: float
    loss_scale: float
    groups: Sequence[Hyperparameters]
    unused: Collection[Shard]
    """No rank has a gradient for these. The engine puts back whatever the strategy changes of them."""

    @property
    def factor(self) -> float:
        return self.clip / self.loss_scale


class Strategy(ABC):
    """The methods that are not abstract are right for a strategy under which all nodes always have the same weights."""

    link: Link
    """To the other nodes."""
    step_link: Link
    """To the nodes whose gradients a step averages."""
    early_chunks: Sequence[frozenset[str]] = ()
    """The parameters of each part of a step's message that can leave during backward."""
    limits_spikes = False
    """Whether a spike would linger in its state, so that a run that does not clip needs a limit all the same."""

    def __init__(self, parts: Parts) -> None:
        """Collective in the node."""
        self.parts = parts

    @abstractmethod
    def new_attempt(self, poll: Poll, factor: float, only_norm: bool) -> Attempt:
        """`factor` is a forecast of what the clipping and the loss scale will make of the gradients."""

    @abstractmethod
    def apply(self, update: Update) -> None:
        """Change this rank's weights. Collective in the node."""

    @abstractmethod
    def end_step(self, was_applied: bool) -> None:
        """Collective. `was_applied` is False for a step that was skipped."""

    @abstractmethod
    def fields(self) -> dict[Shard, Fields]: ...

    @abstractmethod
    def replicated_state(self) -> list[Tensor]:
        """Return the tensors that this rank's counterpart on every node should hold too."""

    @property
    def common_steps(self) -> int:
        """Return a count of steps that is the same on every node."""
        return self.parts.stats.steps

    @property
    def is_busy(self) -> bool:
        """Return whether messages are under way between steps."""
        return False

    def clocks(self) -> dict[str, Clock]:
        """Return each compressed matrix's place in the schedule of refreshes."""
        return {}

    def resume_clocks(self, clocks: Mapping[str, Clock]) -> None:  # noqa: B027
        """A matrix that has none begins anew."""

    @abstractmethod
    def adopt_plan(self) -> None:
        """Collective, between steps. Go on with the plan of another budget, which `parts` has now."""

    def catch_up(self) -> None:  # noqa: B027
        """Send what the other nodes have sent already, for steps that this one has dropped."""

    def count_bytes(self, sent: Counter[str]) -> None:  # noqa: B027
        """Add what went over `step_link` to the stats, if that crosses between nodes."""

    def counts_as_a_step(self, vote: Vote) -> bool:
        """Return whether `begin_step` and `end_step` are to be called. It is asked once for each vote that commits."""
        return True

    def begin_step(self, groups: Sequence[Hyperparameters]) -> None:  # noqa: B027
        """Collective in the node."""

    def before_forward(self) -> None:  # noqa: B027
        """Collective in the node, if the weights that the model shows are not the ones to train."""

    def synchronize(self) -> None:  # noqa: B027
        """Collective. Give every node the same weights, with all steps so far in them."""

    def before_parameters_change(self) -> None:
        self.synchronize()

    def before_letting_go(self) -> None:
        self.synchronize()

    def follow(self, old: "Strategy") -> None:  # noqa: B027
        """Go on with the run of the strategy that this one replaces."""

    def close(self) -> None:  # noqa: B027
        """It does not communicate."""

    @property
    def shows_own_weights(self) -> bool:
        """Return whether the model's weights may differ from those of the other nodes."""
        return False

    def showing_shared_weights(self) -> AbstractContextManager[None]:
        """Collective in the node."""
        return nullcontext()

    def exported(self, shard: Shard) -> Tensor:
        """Return a copy of this rank's span of a shared weight, at full precision in host memory."""
        return self.parts.masters.read(shard)

    def holds_own(self, shard: Shard) -> bool:
        """Return whether the state that was just loaded has this weight, which a checkpoint's must then not replace."""
        return False

    def before_weights_are_loaded(self) -> None:
        self.parts.masters.before_weights_are_loaded()

    def weights_were_restored(self) -> None:  # noqa: B027
        """Every rank has taken its weights from one of lowrank's checkpoints."""
