"""Gradients that stay in `.grad`, where a script can read and edit them. Edits are found by the content."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lowrank_core._torch import local_part, scale_each, version_of
from lowrank_core.comm.replicas import fingerprint
from lowrank_core.devices import upload, used_on_this_stream

from .gradients import Gradients

Reducer = Callable[[Sequence[str], Sequence[Tensor | None]], Callable[[], Sequence[Tensor | None]]]
"""It is given a bucket's names and gradients, and returns the collective that gives their shares."""


class VisibleGradients(Gradients):
    """With no reducer, a rank's `.grad` is its share as it stands."""

    are_visible = True

    def __init__(
        self,
        params: Mapping[str, Tensor],
        device: torch.device,
        buckets: Sequence[Sequence[str]] = (),
        reducer: Reducer | None = None,
    ) -> None:
        super().__init__()
        self._params, self._device, self.buckets, self._reducer = params, device, buckets, reducer
        self._shares: dict[str, Tensor | None] = {}
        self._fingerprints: dict[str, Tensor | None] = {}
        self._spent: list[tuple[Tensor, weakref.ref[Tensor], int]] = []

    def own(self, name: str) -> Tensor | None:
        """Return this rank's numbers of a `.grad`."""
        gradient = self._params[name].grad
        return None if gradient is None else used_on_this_stream(local_part(gradient))

    def share(self, name: str) -> Tensor | None:
        return self._shares.get(name) if self.buckets else _flat(self.own(name))

    def has(self, name: str) -> bool:
        return self._params[name].grad is not None

    def take(self, bucket: Sequence[str]) -> Callable[[], None]:
        assert self._reducer is not None
        reduce = self._reducer(bucket, [_flat(self.own(name)) for name in bucket])
        return lambda: self._shares.update(zip(bucket, reduce()))

    def collect(self) -> None:
        self.drop_spent()

    def scale(self, factor: float) -> None:
        own = [local_part(param.grad) for param in dict.fromkeys(self._params.values()) if param.grad is not None]
        storages = {gradient.untyped_storage().data_ptr() for gradient in own if not gradient.is_sparse}
        shares = [share for share in self._shares.values() if share is not None]
        scale_each(own + [share for share in shares if share.untyped_storage().data_ptr() not in storages], factor)

    def forget_step(self) -> None:
        self._shares, self._fingerprints = {}, {}

    def watch(self, names: Sequence[str]) -> None:
        self._fingerprints.update({name: self._fingerprint(name) for name in names})

    def edited(self) -> Tensor | None:
        pairs = [(before, self._fingerprint(name)) for name, before in self._fingerprints.items()]
        both = [(before, now) for before, now in pairs if before is not None and now is not None]
        if any((before is None) != (now is None) for before, now in pairs) or any(a.shape != b.shape for a, b in both):
            return upload(True, torch.bool, self._device)
        if not both:
            return None
        return (torch.cat([used_on_this_stream(before) for before, _ in both]) != torch.cat([b for _, b in both])).any()

    def mark_spent(self) -> None:
        gradients = [(param, param.grad) for param in self._params.values() if param.grad is not None]
        self._spent = [(param, weakref.ref(gradient), version_of(gradient)) for param, gradient in gradients]

    def drop_spent(self) -> None:
        spent, self._spent = self._spent, []
        for param, gradient, version in spent:
            if param.grad is not None and param.grad is gradient() and version_of(param.grad) == version:
                param.grad = None

    def keep_spent(self) -> None:
        self._spent = []

    def _fingerprint(self, name: str) -> Tensor | None:
        gradient = self.own(name)
        return None if gradient is None else fingerprint(gradient)


def _flat(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.to_dense().reshape(-1)
