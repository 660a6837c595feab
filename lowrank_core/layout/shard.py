"""What a back end tells the engine about a parameter, and how this rank's part of the weight is updated."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowrank_core._torch import is_persistent
from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import Topology
from lowrank_core.planning.selection import Parameter, clean_name
from lowrank_core.spans import Span

from .gradients import Collector


@dataclass(eq=False)
class Shard:
    """One parameter, as one rank sees it. Spans count elements of the flattened parameter."""

    info: Parameter
    param: Tensor
    """The object that stands for it in the optimizer's parameter groups."""
    weight_span: Span
    weight: Callable[[], Tensor]
    """A flat, writable view of `weight_span`. A function, because frameworks swap the storage."""
    gradient_span: Span
    """The part of the node's mean gradient that this rank holds. The ranks of a node cover it once."""
    gradient: Callable[[], Tensor | None]
    """Flat; `None` where the parameter was not used."""
    remainder: Tensor | None = field(default=None, init=False)
    """For 16-bit weights: what rounding took off the fp32 master weight. Stored as a difference, it stays harmless when
    someone loads or edits the weights, where a full copy would silently undo their change."""

    def keep_master(self, device: torch.device) -> None:
        if self.weight().element_size() < 4:
            self.remainder = torch.zeros(self.weight_span.length, device=device)

    def master(self, span: Span | None = None, device: torch.device | None = None) -> Tensor:
        """The full-precision weights of `span`. It may be a copy: pass it to `store` after changing it."""
        local = (span or self.weight_span).within(self.weight_span)
        weight = local.of(self.weight()).to(device)
        return weight if self.remainder is None else local.of(self.remainder).to(weight.device) + weight

    def store(self, master: Tensor, span: Span | None = None) -> None:
        local = (span or self.weight_span).within(self.weight_span)
        weight = local.of(self.weight())
        if weight.data_ptr() != master.data_ptr():
            weight.copy_(master)
        if self.remainder is not None:
            local.of(self.remainder).copy_(master - weight.to(master.device))


def _nothing(frozen_too: bool) -> None:
    pass


@dataclass
class Layout:
    """How a back end has spread a model over the ranks."""

    shards: list[Shard]
    """Every parameter, frozen ones too. Backward usually completes them from the last to the first."""
    topology: Topology
    device: torch.device
    """Where the step is computed."""
    element_size: int
    """The bytes that dense training would send for each number of a gradient."""
    buffers: Callable[[], dict[str, Tensor]]
    replicated: bool = True
    """Whether every node holds the whole model. If not, weights are gathered over the slow link."""
    collector: Collector | None = None
    """Holds the gradients, unless the framework keeps them in `.grad`."""
    weights_changed: Callable[[bool], None] = _nothing
    """Called once shards have been written, with whether those of frozen parameters were too."""
    hooks: list[torch.utils.hooks.RemovableHandle] = field(default_factory=list)
    gathered_bytes: float = 0.0
    """What this node has sent in gathers of weights since the last step."""

    def count_gather(self, whole_bytes: int) -> None:
        """The back end has all-gathered a tensor of this size, on a ring that crosses the slow link."""
        self.gathered_bytes += whole_bytes * (1 - 1 / world_size())

    @property
    def dtype(self) -> torch.dtype:
        """Of the optimizer's state."""
        return torch.float64 if self.shards[0].weight().dtype == torch.float64 else torch.float32


def persistent_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        clean_name(f"{path}.{name}"): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    }
