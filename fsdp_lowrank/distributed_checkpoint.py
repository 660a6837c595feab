"""Loading through `torch.distributed.checkpoint`, which reads only the keys that the state to load into already has.

lowrank's keys name the ranks that saved them. So they are left out of the load, and a view of the checkpoint takes
their place, from which the optimizer reads what its layout needs.
"""

import copy
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, ReadItem, StorageReader, TensorStorageMetadata

from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.storage.migrations import version_1
from lowrank_core.storage.state_dicts import INDEX, KEY, NONE_YET

from . import _torch

_PIECE = rf"rank\d+of\d+|{NONE_YET}"
_ASKED = re.compile(rf"(?P<home>state\..+)\.{KEY}\.(?:{_PIECE})(?:\..+)?")
_STORED = re.compile(rf"(?P<place>.*\.{KEY})\.(?P<piece>rank\d+of\d+)\.(?P<entry>.+)")


def redirect() -> None:
    if LIBRARY_PATCHES.is_first("distributed checkpoints"):
        _torch.around_distributed_load(_load, LIBRARY_PATCHES)


class _Request(NamedTuple):
    """A place in the state to load into, where an optimizer of lowrank's expects its pieces."""

    holder: MutableMapping[str, Any]
    key: str
    optimizer_state: MutableMapping[str, Any]
    root: str
    """The path of `optimizer_state`, with a last dot."""


def _load(
    stock: Callable[..., None], state_dict: dict[str, Any], storage_reader: StorageReader, *args: Any, **kwargs: Any
) -> None:
    requests = list(_take_requests(state_dict, ""))
    if not requests:
        return stock(state_dict, storage_reader, *args, **kwargs)
    metadata = storage_reader.read_metadata()
    unsaved = [each for request in requests for each in _take_unsaved(request, metadata)]
    stock(state_dict, storage_reader, *args, **kwargs)
    for holder, key, value in unsaved:
        holder[key] = value
    checkpoint, seen = _Checkpoint(copy.copy(storage_reader), metadata), Counter[str]()
    for holder, key, _, root in requests:
        homes = (f"{root}state.", f"{root}param_groups.")
        places = [place for place in checkpoint.entries if place.startswith(homes)]
        places = [root + key] if root + key in places else places  # Each stage of a pipeline has a place of its own.
        holder[key] = StoredPieces(checkpoint, places[min(seen[root], len(places) - 1)]) if places else {}
        seen[root] += 1


def _take_requests(node: Any, root: str) -> Iterator[_Request]:
    """Takes lowrank's keys out, from an optimizer's state dict as it is or flattened."""
    if isinstance(node, MutableMapping):
        if isinstance(node.get("state"), Mapping) and isinstance(node.get("param_groups"), list):
            for state in filter(_asks, node["state"].values()):
                del state[KEY]
                yield _Request(state, KEY, node, root)
            for group in filter(_asks, node["param_groups"]):
                del group[KEY]
                yield _Request(group, KEY, node, root)
        for home in dict.fromkeys(match["home"] for key in node if (match := _ASKED.fullmatch(str(key)))):
            for key in [key for key in node if str(key).startswith(f"{home}.{KEY}.")]:
                del node[key]
            yield _Request(node, f"{home}.{KEY}", node, root)
    children = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield from _take_requests(child, f"{root}{key}.")


def _take_unsaved(request: _Request, metadata: Metadata) -> Iterator[tuple[Any, str, Any]]:
    """What the checkpoint lacks keeps its value: options such as `amsgrad`, and moments that are only in the pieces."""
    state, root = request.optimizer_state, request.root
    keys = [(state, key, root + key) for key in state if key.startswith(("param_groups.", "state."))]
    for name, entries in state.get("state", {}).items():
        keys += [(entries, key, f"{root}state.{name}.{key}") for key in entries]
    for index, group in enumerate(state.get("param_groups", [])):
        keys += [(group, key, f"{root}param_groups.{index}.{key}") for key in group if key != "params"]
    for holder, key, path in keys:
        if key in holder and path not in metadata.state_dict_metadata and not path.endswith(".lr"):
            yield holder, key, holder.pop(key)


def _asks(holder: Any) -> bool:
    pieces = holder.get(KEY) if isinstance(holder, Mapping) else None
    return isinstance(pieces, Mapping) and any(re.fullmatch(_PIECE, str(key)) for key in pieces)


class _TensorsAndPlainValues(DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


class _Checkpoint:
    def __init__(self, reader: StorageReader, metadata: Metadata) -> None:
        """`reader` has just been used for a load."""
        self._reader, self._metadata = reader, metadata
        self.stored: dict[str, Any] = self._metadata.state_dict_metadata
        self.entries: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        """The keys that lowrank saved, by their place and their piece."""
        for match in filter(None, map(_STORED.fullmatch, self.stored)):
            self.entries[match["place"]][match["piece"]].append(match["entry"])

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        """With no collective."""
        values = {key: _room_for(self.stored[key]) for key in keys}
        planner = _TensorsAndPlainValues(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(values, self._metadata)
        self._reader.read_data(self._reader.prepare_local_plan(planner.create_local_plan()), planner).wait()
        return values


def _room_for(stored: Any) -> Tensor | None:
    is_tensor = isinstance(stored, TensorStorageMetadata)
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu") if is_tensor else None


class _StoredTensor:
    """Flat. It is read when it is sliced."""

    def __init__(self, checkpoint: _Checkpoint, key: str) -> None:
        self._checkpoint, self._key = checkpoint, key

    def __len__(self) -> int:
        return self._checkpoint.stored[self._key].size.numel()

    def __getitem__(self, part: slice) -> Tensor:
        return self._checkpoint.read([self._key])[self._key][part]


class StoredPieces(Mapping[str, Any]):
    """The pieces of all ranks that saved an optimizer."""

    def __init__(self, checkpoint: _Checkpoint, place: str) -> None:
        self._checkpoint, self._place, self._entries = checkpoint, place, dict(checkpoint.entries[place])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, piece: object) -> bool:
        return piece in self._entries

    def __deepcopy__(self, memo: Any) -> "StoredPieces":
        return self

    def __getitem__(self, piece: str) -> dict[str, Any]:
        prefix, entries = f"{self._place}.{piece}.", self._entries[piece]
        if INDEX in entries:
            return {entry: _StoredTensor(self._checkpoint, prefix + entry) for entry in entries}

        def read(wanted: Iterable[str]) -> dict[str, Any]:
            values = self._checkpoint.read(prefix + entry for entry in wanted)
            return {key.removeprefix(prefix): value for key, value in values.items()}

        return version_1.unflatten(entries, read, lambda entry: _StoredTensor(self._checkpoint, prefix + entry))

    def read(self, piece: str) -> dict[str, Any]:
        """A piece in memory, to be saved again."""
        return _in_memory(self[piece])


def _in_memory(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_memory(each) for key, each in value.items()}
    return value[:] if isinstance(value, _StoredTensor) else value
