"""Counts what a step asks of an accelerator, with none: the real engine runs on meta tensors, as one rank of a cluster.

A kernel is an operator that computes or copies. Its memory traffic is the bytes of its inputs and outputs, once each,
with no credit for caches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowrank_core.comm.background import Background
from lowrank_core.comm.topology import Topology
from lowrank_core.links import process_group
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Parameter
from lowrank_core.spans import ceil_div

from .one_rank import EchoingPeers, OneRank, stand_in_collectives

DEVICE = torch.device("meta")
FREE = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh", "scalar_tensor"}
ONLY_WRITES = {"copy_", "zero_", "fill_", "_foreach_copy_", "new_zeros", "new_full", "zeros_like"}
MATMULS = {"mm", "bmm", "addmm_", "baddbmm", "baddbmm_"}
TENSORS_A_KERNEL, ELEMENTS_A_KERNEL = 64, 320 * 65536
"""CUDA's limits for one launch of `cat` and of a `_foreach` operator."""


@dataclass
class Counts:
    kernels: float = 0
    node_collectives: float = 0
    """Among the node's devices, or among their hosts."""
    link_hops: float = 0
    link_copies: float = 0
    """The kernels that take encoded bytes to the host, or bring them back."""
    host_waits: float = 0
    memory_bytes: float = 0
    node_bytes: float = 0
    """That this rank receives from the others of its node."""
    tensor_core_operations: float = 0
    fp64_operations: float = 0

    @classmethod
    def over(cls, steps: Sequence["Counts"], summary: Any) -> "Counts":
        return cls(*(summary([getattr(step, each.name) for step in steps]) for each in fields(cls)))


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self._reads = 0

    def collective(self, incoming: Tensor, outgoing: Tensor, received: float) -> None:
        self.counts.kernels += 1
        self.counts.node_collectives += 1
        self.counts.memory_bytes += incoming.nbytes + outgoing.nbytes
        self.counts.node_bytes += received

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "copy_" and args[1].is_meta and not args[0].is_meta:
            return self._copied(args[0].zero_(), non_blocking=args[2:] == (True,))
        is_read = name == "_local_scalar_dense" or (name == "_to_copy" and str(kwargs.get("device")) == "cpu")
        if is_read and args[0].is_meta:
            self.counts.host_waits += 1
            return self._made_up(args[0])
        result = operator(*args, **kwargs)
        if name == "_to_copy" and not args[0].is_meta and result.is_meta:
            if result.dtype == torch.uint8:
                return self._copied(result, kwargs.get("non_blocking", False))
            self.counts.host_waits += not kwargs.get("non_blocking")
        if not operator.is_view and name not in FREE:
            self._count(name, args, kwargs, result)
        return result

    def _copied(self, copy: Tensor, non_blocking: bool) -> Tensor:
        self.counts.kernels += 1
        self.counts.link_copies += 1
        self.counts.memory_bytes += copy.nbytes
        self.counts.host_waits += not non_blocking
        return copy

    def _made_up(self, figures: Tensor) -> Tensor:
        """Measured figures change from step to step, as a norm does."""
        self._reads += 1
        return torch.full(figures.shape, 0.5 + 0.1 * (self._reads % 3), dtype=figures.dtype)

    def _count(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        written = _on_device(args[0] if name == "_foreach_copy_" else result)
        if not any(tensor.numel() for tensor in written):
            return
        overwrites = name in ONLY_WRITES or kwargs.get("beta") == 0
        read = _on_device(args[1:] if overwrites else args)
        self.counts.memory_bytes += sum(map(_bytes, read + written))
        self.counts.kernels += _kernels(name, read, written)
        if name == "baddbmm":  # It first copies its input to the output.
            self.counts.kernels += 1
            self.counts.memory_bytes += 2 * result.nbytes
        if name in MATMULS:
            operations = 2 * args[-2].numel() * args[-1].shape[-1]
            self.counts.fp64_operations += operations * (result.dtype == torch.float64)
            self.counts.tensor_core_operations += operations * (result.dtype != torch.float64)
        if name == "linalg_solve_triangular":
            self.counts.fp64_operations += result.numel() * args[0].shape[-1]


def _on_device(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _bytes(tensor: Tensor) -> int:
    """A view that repeats elements reads each once."""
    extent = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return min(tensor.numel(), max(extent, 0)) * tensor.element_size()


def _kernels(name: str, read: list[Tensor], written: list[Tensor]) -> int:
    if name in ("cat", "stack"):
        return ceil_div(len(read), TENSORS_A_KERNEL)
    if name != "_foreach_copy_":
        return 1
    if not all(tensor.is_contiguous() for tensor in read + written):
        return len(written)
    return max(ceil_div(len(written), TENSORS_A_KERNEL), ceil_div(sum(map(Tensor.numel, written)), ELEMENTS_A_KERNEL))


def _counting_collectives(counter: Counter, topology: Topology) -> Patches:
    def gather(whole: Tensor, part: Tensor, group: Any) -> None:
        counter.collective(whole, part, whole.nbytes - part.nbytes)

    def reduce(part: Tensor, whole: Tensor, operation: Any, group: Any) -> None:
        counter.collective(part, whole, whole.nbytes - part.nbytes)

    def all_to_all(incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int], group: Any) -> None:
        counter.collective(incoming, outgoing, incoming.element_size() * (sum(received) - received[group.rank()]))

    patches = stand_in_collectives(gather, reduce, all_to_all)
    # The counter sees only its own thread.
    patches.replace(process_group, "Background", lambda device, threads: Background(device, threads=0))

    @patches.around(EchoingPeers, "swap")
    def swap(stock: Any, peers: EchoingPeers, *args: Any) -> None:
        counter.counts.link_hops += peers is topology.counterparts
        counter.counts.node_collectives += peers is topology.neighbours and peers.size > 1
        stock(peers, *args)

    return patches


def count_steps(
    parameters: Sequence[Parameter], backend: str, topology: Topology, steps: int, **settings: Any
) -> list[Counts]:
    """Of each step after the first two, which refresh every basis."""
    counter, counted = Counter(), []
    with _counting_collectives(counter, topology):
        rank = OneRank(parameters, backend, topology, DEVICE, **settings)
        for _ in range(2 + steps):
            counter.counts = Counts()
            with counter:
                rank.step(rank.new_gradients())
            counted.append(counter.counts)
    return counted[2:]
