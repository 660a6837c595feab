"""The factor that a step's gradient is scaled by, from its norm."""

EPS = 1e-6
SPIKE, FADING = 4, 0.95
SMALLEST_PEAK = 10 * EPS
"""Below it, `EPS` would decide the factor."""


def clip_factor(norm: float, limit: float | None) -> float:
    return min(1.0, limit / (norm + EPS)) if limit else 1.0


def spike_limit(recent_peak: float) -> float | None:
    """For a run that does not clip. Without it, a spike would stay in the residual and leak into many later steps."""
    return SPIKE * recent_peak if recent_peak > SMALLEST_PEAK else None


def spike_damping(clip: float) -> float:
    """Return a further factor for a spike that was clipped by `clip`. A large one then counts as the recent peak does.

    It is for steps of a fixed size, which follow a spike at full length for as long as it dominates the momentum.
    """
    return max(clip, 1 / SPIKE)


def follow_peak(recent_peak: float, clipped_norm: float) -> float:
    """A gradient that stays larger lifts the limit within a few steps."""
    return max(clipped_norm, FADING * recent_peak)
