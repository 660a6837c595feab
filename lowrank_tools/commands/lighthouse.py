"""`lowrank lighthouse`."""

import argparse
import signal
import time
from contextlib import suppress

from lowrank_core import LowRankError
from lowrank_core.settings import split_address
from lowrank_core.sites import lighthouse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bind", required=True, metavar="HOST:PORT", help="the only address that it listens on")


def run(args: argparse.Namespace) -> None:
    try:
        _, (port,) = split_address(args.bind)
    except ValueError:
        port = 0
    if not port:
        raise LowRankError(f"--bind is {args.bind!r}. It must be a host and a port, such as 10.0.0.1:29510.")
    try:
        server = lighthouse.serve(args.bind)
    except RuntimeError as error:
        raise LowRankError(f"Cannot listen on {args.bind} ({error}). Name a free port of this machine.") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        print(f"The lighthouse is at {args.bind}.", flush=True)
        while True:
            time.sleep(1)
    server.shutdown()
