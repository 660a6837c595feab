"""What rank 0 learns from its network side, as the same orders for all ranks of the site."""

import time
from typing import NamedTuple

from .channel import Header, Payload
from .member import Member


class Order(NamedTuple):
    kind: str
    """`adopt` a state, `give` one, `land` an entry, or `none`."""
    header: Header
    run: float | None
    clock: int
    is_level: bool
    sent: dict[str, int]
    """Since the last order."""
    failure: str | None
    waiting_for: str


async def next_order(member: Member, seconds: float) -> tuple[Order, Payload, list[str]]:
    """With its payload, and notes for the user. If there is nothing to do, it first waits for this long."""
    desk, deadline = member.desk, time.monotonic() + seconds
    was_level = desk.is_level

    def is_idle() -> bool:
        has_work = (
            desk.state_to_adopt or desk.landed < desk.log.released or (desk.state_is_wanted and not desk.state_to_give)
        )
        return not has_work and member.failure is None and desk.is_level == was_level

    while is_idle() and (left := deadline - time.monotonic()) > 0:
        await desk.change(left)
    kind, header = "none", Header()
    payload: Payload = b""
    if state := desk.state_to_adopt:
        kind, header, payload, desk.state_to_adopt = "adopt", {"head": state.head}, state.payload, None
    elif desk.landed < desk.log.released:
        desk.landed += 1
        entry = desk.log.entry(desk.landed)
        kind, header, payload = "land", entry.header, entry.payload
    elif desk.state_is_wanted and not desk.state_to_give:
        kind = "give"
    sent, desk.sent = desk.sent, dict.fromkeys(desk.sent, 0)
    notes, desk.notes = desk.notes, []
    return (
        Order(kind, header, desk.run, desk.clock, desk.is_level, sent, member.failure, member.waiting_for),
        payload,
        notes,
    )
