"""Gives each site other batches than the others, from a data loader that is the same at all of them."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler

from .comm.agreement import gather_json
from .comm.replicas import checksum
from .layout.tokens import main_input


class Shuffled(Dataset[Any]):
    """A data set with its samples in an order of this site's own, for a loader that does not shuffle."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset = dataset
        self._order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed), device="cpu")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[self._order[index].tolist()]

    def __getitems__(self, indices: list[int]) -> Any:
        own = self._order[indices].tolist()
        read_several = getattr(self._dataset, "__getitems__", None)
        return read_several(own) if read_several else [self._dataset[index] for index in own]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


def reorder(loader: DataLoader[Any], seed: int, epoch: int, is_for_training: bool) -> None:
    """Give a loader of a data set with a length this site's own order. Only its first call changes anything.

    A random sampler keeps its meaning, such as its weights or its subset, and gets another seed.
    """
    chain: list[Any] = [loader]
    while (inner := getattr(chain[-1], "batch_sampler", None) or getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    sampler = chain[-1]
    if isinstance(sampler, SequentialSampler):
        has_plain_batches = type(chain[-2]) is BatchSampler or chain[-2] is loader
        if is_for_training and has_plain_batches and not isinstance(loader.dataset, Shuffled):
            vars(loader)["dataset"] = Shuffled(loader.dataset, seed)  # DataLoader refuses a plain assignment.
    elif hasattr(sampler, "__dict__") and not hasattr(sampler, "site_seed"):
        sampler.site_seed = seed
        for name in {"seed", "initial_seed"} & vars(sampler).keys():
            setattr(sampler, name, ((getattr(sampler, name) or 0) + seed) % 2**31)
        if hasattr(sampler, "generator"):
            scripts_seed = (sampler.generator or torch).initial_seed()
            sampler.generator = sampler.generator or torch.Generator()
            sampler.generator.manual_seed((scripts_seed + seed + epoch) % 2**63)


class Dealer:
    """Shares a stream of batches out among the sites that read the same one, as ranks share one out.

    A stream is known by its first sample. A site whose stream is its own reads all of it.
    """

    def __init__(self, find_site: Callable[[], Any], sample_length: int | None = None) -> None:
        self._find_site, self._sample_length = find_site, sample_length
        self._stream = self._batches_a_step = self._passes = 0
        self._owed: int | None = None
        """The batches that the run had read when this site came, and that it has yet to pass over."""

    def deal(self, batches: Iterable[Any], first: int = 0, is_restored: bool = False) -> Iterator[Any]:
        """The loader has passed over `first` batches, or else `is_restored` to its place at a checkpoint."""
        picked = []
        for index, batch in enumerate(batches, first):
            self._stream = self._stream or self._checksum(batch)
            site = self._find_site()
            if site is None or not site.batches.own_steps:
                self._batches_a_step += 1
                yield batch
                continue
            if self._owed is None:
                self._owed = self._declare(site, index, is_restored)
            place, readers = site.share_of_stream()
            site.batches.are_dealt = readers > 1
            if self._owed:
                self._owed -= 1
                continue
            if index % readers == (place + self._passes) % readers:
                picked.append(batch)
            if index % readers == readers - 1 and picked:  # A loader that is saved is then between two rounds.
                yield picked.pop()
        yield from picked
        self._passes, self._owed = self._passes + 1, None if self._owed is None else 0

    def _declare(self, site: Any, index: int, is_restored: bool) -> int:
        """Return how many more batches of the stream the run has read."""
        since_start = site.left_out + site.batches.own_steps
        is_new = site.declare_stream(gather_json(self._stream)[0], is_its_start=site.steps <= since_start)
        _, readers = site.share_of_stream()
        steps = 0 if is_new and readers == 1 else since_start if is_restored else site.steps
        return max(0, steps * readers * self._batches_a_step - index)

    def _checksum(self, batch: Any) -> int:
        is_sequence = isinstance(batch, list | tuple)
        inputs = main_input(batch if is_sequence else [batch], batch if isinstance(batch, Mapping) else {})
        if inputs is None or not inputs.numel():
            return secrets.randbits(61) + 1  # It counts as this site's own.
        return int(checksum(torch.atleast_2d(inputs)[0].flatten()[: self._sample_length])) % 2**62 + 1
