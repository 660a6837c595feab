"""Lets the ranks of a site wait together for what each does in the background.

Whatever waits is a generator, which yields while there is nothing to do. Its caller sleeps, and then asks again. So no
rank is ever long in a collective, where a framework's timeout would count.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from lowrank_core.errors import LostPeer, LowRankError
from lowrank_core.log import logger

from .pace import Pace
from .store import Missing, Store

T = TypeVar("T")
Waits = Generator[None, None, T]


class Ranks:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, store: Store, pace: Pace, gather: Callable[[Any], list[Any]], rank: int
    ) -> None:
        self._loop, self.store, self.pace, self._gather, self.is_first = loop, store, pace, gather, rank == 0
        self._jobs: list[Future[Any]] = []

    def say(self, message: str) -> None:
        if self.is_first:
            logger.info("%s", message)

    def start(self, job: Coroutine[Any, Any, T]) -> "Future[T]":
        self._jobs.append(future := asyncio.run_coroutine_threadsafe(job, self._loop))
        return future

    def gather(self, value: Any, failure: BaseException | None = None) -> list[Any]:
        """Return every rank's value. If any rank's job has failed, all raise."""
        ended = [job for job in self._jobs if job.done()]
        self._jobs = [job for job in self._jobs if job not in ended]
        failures = [failure, *(job.exception() for job in ended if not job.cancelled())]
        own = next((each for each in failures if each is not None and not isinstance(each, Missing)), None)
        everyones = self._gather([value, own and [isinstance(own, LostPeer), str(own) or repr(own)]])
        if own is not None:
            raise own
        for is_lost, message in (failed for _, failed in everyones if failed):
            raise (LostPeer if is_lost else LowRankError)(message)
        return [value for value, _ in everyones]

    def run(self, job: Coroutine[Any, Any, T], purpose: str) -> Waits[T]:
        """Return the result of this rank's job, once all ranks' have ended."""
        self.pace.note(purpose)
        future = self.start(job)
        while not all(self.gather(future.done())):
            yield
        for key in filter(None, self.gather(isinstance(future.exception(), Missing) and str(future.exception()))):
            raise Missing(key)
        return future.result()

    def run_on_first(self, job: Callable[[], Coroutine[Any, Any, T]], purpose: str) -> Waits[T]:
        """Return the first rank's result on all ranks. It must be of JSON's types."""
        result = yield from self.run(job() if self.is_first else asyncio.sleep(0), purpose)
        return self.gather(result)[0]
