"""The package's error, and the ways to raise it on every rank at once."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lowrank_core.comm.collectives import gather_json


class LowRankError(ValueError):
    """A setting, model, layout or file that lowrank cannot use. The message names the cause and the fix."""


@contextmanager
def on_every_rank() -> Iterator[None]:
    """Run a block that holds no collective; if it fails on any rank, raise on all, so that none is left waiting."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    known = isinstance(failure, LowRankError)
    messages = gather_json(failure and (str(failure) if known else f"{type(failure).__name__}: {failure}"))
    if failure is not None:
        raise failure
    for rank, message in enumerate(messages):
        if message is not None:
            raise LowRankError(f"On rank {rank}: {message}")


_SAME_MODEL = "Every rank needs the same model and the same settings; pipeline parallelism is not supported."


def require_agreement(facts: dict[str, Any], fix: str = _SAME_MODEL) -> None:
    """Collective. Raises on every rank, naming the first fact on which two ranks differ."""
    if len(set(gather_json(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()))) == 1:
        return
    everyone = gather_json(facts)
    for rank, theirs in enumerate(everyone):
        for key in sorted(everyone[0].keys() | theirs.keys()):
            if everyone[0].get(key) != theirs.get(key):
                raise LowRankError(
                    f"Ranks disagree on {key}: rank 0 has {everyone[0].get(key)!r} and rank {rank} has "
                    f"{theirs.get(key)!r}. {fix}"
                )
