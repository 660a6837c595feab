"""Where a site listens, and its secret."""

import os
import socket

from lowrank_core.comm.route import address_towards
from lowrank_core.errors import LowRankError
from lowrank_core.settings import Settings, split_address

SECRET_VARIABLE, SHORTEST_SECRET = "LOWRANK_SECRET", 16


def read_secret() -> bytes:
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
    if len(secret) < SHORTEST_SECRET:
        raise LowRankError(
            f"Sites need a shared secret of at least {SHORTEST_SECRET} characters in the environment variable "
            f"{SECRET_VARIABLE}. Make one with `openssl rand -hex 16`, and give every site the same."
        )
    return secret


def listen(settings: Settings) -> socket.socket:
    """On the first free port of `site_address`; by default on any, of the interface that leads to the lighthouse."""
    assert settings.lighthouse is not None
    if settings.site_address is None:
        host, ports = _interface_towards(settings.lighthouse), range(1)
    else:
        host, ports = split_address(settings.site_address)
    cause = None
    for port in ports:
        try:
            return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            cause = error.strerror
    raise LowRankError(
        f"This site cannot listen on {settings.site_address or host} ({cause}). Set 'site_address' to an address of "
        "rank 0's machine that the other sites can reach, with a range of free ports."
    )


def _interface_towards(address: str) -> str:
    try:
        return address_towards(split_address(address)[0])
    except OSError as error:
        raise LowRankError(f"There is no way to the lighthouse at {address} ({error.strerror}). Check it.") from None
