"""Full-precision weights, for a model whose own may have 16 bits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowrank_core._torch import copy_each
from lowrank_core.comm.replicas import checksum
from lowrank_core.layout.shard import Shard
from lowrank_core.spans import Span

from .workspace import Workspace


class MasterWeights:
    """A 16-bit weight has a *remainder*: what rounding took off the fp32 master weight.

    Stored as a difference, it stays harmless when someone loads or edits the weights, where a full copy would silently
    undo their change.
    """

    def __init__(self, large: Sequence[Shard], small: Sequence[Shard], workspace: Workspace) -> None:
        """Only the remainders of `large` are offloaded."""
        self._workspace = workspace
        self.remainders: dict[Shard, Tensor] = {}
        for shard in filter(_is_rounded, large):
            self.remainders[shard] = workspace.offload.zeros((shard.weight_span.length,), torch.float32)
        for shard in filter(_is_rounded, small):
            self.remainders[shard] = torch.zeros(shard.weight_span.length, dtype=torch.float32, device=workspace.device)
        self._checksums: dict[Shard, Tensor] = {}
        """They are taken of the weights that the remainders belong to, once someone may have loaded others."""
        self._awaits_weights = False

    def before_weights_are_loaded(self) -> None:
        if not self._checksums and not self._awaits_weights:
            self._checksums = {shard: checksum(shard.weight()) for shard in self.remainders}

    def remainders_were_loaded(self) -> None:
        """They belong to the weights of the same checkpoint, whether those are loaded before or after."""
        self._checksums, self._awaits_weights = {}, True

    def drop_stale_remainders(self) -> None:
        """Weights that were swapped out and back in, as for evaluating an average, keep theirs."""
        checksums, self._checksums, self._awaits_weights = self._checksums, {}, False
        for shard, before in checksums.items():
            self._workspace.offload.wait()
            remainder = self.remainders[shard]
            remainder.mul_((checksum(shard.weight()) == before).to(remainder.device))

    def read(self, shard: Shard) -> Tensor:
        """Return a copy of this rank's span, in host memory."""
        self._workspace.offload.wait()
        weight = shard.weight().to("cpu", copy=True)
        return self.remainders[shard].cpu() + weight if shard in self.remainders else weight

    def value(self, shard: Shard, span: Span) -> Tensor:
        """Return the elements `span` on the device, not to be changed."""
        local, offload = span.within(shard.weight_span), self._workspace.offload
        with offload.on_device(local.of(shard.weight()), write_back=False) as weight:
            if shard not in self.remainders:
                return weight.clone() if offload.is_elsewhere(shard.weight()) else weight
            with offload.on_device(local.of(self.remainders[shard]), write_back=False) as remainder:
                return remainder + weight

    def write(self, shard: Shard, master: Tensor) -> None:
        self._workspace.offload.wait()
        self._checksums.pop(shard, None)
        weight = shard.weight().copy_(master)
        if shard in self.remainders:
            self.remainders[shard].copy_(master - weight.to(master.device))

    @contextmanager
    def changing(self, shard: Shard, span: Span) -> Iterator[Tensor]:
        """Give the elements `span` of a large weight on the device, to change in place."""
        local, offload = span.within(shard.weight_span), self._workspace.offload
        with offload.on_device(local.of(shard.weight())) as weight:
            if shard not in self.remainders:
                yield weight
                return
            with offload.on_device(local.of(self.remainders[shard])) as remainder:
                master = remainder.add_(weight)
                yield master
                weight.copy_(master)
                master.sub_(weight)

    @contextmanager
    def changing_all(self, shards: Sequence[Shard]) -> Iterator[Tensor]:
        """Give this rank's spans of small weights of one dtype, end to end on the device, to change in place."""
        weights, lengths = [shard.weight() for shard in shards], [shard.weight_span.length for shard in shards]
        remainders = [self.remainders[shard] for shard in shards if shard in self.remainders]
        joined = torch.cat(weights).to(self._workspace.device)
        master = torch.cat(remainders).add_(joined) if remainders else joined
        yield master
        if remainders:
            joined.copy_(master)
            copy_each(remainders, master.sub_(joined).split(lengths))
        copy_each(weights, joined.to(weights[0].device).split(lengths))


def _is_rounded(shard: Shard) -> bool:
    return shard.weight().element_size() < 4
