"""What the strategies ask of a rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lowrank_core.method.adam import Step
from lowrank_core.method.outliers import LARGEST_NORM

Hyperparameters = Mapping[str, Any]
"""A parameter group of the optimizer."""
Shape = tuple[int, int]


class StepBound(NamedTuple):
    """The most that one step can change a parameter."""

    length: float
    """A change of k elements has a norm of at most `length` times the root of k."""
    rank: float
    """No more elements than this count in k, as for an orthogonal update."""
    decay: float
    """Weight decay adds this share of the weights."""


UNBOUNDED = StepBound(LARGEST_NORM, math.inf, 0.0)
"""For an optimizer whose step grows with the gradient, such as SGD. Its delta only has to be finite."""


class Rule(ABC):
    """A weight W becomes `decay(group)` * W - `step_size` * `transform(direction)`. A rule keeps no state itself."""

    moments: ClassVar[tuple[str, ...]] = ()
    """The names of its state. Each has a number for every element of a parameter, and begins as zeros."""
    options: ClassVar[Mapping[str, Any]] = {}
    """The defaults of its keys in a parameter group, besides AdamW's."""
    needs_matrices: ClassVar[bool] = False
    """Whether it has a `transform`, for which a rank has to be sent whole matrices."""
    in_cores: ClassVar[type | None] = None
    """Its `CoreUpdate`, if it keeps the moments of compressed matrices in their bases. Otherwise they are dense."""

    @abstractmethod
    def direction(self, gradient: Tensor, moments: Sequence[Tensor], step: Step, group: Hyperparameters) -> Tensor:
        """Move the moments in place, and return the direction. It works element by element, and uses up `gradient`."""

    def transform(self, matrices: Tensor, group: Hyperparameters) -> Tensor:
        """Change the directions (b, m, n) of whole matrices."""
        return matrices

    def step_size(self, shape: Shape, group: Hyperparameters) -> float:
        return float(group["lr"])

    def shortened(self, group: Hyperparameters, power: float) -> Hyperparameters:
        """Return the group with its momentum raised to `power`, for a gradient that the residual has delayed."""
        return group

    def momentum(self, group: Hyperparameters) -> float:
        """Return how much of its direction lasts from one step to the next. Local steps add less to a long momentum."""
        return 0.0

    def bound(self, shape: Shape, group: Hyperparameters) -> StepBound:
        """Return the most that a step can change a parameter. Local steps tell a faulty node by it."""
        return UNBOUNDED


def decay(group: Hyperparameters) -> float:
    """Return what a step leaves of a weight."""
    return 1 - float(group["lr"]) * group["weight_decay"]
