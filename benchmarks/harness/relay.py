"""Passes frames between two tap devices after a delay, until its input closes: `relay.py TAP TAP MILLISECONDS`.

Not every kernel has netem, and VDE's wirefilter drops frames in a burst, which TCP takes for congestion.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def _open(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
    return tap


def main() -> None:
    first, second, delay = _open(sys.argv[1]), _open(sys.argv[2]), float(sys.argv[3]) / 1000
    other, stdin = {first: second, second: first}, sys.stdin.fileno()
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0, held[0][0] - time.monotonic()) if held else None
        for ready in select.select([first, second, stdin], [], [], timeout)[0]:
            if ready == stdin:
                return
            held.append((time.monotonic() + delay, other[ready], os.read(ready, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    main()
