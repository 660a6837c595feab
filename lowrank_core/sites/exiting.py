"""Keeps obstore's threads from aborting a program that has finished its work.

They hand over an answer by calling into Python. If the interpreter ends during that call, it unwinds the thread
through Rust's frames, which aborts the process. obstore has no way to stop or to join them.
"""

import sys
import time
import traceback
from types import FrameType

LONGEST_WAIT = 5.0


def wait_for_callbacks() -> None:
    """Call it once every request has ended or been cancelled, since no new call begins after that."""
    deadline = time.monotonic() + LONGEST_WAIT
    while any(map(_is_callback, sys._current_frames().values())) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_callback(frame: FrameType) -> bool:
    """Its stack begins where it wakes an event loop or asks for credentials. Python's own threads begin elsewhere."""
    *_, (outermost, _) = traceback.walk_stack(frame)
    return outermost.f_globals.get("__name__", "").partition(".")[0] in ("asyncio", "obstore")
