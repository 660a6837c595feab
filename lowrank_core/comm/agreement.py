"""How the ranks of a job compare facts, and fail together. For setting up, saving and loading; never for a step.

All of it goes over Gloo and from host memory, whatever the default group's back end is.
"""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lowrank_core.errors import LowRankError

from .collectives import Group, world, world_size
from .peers import Peers
from .rendezvous import connect

_SAME_MODEL = (
    "Every rank needs the same model and the same settings, unless they are stages of a pipeline (docs/fsdp.md)."
)


def all_ranks() -> Peers:
    """The first call connects them, so every rank makes it."""
    return _all_ranks(world())


@functools.cache
def _all_ranks(default_group: Group) -> Peers:
    return Peers() if default_group is None else connect([range(world_size())])


def gather_json(value: Any, among: Sequence[int] = ()) -> list[Any]:
    """Every rank calls this, and gets the values of the ranks `among`, or else of all.

    JSON rather than `all_gather_object`, which would unpickle what peers send.
    """
    values = gather_json_in(all_ranks(), value)
    return [values[rank] for rank in among] or values


def gather_json_in(peers: Peers, value: Any) -> list[Any]:
    text, purpose = json.dumps(value).encode(), "an agreement among ranks, as at a start, a save or a load"
    longest = max(peers.gather_numbers(len(text), purpose))
    mine = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(row.tobytes()) for row in peers.all_gather(mine, purpose).numpy()]


@contextmanager
def on_every_rank() -> Iterator[None]:
    """Run a block that holds no collective; if it fails on any rank, raise on all, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        gather_json(str(error) if isinstance(error, LowRankError) else f"{type(error).__name__}: {error}")
        raise
    for rank, message in enumerate(gather_json(None)):
        if message is not None:
            raise LowRankError(f"On rank {rank}: {message}")


def require_agreement(facts: dict[str, Any], fix: str = _SAME_MODEL, among: Sequence[int] = ()) -> None:
    """Collective. Raises on every rank, naming the first fact on which two ranks differ.

    With `among`, this rank's facts are compared with those of these ranks alone.
    """
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    digests, firsts = zip(*gather_json([digest, min(among, default=0)]))
    if all(each == digests[first] for each, first in zip(digests, firsts)):
        return
    everyone = gather_json(facts)
    for rank, (theirs, first) in enumerate(zip(everyone, firsts)):
        for key in sorted(everyone[first].keys() | theirs.keys()):
            if everyone[first].get(key) != theirs.get(key):
                raise LowRankError(
                    f"Ranks disagree on {key}: rank {first} has {everyone[first].get(key)!r} and rank {rank} has "
                    f"{theirs.get(key)!r}. {fix}"
                )
