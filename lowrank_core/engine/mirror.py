"""Under DDP, scripts save the optimizer on one rank. So a node's first rank keeps a copy of the others' shares."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowrank_core.comm.agreement import gather_json_in
from lowrank_core.comm.buckets import buckets_of
from lowrank_core.comm.collectives import all_to_all
from lowrank_core.devices import stream_api
from lowrank_core.layout.shard import Layout, Shard

from .offload import Offload
from .strategy import Fields, is_unsent


class Mirror:
    """It has every field but the unsent ones, which are as large as the model and which a run can do without."""

    def __init__(self, layout: Layout, fields: Mapping[Shard, Fields]) -> None:
        """Collective in the node."""
        self._topology, self._device = layout.topology, layout.device
        self._keys = [(shard, name) for shard, names in fields.items() for name in names if not is_unsent(name)]
        self._shares = [fields[shard][name][1] for shard, name in self._keys]
        spans = gather_json_in(layout.topology.neighbours, [fields[shard][name][0] for shard, name in self._keys])
        self._lengths = [[stop - start for start, stop in of_rank] for of_rank in spans]
        self._orders = [sorted(range(len(spans)), key=by_rank.__getitem__) for by_rank in zip(*spans)]
        """For each field, the ranks in the order of their shares."""
        self._buckets = _buckets_of_one_dtype(self._shares, [sum(lengths) for lengths in zip(*self._lengths)])
        self._sizes = [[sum(lengths[i] for i in bucket) for lengths in self._lengths] for bucket in self._buckets]
        self._copies: dict[int, Tensor] = {}

    def refresh(self, offload: Offload) -> None:
        """Collective in the node."""
        group, me = self._topology.fast, self._topology.local_rank
        assert group is not None
        for number, (bucket, sizes) in enumerate(zip(self._buckets, self._sizes)):
            shares = []
            for index in bucket:
                with offload.on_device(self._shares[index], write_back=False) as share:
                    shares.append(share if share is self._shares[index] else share.clone())
            sent = [sizes[me]] + [0] * (len(sizes) - 1)
            arrived = all_to_all(torch.cat(shares), sent, sizes if me == 0 else [0] * len(sizes), group)
            if me == 0:
                if number not in self._copies:
                    self._copies[number] = offload.zeros((len(arrived),), arrived.dtype)
                self._copies[number].copy_(arrived, non_blocking=True)

    def whole_fields(self) -> dict[tuple[Shard, str], Tensor]:
        """Return the node's whole state in host memory, on its first rank. It does not communicate."""
        wholes = {}
        stream_api(self._device).synchronize(self._device)
        for number, copy in self._copies.items():
            bucket = self._buckets[number]
            runs = copy.cpu().split([lengths[index] for lengths in self._lengths for index in bucket])
            for place, index in enumerate(bucket):
                own, *others = runs[place :: len(bucket)]
                current = self._shares[index].cpu()
                was_zeroed = own.any() and not current.any()  # The script has done that on all ranks, since the step.
                shares = [current, *others]
                whole = torch.cat([shares[rank] for rank in self._orders[index]])
                wholes[self._keys[index]] = whole.zero_() if was_zeroed else whole
        return wholes


def _buckets_of_one_dtype(shares: Sequence[Tensor], lengths: Sequence[int]) -> list[list[int]]:
    """In a bucket with wider fields, the copy of a bf16 momentum would take twice the memory."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, share in enumerate(shares):
        by_dtype.setdefault(share.dtype, []).append(index)
    return [
        [indices[place] for place in bucket]
        for indices in by_dtype.values()
        for bucket in buckets_of([lengths[index] for index in indices])
    ]
