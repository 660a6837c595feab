"""Founds a run, or finds out whether and from where this site may join one. Everything is collective in the site."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec

from lowrank_core.errors import LowRankError

from . import identity, snapshots
from .identity import Run
from .ranks import Ranks, Waits
from .records import Commit, commit_key, digest, read_commit
from .replica import Replica


def find_run(ranks: Ranks, own: Run, site: str, replica: Replica, buffers: tuple[str, bytes], step: int) -> Waits[Run]:
    """Return the store's run. If there is none, the founder makes `own` that, at this step, and the others wait."""
    store = ranks.store
    yield from ranks.run_on_first(store.check, "the store")
    run = yield from ranks.run(identity.read_run(store), "the store")
    store.is_proven = True
    if not ranks.gather(run is not None)[0]:
        yield from _found(ranks, own, replica, buffers, step) if own.founder == site else _wait(ranks, own.founder)
    run = yield from ranks.run(identity.read_run(store), "the store")
    if not all(ranks.gather(run is not None)) or run is None:
        raise LowRankError(f"Some ranks of this site see no run in {store.name}. Name a store that all machines share.")
    identity.require_to_belong(own, run, store.name)
    return run


def find_commit(ranks: Ranks, place: Mapping[str, Any]) -> Waits[Commit]:
    """Return the commit that a checkpoint of this run names, or else the first."""
    number = place.get("commit", 0)
    stored = yield from ranks.run(ranks.store.read(commit_key(number)), "the store")
    if stored is None or place.get("digest") not in (None, digest(stored)):
        raise LowRankError(
            f"{ranks.store.name} lacks commit {number} as this site knows it, so it has lost a part of the run. Found "
            "a run in another store, from the newest checkpoint."
        )
    return read_commit(stored)


def _found(ranks: Ranks, run: Run, replica: Replica, buffers: tuple[str, bytes], step: int) -> Waits[None]:
    """The object `run` comes last, so a run exists only once it is whole."""
    store, source = ranks.store, f"its checkpoint of the run {run.origin}" if run.origin else "its own weights"
    ranks.say(f"The site {run.founder!r} founds the run {run.id} in {store.name}, from {source}.")
    store.prefix = f"{run.id}/"
    for part in range(replica.parts):
        upload = snapshots.write_chunks(store, part, 0, replica.read_snapshot(part))
        yield from ranks.run(upload, f"the upload of the first weights, part {part + 1} of {replica.parts}")

    async def complete() -> None:
        await asyncio.gather(*(store.write(snapshots.snapshot_key(part, 0), b"") for part in range(replica.parts)))
        await store.write(*buffers)
        await store.write(commit_key(0), msgspec.json.encode(Commit(0, run.id, step, buffers[0])))
        store.prefix = ""
        await store.create("run", msgspec.json.encode(run))

    yield from ranks.run_on_first(complete, "the store")


def _wait(ranks: Ranks, founder: str) -> Waits[None]:
    if not founder:
        raise LowRankError(
            f"{ranks.store.name} holds no run. To begin one, set 'founder' at every site to the name of the site whose "
            "weights it is to begin from."
        )

    async def watch() -> None:
        while not await ranks.store.has("run"):
            await ranks.pace.pause()

    ranks.say(f"This site waits for {founder!r} to found the run in {ranks.store.name}.")
    yield from ranks.run_on_first(watch, f"the founder {founder!r}")
