"""Runs commands against the clock, and leaves none of their processes behind."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

from .tables import DOCS

GRACE_SECONDS = 5
"""For which a command that is told to stop may clean up. pytest then prints what has passed."""


class Command(NamedTuple):
    words: Sequence[str]
    environment: Mapping[str, str] = {}


def run_until(
    deadline: float, commands: Sequence[Command], output: IO[str] | None = None, stop: threading.Event | None = None
) -> int | None:
    """Run all at once, from the checkout. Return the first status that is not 0, or 0; or None if time ran out.

    `deadline` is by `time.monotonic`. Setting `stop` ends the time at once.
    """
    processes = [
        subprocess.Popen(
            words, cwd=DOCS.parent, env={**os.environ, **own}, stdout=output, stderr=output, start_new_session=True
        )
        for words, own in commands
    ]
    try:
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            if time.monotonic() > deadline or (stop is not None and stop.is_set()):
                return None
            time.sleep(0.1)
        return next(filter(None, statuses), 0)
    finally:
        _stop(processes)


def capture_until(
    deadline: float, commands: Sequence[Command], stop: threading.Event | None = None
) -> tuple[int | None, str]:
    """As `run_until`, with what the commands have printed. That is shown too, unless they succeeded."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        status = run_until(deadline, commands, output, stop)
        output.seek(0)
        printed = output.read()
    if status != 0:
        print(printed, flush=True)
    return status, printed


def capture_each_until(deadline: float, commands: Sequence[Command]) -> list[tuple[int | None, str]]:
    """Run them side by side, each to its own end. Ctrl-C reaches only this thread, which passes it on."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            return list(pool.map(lambda command: capture_until(deadline, [command], stop), commands))
        finally:
            stop.set()


def _stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    give_up_at = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.send_signal(signal.SIGINT)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, give_up_at - time.monotonic()))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
