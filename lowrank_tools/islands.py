"""Which machines share a fast link, judged by the links between neighbours in the order of their ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

SLOWER, FARTHER = 3, 10
"""A link parts islands only if the best has this many times its rate, or it has this many times the round trip."""
NEAR_SECONDS = 2e-3
"""A shorter round trip never parts islands."""


class Link(NamedTuple):
    round_trip_seconds: float
    bytes_a_second: float


def find_islands(machines: Sequence[int], links: Sequence[Link]) -> list[int]:
    """Return the ranks of each island. `machines` has each machine's, and `links[k]` joins the machines k and k + 1.

    If all links are alike, nothing tells whether they are fast, and each machine is an island.
    """
    trips, rates = zip(*links)
    least_rate = min(max(rates) / SLOWER, math.sqrt(min(rates) * max(rates)))  # Measured rates of fast links scatter.
    longest_trip = max(FARTHER * min(trips), NEAR_SECONDS)
    are_slow = [rate < least_rate or trip > longest_trip for trip, rate in links]
    islands = [machines[0]]
    for ranks, is_slow in zip(machines[1:], are_slow):
        if is_slow or not any(are_slow):
            islands.append(0)
        islands[-1] += ranks
    return islands


def advice(machines: Sequence[int], islands: Sequence[int]) -> str:
    node_size = math.gcd(*islands)
    if islands == machines:
        setting = "leave node_size out" if len(set(machines)) == 1 else f"set node_size to {node_size}"
        return f"No link between machines is much faster than the others. Unless some share InfiniBand, {setting}."
    found = f"The machines form {len(islands)} islands of {' + '.join(map(str, islands))} ranks."
    if len(set(islands)) == 1:
        return f"{found} Set node_size to {node_size}."
    return f"{found} Nodes have one size, so set node_size to {node_size}, or make each island a site."
