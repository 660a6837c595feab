"""The one way in which lowrank changes other people's objects, and changes them back."""

import functools
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from torch.utils.hooks import RemovableHandle


class Patches(ExitStack):
    """`close`, or the end of a `with` block, undoes everything in reverse order."""

    def __init__(self) -> None:
        super().__init__()
        self._applied: set[Hashable] = set()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=not hasattr(owner, name)))

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """Replace `owner.name` with the decorated function, which gets the stock one as its first argument."""

        def decorate(function: Callable[..., Any]) -> None:
            stock = getattr(owner, name)

            @functools.wraps(stock)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return function(stock, *args, **kwargs)

            self.replace(owner, name, patched)

        return decorate

    def keep(self, hook: RemovableHandle) -> None:
        self.callback(hook.remove)

    def is_first(self, key: Hashable) -> bool:
        """True only once for each key, until the patches are undone."""
        if key in self._applied:
            return False
        self._applied.add(key)
        self.callback(self._applied.remove, key)
        return True


LIBRARY_PATCHES = Patches()
"""Of torch, DeepSpeed, Accelerate and Trainer. They change nothing for other optimizers, and last for the process."""
