"""Work that goes on beside the backward pass: on a stream of its own, and over Gloo on threads too."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from lowrank_core.devices import make_current, record_event, stream_api


class Background:
    """Submitting never waits for another rank. With at most one thread, jobs run in the order of their submission."""

    def __init__(self, device: torch.device, threads: int) -> None:
        """With no threads, a job runs at once, which for NCCL means that it is queued on the stream."""
        self._device, self._streams = device, stream_api(device)
        self._stream = self._streams.Stream(device)
        self._threads = ThreadPoolExecutor(threads, "lowrank", make_current, (device,)) if threads else None
        self._producers: set[Any] = set()
        self._unfinished: list[Future[Any]] = []
        self._failure: BaseException | None = None

    def follow_current_stream(self) -> None:
        """The next job will see all that has been queued on this stream by then."""
        self._producers.add(self._streams.current_stream(self._device))

    def submit(self, job: Callable[[], None]) -> "Future[Any]":
        self.follow_current_stream()
        inputs_ready = [record_event(stream, self._device) for stream in self._producers]
        self._producers.clear()
        future: Future[Any] = Future()
        if self._threads is None:
            future.set_result(self._run(job, inputs_ready))
        else:
            future = self._threads.submit(self._run, job, inputs_ready)
            self._unfinished = [*(each for each in self._unfinished if not each.done()), future]
        return future

    def wait_for(self, future: "Future[Any]") -> None:
        """As `wait`, but only for what `submit` gave for one job."""
        finished = future.result()
        if self._failure is not None:
            raise self._failure
        self._streams.current_stream(self._device).wait_event(finished)

    def wait(self) -> None:
        """What the caller does from here on comes after all jobs. Raises what a job raised."""
        while self._unfinished:
            self._unfinished.pop().result()
        if self._failure is not None:
            raise self._failure
        self._streams.current_stream(self._device).wait_stream(self._stream)

    def _run(self, job: Callable[[], None], inputs_ready: list[Any]) -> Any:
        """Returns an event that follows the job."""
        if self._failure is not None:  # This job's collectives would meet those of the job that failed.
            return None
        try:
            with self._streams.stream(self._stream):
                for event in inputs_ready:
                    self._wait_for_input(event)
                job()
                return self._stream.record_event()
        except BaseException as error:
            self._failure = self._failure or error
            if self._threads is None:
                raise
            return None

    def _wait_for_input(self, event: Any) -> None:
        """A thread waits by itself, so that the stream stays free for the jobs of the other threads."""
        if self._threads is None:
            self._stream.wait_event(event)
        else:
            event.synchronize()
