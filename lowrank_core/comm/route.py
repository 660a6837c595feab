"""Finds the address of this machine from which another one is reached."""

import socket


def address_towards(host: str) -> str:
    """Ask the kernel for its route to `host`. Nothing is sent. Raises `OSError` if there is none."""
    failure = OSError(f"{host} has no address")
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError as error:
            failure = error
    raise failure
