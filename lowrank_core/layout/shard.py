"""What a back end tells the engine: where this rank's part of each weight and gradient lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lowrank_core.comm.collectives import world_size
from lowrank_core.comm.topology import Topology
from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Parameter
from lowrank_core.spans import Span

from .gradients import Gradients
from .tokens import TokenCount


class Key(NamedTuple):
    """What a shard is known by from one layout to the next. A change to the model may rename it."""

    param: Tensor
    member: int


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
    span_of: Callable[[Tensor], Tensor | None] = lambda tensor: None
    """It gives a flat view of `weight_span` in a tensor that is sharded like `param`, if there can be such a view."""
    fill: Callable[[Tensor, Tensor], object] = lambda tensor, values: None
    """It writes each rank's values for `weight_span` into such a tensor. Collective in the node."""
    member: int = 0
    """Which of the model's parameters it is, where `param` stands for several."""
    is_elsewhere: bool = False
    """Whether it is an expert of other ranks. `param` is then the one that this rank has in its place."""

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def key(self) -> Key:
        return Key(self.param, self.member)


class NodeSpans(NamedTuple):
    """A parameter's spans on each rank of the node."""

    weight: list[Span]
    gradient: list[Span]


def _nothing(*arguments: object) -> None:
    pass


@dataclass
class GatherCount:
    """The bytes that this node has sent in gathers of weights."""

    sent: float = 0.0

    def add(self, whole_bytes: int) -> None:
        """The back end has all-gathered a tensor of this size, on a ring that crosses the slow link."""
        self.sent += whole_bytes * (1 - 1 / world_size())

    def take(self) -> float:
        sent, self.sent = self.sent, 0.0
        return sent


@dataclass(frozen=True)
class Layout:
    """How a back end has spread a model over the ranks."""

    shards: list[Shard]
    """Every parameter, frozen ones too. Backward usually completes them from the last to the first."""
    node_spans: dict[str, NodeSpans]
    gradients: Gradients
    topology: Topology
    device: torch.device
    """Where the step is computed."""
    gradient_dtype: torch.dtype
    """What dense training would send."""
    buffers: Callable[[], dict[str, Tensor]] = dict
    broadcast_buffers: Callable[[], dict[str, Tensor]] = dict
    """Those of `buffers` that every rank is to take from the first, as under DDP."""
    own_parameters: dict[str, Tensor] = field(default_factory=dict)
    """Parameters that the framework was told to ignore. Each rank trains its own, and they are not in `shards`."""
    is_saved_by_one_rank: bool = False
    """Whether scripts expect one rank of a node of several to have the optimizer's whole state."""
    replicated: bool = True
    """Whether every node holds the whole model. If not, weights are gathered over the slow link."""
    passes: int = 1
    """The backward passes that the first step is expected to have."""
    tensor_parallel: int = 1
    """Ranks that train on the same tokens, those of other stages too."""
    name: str = "a plain module"
    """How messages to the user call this layout."""
    is_current: Callable[[], bool] = lambda: True
    """Whether the model still has the parameters that were laid out, with the same shapes."""
    check: Callable[[], None] = _nothing
    """Called before the gradients are read. Raises if some went where lowrank does not look."""
    fetch_weights: Callable[[], None] = _nothing
    """Called before shards are read or written. Some are copies, of weights that no flat view can show."""
    weights_changed: Callable[[bool], None] = _nothing
    """Called once shards have been written, with whether those of frozen parameters were too."""
    reshard: Callable[[], None] = _nothing
    """Called before shards are written between steps, to drop gathered copies that a forward pass has left."""
    hand_back: Callable[[Sequence[Shard]], None] = _nothing
    """It puts the node's mean into these parameters' `.grad`, if that has the rank's own. Collective in the node."""
    patches: Patches = field(default_factory=Patches)
    """All that the back end has done to the model."""
    gathers: GatherCount = field(default_factory=GatherCount)
    tokens: TokenCount = field(default_factory=TokenCount)
    """Counted only at a site."""

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype of the optimizer's state."""
        return torch.float64 if self.shards[0].weight().dtype == torch.float64 else torch.float32
