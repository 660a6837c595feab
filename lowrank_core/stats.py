"""What the optimizer reports about its run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Pace(NamedTuple):
    """How one step went, by this rank's clock."""

    seconds: float = 0.0
    """They are counted from the step's first forward pass."""
    tokens: int = 0
    """The whole job's, if all ranks have as many as this one. It is 0 if they could not be counted."""
    waiting_seconds: float = 0.0
    """How long this rank waited for other nodes."""

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


@dataclass
class Stats:
    """Totals since the run began. Bytes are what one node sent to the others; a lone node counts as one of two."""

    steps: int = 0
    skipped_steps: int = 0
    """Steps with inf or NaN in a gradient."""
    refreshes: int = 0
    repairs: int = 0
    """Times that replicas had drifted apart and were made equal."""
    bytes_by_kind: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(["cores", "refresh", "dense", "control", "gathers"], 0.0)
    )
    dense_bytes: float = 0.0
    """What a dense all-reduce would have sent, plus the same gathers."""
    grad_norm: float = 0.0
    """The norm of the last step's averaged gradient, before clipping."""
    captured: dict[str, float] = field(default_factory=dict)
    """For each matrix, an estimate of the share of its gradient that a basis catches."""
    rejected_syncs: int = 0
    """With local steps, those that were left out because a node's delta was an outlier."""
    sites: int = 1
    """How many sites took part in the last sync."""
    run_steps: int = 0
    """At a site, the step that the run is at. A site that is slow, or came late, has taken fewer itself."""
    site_names: tuple[str, ...] = ()
    """The sites that took part in the last sync."""
    budgets: dict[int, float] = field(default_factory=dict)
    """The budget after each step at which it has changed. As the setting 'bits', it repeats those changes."""
    last_step: Pace = field(default=Pace(), compare=False)

    @property
    def bytes_sent(self) -> float:
        return sum(self.bytes_by_kind.values())

    @property
    def saving(self) -> float:
        return self.dense_bytes / self.bytes_sent if self.bytes_sent else 1.0


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside a framework's wrappers, or lowrank's if that goes with it."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return getattr(optimizer, "lowrank", optimizer)
