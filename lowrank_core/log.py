"""The `lowrank` logger, and the ranges that name a step's phases in a profile."""

import logging
import sys
from contextlib import AbstractContextManager
from typing import Any

from torch.profiler import record_function


class _StandardError(logging.Handler):
    """It looks `sys.stderr` up for each message, because launchers and progress bars replace that."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("lowrank")
if not logger.handlers:  # A script may have set the logger up before it imported lowrank.
    logger.addHandler(_StandardError())
    logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


def phase(name: str) -> AbstractContextManager[Any]:
    """Mark a block as `lowrank::NAME` for torch's profiler. docs/internals/method.md lists the names."""
    return record_function(f"lowrank::{name}")
