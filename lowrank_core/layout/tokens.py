"""Counts the tokens that a rank trains on, from what the model is called with."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


def main_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return `input_ids`, or else the first tensor."""
    given = [kwargs.get("input_ids"), *args, *kwargs.values()]
    given += [value for each in given if isinstance(each, Mapping) for value in (each.get("input_ids"), *each.values())]
    return next((each for each in given if isinstance(each, Tensor)), None)


class TokenCount:
    def __init__(self) -> None:
        self._count = 0

    def add(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Of floats, each row counts as one."""
        if (first := main_input(args, kwargs)) is not None:
            self._count += first.shape[:-1].numel() if first.is_floating_point() else first.numel()

    def take(self) -> int:
        count, self._count = self._count, 0
        return count
