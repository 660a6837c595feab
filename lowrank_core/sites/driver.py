"""Runs the protocol in real time: requests on a thread of their own, and waits on the training thread."""

import asyncio
import threading
import time
import weakref

from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import world_rank
from lowrank_core.comm.stopwatch import Stopwatch

from .exiting import wait_for_callbacks
from .pace import Pace
from .ranks import Ranks, T, Waits
from .store import Store

FIRST_COMPLAINT = 30.0
"""A site says what it waits for after this many seconds, and again whenever the wait has doubled."""
LONGEST_SLEEP, SECONDS_TO_STOP = 0.25, 5.0


class Driver:
    def __init__(self, store: Store, timeout: float | None, stopwatch: Stopwatch) -> None:
        loop, self._stopwatch = asyncio.new_event_loop(), stopwatch
        thread = threading.Thread(target=_serve, args=(loop,), name="lowrank-store", daemon=True)
        thread.start()
        self.stop = weakref.finalize(self, _stop, loop, thread)
        """It also runs when the program ends, since a request that outlived the interpreter would crash it."""
        self.ranks = Ranks(loop, store, Pace(store, time.monotonic, timeout), gather_json, world_rank())

    def wait(self, waits: Waits[T]) -> T:
        began, complaints, pace, store = time.monotonic(), 0, self.ranks.pace, self.ranks.store
        while True:
            try:
                next(waits)
            except StopIteration as end:
                pace.note("")
                return end.value
            with self._stopwatch.running():
                time.sleep(min(pace.poll_seconds(), LONGEST_SLEEP))
            if (waited := time.monotonic() - began) > FIRST_COMPLAINT * 2**complaints:
                complaints, cause = complaints + 1, store.trouble and f" The store: {store.trouble}."
                self.ranks.say(f"This site has been waiting for {waited:.0f} s, now for {pace.waiting_for}.{cause}")


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def cancel_all() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        loop.stop()

    asyncio.run_coroutine_threadsafe(cancel_all(), loop)
    if thread is not threading.current_thread():
        thread.join(SECONDS_TO_STOP)
        wait_for_callbacks()  # At exit, the store's own wait may have come before these requests were cancelled.
