"""Gradients that are taken out of `.grad` as backward makes them, as under ZeRO-2 and 3. No rank holds them all."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lowrank_core._torch import scale_each
from lowrank_core.devices import used_on_this_stream
from lowrank_core.planning.selection import Parameter

from .gradients import Gradients, after_each_gradient
from .visible import Reducer


class TakenGradients(Gradients):
    """With no reducer, what a rank is given is its share."""

    are_visible = skips_unused = False

    def __init__(self, buckets: Sequence[Sequence[str]] = (), reducer: Reducer | None = None) -> None:
        super().__init__()
        self.buckets, self._reducer = buckets, reducer
        self._shares: dict[str, Tensor] = {}
        self._unreduced: dict[str, Tensor] = {}
        self._present: set[str] = set()
        self._replaced: set[str] = set()
        self._sources: dict[str, tuple[Tensor, torch.Size]] = {}

    def take_from(self, param: Tensor, info: Parameter) -> RemovableHandle:
        """Empty `param.grad` as soon as it is ready. The framework then has nothing to reduce."""
        self._sources[info.name] = param, torch.Size(info.shape)
        return after_each_gradient(param, self._take_grad, info.name)

    def add(self, name: str, gradient: Tensor, in_backward: bool = True) -> None:
        """Take ownership of `gradient`."""
        flat = used_on_this_stream(gradient.detach().to_dense().reshape(-1))
        accumulate(self._unreduced if self.buckets else self._shares, name, flat)
        self._present.add(name)
        self._listener(name, in_backward)

    def replace(self, name: str, share: Tensor) -> None:
        """Put `share` in the place of a share that is up to date. What was sent of the old one is stale."""
        self._shares[name] = share
        self._present.add(name)
        self._replaced.add(name)

    def share(self, name: str) -> Tensor | None:
        return self._shares.get(name)

    def has(self, name: str) -> bool:
        return name in self._present

    def holds(self, name: str) -> bool:
        return name in self._unreduced or name in self._replaced

    def take(self, bucket: Sequence[str]) -> Callable[[], None]:
        assert self._reducer is not None
        reduce = self._reducer(bucket, [self._unreduced.pop(name, None) for name in bucket])

        def add_to_shares() -> None:
            for name, share in zip(bucket, reduce()):
                assert share is not None
                accumulate(self._shares, name, share)

        return add_to_shares

    def collect(self) -> None:
        for name in [name for name, (param, _) in self._sources.items() if param.grad is not None]:
            if name in self._present:
                warnings.warn(
                    f"{name} has a gradient from backward, and another was assigned to its .grad. lowrank adds the "
                    "two. To replace the first, use DeepSpeed's safe_set_full_grad.",
                    stacklevel=1,
                )
            self._take_grad(name, self._sources[name][0], in_backward=False)

    def scale(self, factor: float) -> None:
        scale_each([*self._shares.values(), *self._unreduced.values()], factor)

    def forget_step(self) -> None:
        self._shares, self._unreduced, self._present, self._replaced = {}, {}, set(), set()

    def _take_grad(self, name: str, param: Tensor, in_backward: bool = True) -> None:
        """A gradient of another shape stays where it is, for the layout that will replace this one."""
        if param.grad is not None and param.grad.shape == self._sources[name][1]:
            gradient, param.grad = param.grad, None
            self.add(name, gradient, in_backward)


def accumulate(sums: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    held = sums.get(name)
    if held is None:
        sums[name] = gradient
        return
    # Sums of micro-batches are kept in at least fp32: bf16 stops growing after a few hundred terms.
    wide = torch.promote_types(held.dtype, torch.float32)
    sums[name] = used_on_this_stream(held).to(wide).add_(gradient)
