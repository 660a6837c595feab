"""What the optimizer reports about its run."""

from dataclasses import dataclass, field
from typing import Any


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
    """Of the last step's averaged gradient, before clipping."""
    captured: dict[str, float] = field(default_factory=dict)
    """For each matrix, an estimate of the share of its gradient that a basis catches."""
    rejected_syncs: int = 0
    """With local steps, those that were left out because a node's delta was wild or not finite."""
    sites: int = 1
    """That took part in the last sync."""
    run_steps: int = 0
    """At a site, the step that the run is at. A site that is slow, or came late, has taken fewer itself."""

    @property
    def bytes_sent(self) -> float:
        return sum(self.bytes_by_kind.values())

    @property
    def saving(self) -> float:
        return self.dense_bytes / self.bytes_sent if self.bytes_sent else 1.0

    def logs(self) -> dict[str, float]:
        """For a training log."""
        logs = {"lowrank_saving": self.saving, "lowrank_bytes_saved": self.dense_bytes - self.bytes_sent}
        return logs | ({"lowrank_captured": sum(self.captured.values()) / len(self.captured)} if self.captured else {})


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a framework's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
