"""The one way in which lowrank changes other people's objects, and changes them back."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ._torch import without_hook


class Patches(ExitStack):
    """`close`, or the end of a `with` block, undoes everything in reverse order."""

    def __init__(self) -> None:
        super().__init__()
        self._applied: set[Hashable] = set()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """If someone else patches the same name later, theirs is left in place."""
        was_own = name in getattr(owner, "__dict__", [name])  # A closure's cell has no dict.
        before = getattr(owner, name, None)
        setattr(owner, name, value)

        @self.callback
        def undo() -> None:
            if getattr(owner, name, None) is not value:
                return
            if was_own:
                setattr(owner, name, before)
            else:
                delattr(owner, name)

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

    def before_forward(self, module: nn.Module, hook: Callable[..., None], with_kwargs: bool = False) -> None:
        self.keep_out_of_copies(module, module.register_forward_pre_hook(hook, prepend=True, with_kwargs=with_kwargs))

    def keep_out_of_copies(self, module: nn.Module, handle: RemovableHandle) -> None:
        """Keep a forward pre-hook or a state dict's hook, which copies and pickles of the module go without."""
        self.keep(handle)
        stock = module.__getstate__

        def state_without_hook() -> dict[str, Any]:
            state = {name: value for name, value in stock().items() if name != "__getstate__"}
            return without_hook(state, handle)

        # Not by setattr, which a compiled module passes on to the one inside it.
        vars(module)["__getstate__"] = state_without_hook
        self.callback(vars(module).pop, "__getstate__", None)

    def is_first(self, key: Hashable) -> bool:
        """True only once for each key, until the patches are undone."""
        if key in self._applied:
            return False
        self._applied.add(key)
        self.callback(self._applied.remove, key)
        return True


class SharedPatches(Patches):
    """They are undone when the last holder lets go, or is collected."""

    def __init__(self) -> None:
        super().__init__()
        self._holders = 0
        self._lock = threading.RLock()  # A holder may be collected on any thread.

    def hold(self, holder: object) -> Callable[[], object]:
        """Returns the function with which `holder` lets go. Calling that again does nothing."""
        with self._lock:
            self._holders += 1
        let_go = weakref.finalize(holder, self._release)
        let_go.atexit = False
        return let_go

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self.close()


LIBRARY_PATCHES = SharedPatches()
"""The patches of other libraries' classes and functions. docs/internals/code.md lists them."""
