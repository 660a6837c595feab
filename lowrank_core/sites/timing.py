"""The protocol's times, in seconds. They are the same at every site."""

POLL = 0.5
"""Between two heartbeats, and two requests for a quorum."""
HEARTBEAT_TIMEOUT = 3.0
"""After which the lighthouse leaves a silent site out."""
SILENCE = 5.0
"""After which a connection between sites counts as lost. An idle one is pinged five times as often."""
LEASE = 5.0
"""A hub goes on for this long after it asked for the last quorum that it was in."""
VACANCY = 6.0
"""For which there must have been no hub, before a site takes its place. It is longer than the lease."""
FIRST_CONTACT = 60.0
"""For which a new site tries to reach the lighthouse."""
COMPLAINT, GIVING_UP = 30.0, 1800.0
"""For which a site has waited, when it warns and when it stops."""
