"""How the ranks of a job compare facts, and fail together. For setting up, saving and loading; never for a step."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lowrank_core.errors import LowRankError

from .collectives import Group, all_gather, collective_device, world

_SAME_MODEL = "Every rank needs the same model and the same settings; pipeline parallelism is not supported."


def gather_json(value: Any) -> list[Any]:
    """Every rank's value. JSON rather than `all_gather_object`, which would unpickle what peers send."""
    return gather_json_in(world(), value)


def gather_json_in(group: Group, value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    if group is None:
        return [json.loads(text)]
    device = collective_device()
    longest = int(all_gather(torch.tensor([len(text)], device=device), group).max())
    mine = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8).to(device)
    return [json.loads(row.tobytes()) for row in all_gather(mine, group).cpu().numpy()]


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


def require_agreement(facts: dict[str, Any], fix: str = _SAME_MODEL) -> None:
    """Collective. Raises on every rank, naming the first fact on which two ranks differ."""
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    if len(set(gather_json(digest))) == 1:
        return
    everyone = gather_json(facts)
    for rank, theirs in enumerate(everyone):
        for key in sorted(everyone[0].keys() | theirs.keys()):
            if everyone[0].get(key) != theirs.get(key):
                raise LowRankError(
                    f"Ranks disagree on {key}: rank 0 has {everyone[0].get(key)!r} and rank {rank} has "
                    f"{theirs.get(key)!r}. {fix}"
                )
