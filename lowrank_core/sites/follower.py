"""A site that is not the hub: it sends its offers there, and gets the log."""

from .channel import Channel, Header, Pings, Refused, until_one_ends
from .desk import Desk, State
from .log import Entry, Head


async def follow(desk: Desk, channel: Channel) -> None:
    """For as long as the connection lasts. The hub sends what this site has missed: entries, or else the state."""
    desk.log.drop_unreleased()
    await channel.send({"site": desk.site, "head": desk.log.held})
    follower = _Follower(desk, channel)
    await until_one_ends(follower.listen(), follower.tell())


class _Follower:
    def __init__(self, desk: Desk, channel: Channel) -> None:
        self._desk, self._channel = desk, channel
        self._is_on_the_log = False
        """Whether this site's log is known to be the start of the hub's."""

    def _size_of(self, header: Header) -> int:
        if "entry" in header:
            verdict = Entry.read(header["entry"], b"").verdict
            return self._desk.payloads.size(verdict.slot) if verdict.accepted else 0
        return self._desk.payloads.state_bytes if "state" in header else 0

    async def listen(self) -> None:
        desk = self._desk
        while True:
            header, payload = await self._channel.receive(self._size_of)
            if "run" not in header:  # The hub is getting the state ready.
                continue
            if "state" in header:
                desk.adopt(State(Head(*header["state"]), payload))
            elif "entry" in header:
                entry = Entry.read(header["entry"], payload)
                if entry.head.entries != desk.log.held.entries + 1:
                    raise Refused("an entry out of order")
                desk.log.append(entry)
                desk.trim(desk.landed)
            self._is_on_the_log, desk.run, desk.clock = True, float(header["run"]), int(header["clock"])
            desk.release(int(header["released"]))
            desk.is_level = bool(header.get("is_level"))
            desk.notify()

    async def tell(self) -> None:
        desk, pings, sent = self._desk, Pings(), set[str]()
        while True:
            held = desk.log.held.entries if self._is_on_the_log else -1
            status = {"held": held, "released": desk.log.released, "is_finishing": desk.is_finishing}
            unsent = [offer for key, offer in desk.offers.items() if key not in sent and self._is_on_the_log]
            if unsent:
                sent = sent & desk.offers.keys() | {unsent[0].id}
                await self._channel.send(status | {"offer": unsent[0].header}, unsent[0].payload)
            elif pings.is_due(status):
                await self._channel.send(status)
            else:
                await desk.change()
