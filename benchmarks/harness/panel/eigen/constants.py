"""The rule's own constants. A run's `settings` replace them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    strong_share: float = 1 / 8
    """The number of directions that are tracked on each side, as a share of the shorter side."""
    energy_memory: float = 25
    """The steps that an energy in the bases averages."""

    bases_share: float = 0.28
    """The share of a matrix's bits that turns its bases."""
    pull: float = 0.7
    """How far a correlation moves a basis."""
    urgency: float = 0.5
    """A tile is sent at a rate in proportion to this power of its variance."""
    token_urgency: float = 0.4
    """The same power, along a vocabulary."""

    delay: float = 1.5
    """The steps by which waiting and momentum together delay a gradient, if AdamW's momentum delays it by two."""
    least_delay: float = 0.3
    nesterov: float = 1.6
    whitening: float = 0.58
    """The momentum is divided by this power of its variance."""
    token_whitening: float = 0.54
    step_rms: float = 0.75
    """The size of an update, in units of the rate."""
    embedding_step_rms: float = 0.48
