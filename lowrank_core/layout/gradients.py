"""Where the engine finds this rank's share of the node's mean gradient. Parameters go by their names."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lowrank_core.comm.buckets import buckets_of, mean_shares
from lowrank_core.devices import used_on_this_stream
from lowrank_core.log import phase
from lowrank_core.planning.selection import Parameter

Listener = Callable[[str, bool], None]
"""Is told whose gradient has come, and whether that was outside `no_sync`."""
Local = Callable[[Tensor], Tensor]
"""From a `.grad` to this rank's numbers."""


class Gradients(ABC):
    buckets: Sequence[Sequence[str]] = ()
    """What the engine has to reduce inside the node, in this order."""
    lockstep = False
    """Whether the framework makes all ranks run the same backward passes."""
    readable_in_backward = True

    def __init__(self) -> None:
        self._listener: Listener = lambda name, synced: None

    def subscribe(self, listener: Listener) -> None:
        self._listener = listener

    @abstractmethod
    def share(self, name: str) -> Tensor | None:
        """Flat. `None` stands for zeros."""

    @abstractmethod
    def drop_own(self) -> None:
        """Forget all that no other rank has been given."""

    def drop_reduced(self) -> None:  # noqa: B027
        """Forget what `reduce` has summed."""

    def collect(self) -> list[str]:
        """Take what has come into `.grad` unseen, as by an assignment. Returns whose it was."""
        return []

    def carry(self, name: str, share: Tensor) -> None:  # noqa: B027
        """Begin with a share from the layout that this one replaces."""

    def take(self, bucket: Sequence[str]) -> Callable[[], None]:
        """Gives the collective that adds the node's mean of what this rank holds now to the shares."""
        raise NotImplementedError

    def holds(self, name: str) -> bool:
        """Whether some of this gradient has yet to be reduced."""
        return False


class FrameworkGradients(Gradients):
    """The framework reduces them inside the node, and keeps them in `.grad`."""

    readable_in_backward = False

    def __init__(self, readers: Mapping[str, Callable[[], Tensor | None]]) -> None:
        super().__init__()
        self._readers = readers

    def changed(self) -> None:
        """For the back end to call in every backward pass."""
        self._listener("", False)

    def share(self, name: str) -> Tensor | None:
        return self._readers[name]()

    def drop_own(self) -> None:
        """`zero_grad` has."""


class TakenGradients(Gradients):
    """Taken from the framework as backward produces them. As it is, for gradients that need no further reduction."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, Tensor] = {}
        self._syncing: Callable[[str], bool] = lambda name: True
        self._sources: dict[str, tuple[Tensor, torch.Size, Local]] = {}

    def follow_no_sync(self, syncing: Callable[[str], bool]) -> None:
        """`syncing` says whether the gradient that is coming for this parameter is from outside `no_sync`."""
        self._syncing = syncing

    def take_from(self, param: Tensor, info: Parameter, local: Local = Tensor.detach) -> RemovableHandle:
        """Empty `param.grad` as soon as it is ready. The framework then has nothing to reduce."""
        self._sources[info.name] = param, torch.Size(info.shape), local
        return after_each_gradient(param, self._take, info.name, True)

    def collect(self) -> list[str]:
        waiting = [name for name, (param, _, _) in self._sources.items() if param.grad is not None]
        for name in waiting:
            self._take(name, in_backward=False)
        return waiting

    def carry(self, name: str, share: Tensor) -> None:
        self._held[name] = share

    def _take(self, name: str, in_backward: bool) -> None:
        """A gradient of another shape stays where it is, for the layout that will replace this one."""
        param, shape, local = self._sources[name]
        if param.grad is not None and param.grad.shape == shape:
            gradient, param.grad = param.grad, None
            self.add(name, local(gradient), in_backward)

    def add(self, name: str, gradient: Tensor, in_backward: bool = True) -> None:
        """Takes ownership of `gradient`."""
        dense = gradient.to_dense() if gradient.is_sparse else gradient
        # FSDP2 allocates it on one stream and hands it over on another, which may read it long after it is freed.
        _accumulate(self._held, name, used_on_this_stream(dense.detach().reshape(-1)))
        self._listener(name, in_backward and self._syncing(name))

    def share(self, name: str) -> Tensor | None:
        return self._held.get(name)

    def drop_own(self) -> None:
        self._held.clear()


class WholeGradients(TakenGradients):
    """Each rank of a node gets whole gradients. They are reduced bucket by bucket, so that none holds them all."""

    def __init__(
        self,
        numels: Mapping[str, int],
        dtypes: Mapping[str, torch.dtype],
        group: dist.ProcessGroup,
        device: torch.device,
        lockstep: bool,
    ) -> None:
        super().__init__()
        self._numels, self._dtypes, self._group, self._device = numels, dtypes, group, device
        self._shares: dict[str, Tensor] = {}
        names = list(numels)
        self.buckets = [[names[index] for index in bucket] for bucket in buckets_of(list(numels.values()))]
        self.lockstep = lockstep

    def share(self, name: str) -> Tensor | None:
        return self._shares.get(name)

    def carry(self, name: str, share: Tensor) -> None:
        self._shares[name] = share

    def holds(self, name: str) -> bool:
        return name in self._held

    def drop_reduced(self) -> None:
        self._shares.clear()

    def take(self, bucket: Sequence[str]) -> Callable[[], None]:
        taken = [self._held.pop(name, None) for name in bucket]

        def reduce() -> None:
            dtypes = {self._dtypes[name] for name in bucket}
            like = torch.empty(0, dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32, device=self._device)
            gradients = [None if gradient is None else used_on_this_stream(gradient) for gradient in taken]
            taken.clear()
            numels = [self._numels[name] for name in bucket]
            with phase("reduce in node"):
                for name, share in zip(bucket, mean_shares(gradients, numels, like, self._group)):
                    _accumulate(self._shares, name, share)

        return reduce


def after_each_gradient(param: Tensor, method: Callable[..., None], *arguments: object) -> RemovableHandle:
    """The hook is weak, because the garbage collector cannot see it, and would keep the model for good."""
    reference = weakref.WeakMethod(method)

    def hook(param: Tensor) -> None:
        if alive := reference():
            alive(*arguments)

    # torch puts no hook on a frozen tensor, but keeps one that is there.
    was_trainable, param.requires_grad = param.requires_grad, True
    handle = param.register_post_accumulate_grad_hook(hook)
    param.requires_grad = was_trainable
    return handle


def _accumulate(sums: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    held = sums.get(name)
    if held is None:
        sums[name] = gradient
        return
    # Sums of micro-batches are kept in at least fp32: bf16 stops growing after a few hundred terms.
    wide = torch.promote_types(held.dtype, torch.float32)
    sums[name] = used_on_this_stream(held).to(wide).add_(gradient)
