"""Where the engine finds this rank's share of the node's mean gradient. Parameters go by their names."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING:
    from .shard import Shard

Listener = Callable[[str, bool], None]
"""It is told whose gradient has come, and whether that was outside `no_sync`."""


class Gradients(ABC):
    are_visible: bool
    """Whether they add up in `.grad`, where the script may edit them. If not, each pass hands its gradients over."""
    buckets: Sequence[Sequence[str]] = ()
    """What the engine has to reduce inside the node, in this order."""
    lockstep = False
    """Whether the framework makes all ranks of a node run the same backward passes."""
    skips_unused = True
    """Whether the back end's stock optimizer leaves alone a parameter that has no gradient. DeepSpeed's takes zeros."""
    are_readable_in_backward = True
    are_read_in_background = False

    def __init__(self) -> None:
        self._listener: Listener = lambda name, synced: None
        self.is_syncing: Callable[[str], bool] = lambda name: True
        """It says whether the gradient that is coming for a parameter is from outside `no_sync`."""

    def subscribe(self, listener: Listener) -> None:
        self._listener = listener

    def arrived(self, name: str, param: Tensor | None = None) -> None:
        self._listener(name, self.is_syncing(name))

    @abstractmethod
    def share(self, name: str) -> Tensor | None:
        """Return it flat. `None` stands for zeros."""

    def share_or_zeros(self, shard: "Shard", device: torch.device) -> Tensor:
        share = self.share(shard.name)
        return torch.zeros(shard.gradient_span.length, device=device) if share is None else share.to(device)

    @abstractmethod
    def has(self, name: str) -> bool:
        """Return whether this rank has a gradient for the parameter in this step."""

    def lacks(self, name: str) -> bool:
        """Return whether the step would leave the parameter alone, as far as this rank can tell."""
        return self.skips_unused and not self.has(name)

    @abstractmethod
    def take(self, bucket: Sequence[str]) -> Callable[[], None]:
        """Return the collective that brings the shares up to date with what this rank has now."""

    @abstractmethod
    def collect(self) -> None:
        """Before a step reads the gradients, take note of what the script has done to `.grad`."""

    @abstractmethod
    def scale(self, factor: float) -> None: ...

    @abstractmethod
    def forget_step(self) -> None:
        """Forget all but what is in `.grad`."""

    def holds(self, name: str) -> bool:
        """Return whether it is known on the host that a share is out of date."""
        return False

    def watch(self, names: Sequence[str]) -> None:  # noqa: B027
        """Note how these gradients are now."""

    def edited(self) -> Tensor | None:
        """Return whether any that is watched has changed, on the device. `None` stands for False."""
        return None

    def mark_spent(self) -> None:  # noqa: B027
        """A step has used what is in `.grad`. It stays readable, until `drop_spent`."""

    def drop_spent(self) -> None:  # noqa: B027
        """Empty each `.grad` that a step has used and that the script has not written since."""

    def keep_spent(self) -> None:  # noqa: B027
        """Undo `mark_spent`: the script has zeroed the gradients, or decides by itself what becomes of them."""


def before_each_gradient(param: Tensor, method: Callable[[], None]) -> RemovableHandle:
    """Call `method` before backward adds to the parameter's `.grad`."""
    return _hook_weakly(param.register_hook, param, method, lambda alive, gradient: alive())


def after_each_gradient(param: Tensor, method: Callable[..., None], key: object) -> RemovableHandle:
    """Call `method` with `key` and the parameter, once backward has added to its `.grad`."""
    return _hook_weakly(param.register_post_accumulate_grad_hook, param, method, lambda alive, p: alive(key, p))


def scale_each_gradient(param: Tensor, factor: float) -> RemovableHandle:
    """Multiply what backward is about to add to the parameter's `.grad`."""
    return _hook(param.register_hook, param, lambda gradient: gradient * factor)


def _hook_weakly(register: Callable[..., RemovableHandle], param: Tensor, method: Any, call: Any) -> RemovableHandle:
    """The garbage collector cannot see a tensor's hook, so one that held the model would keep it for good."""
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if alive := reference():
            call(alive, tensor)

    return _hook(register, param, hook)


def _hook(register: Callable[..., RemovableHandle], param: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """torch puts no hook on a frozen tensor, but keeps one that is there."""
    was_trainable, param.requires_grad = param.requires_grad, True
    handle = register(hook)
    param.requires_grad = was_trainable
    return handle
