"""A site's network side. It runs on rank 0, on an event loop in a thread, whatever training is doing."""

import asyncio
import atexit
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from lowrank_core.errors import LowRankError
from lowrank_core.settings import Settings

from . import addresses, election, lighthouse, timing
from .channel import FAILURES, Channel, Listener, Refused, Stream, dial
from .desk import Desk
from .election import Card
from .follower import follow
from .hub import Hub
from .lighthouse import Quorum, Visitor
from .log import Head
from .payloads import Payloads

Result = TypeVar("Result")


class Member:
    def __init__(
        self, settings: Settings, facts: dict[str, Any], run: float | None, head: Head, payloads: Payloads
    ) -> None:
        assert settings.lighthouse is not None and settings.site is not None
        self._settings, self._facts, self._name, self._secret = settings, facts, settings.site, addresses.read_secret()
        self._socket = addresses.listen(settings)
        self._address = list(self._socket.getsockname()[:2])
        self.desk = Desk(f"{settings.site}/{secrets.token_hex(4)}", run, head, payloads)
        self.failure: str | None = None
        """Why this site cannot go on."""
        self.waiting_for = f"the lighthouse at {settings.lighthouse}"
        self.hub: Hub | None = None
        self._role: asyncio.Task[None] | None = None
        self._term, self._followed = 0, ""
        self._is_cut_off = self._has_seen_a_run = self._has_joined = self._has_had_a_quorum = False
        self._started_at = time.monotonic()
        self._vacant_since: float | None = None
        self._namesake_since: float | None = None

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lowrank-site", daemon=True)
        self._thread.start()
        self._server = self.wait_for(
            asyncio.start_server(Listener(self._secret, self._serve, self._note), sock=self._socket)
        )
        self._client = lighthouse.Client(
            settings.lighthouse,
            self._secret,
            self.desk.site,
            lambda: self.call(self._card),
            lambda quorum: self.call(lambda: self._hear(quorum)),
        )
        atexit.register(self.close)

    def wait_for(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def call(self, function: Callable[[], Result]) -> Result:
        """On the event loop, from another thread."""

        async def called() -> Result:
            result = function()
            self.desk.notify()
            return result

        return self.wait_for(called())

    def close(self) -> None:
        atexit.unregister(self.close)
        self._client.stop()
        self.wait_for(self._leave())
        self._client.join()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _leave(self) -> None:
        deadline = time.monotonic() + timing.SILENCE
        while self.hub and not self.hub.has_told_all and time.monotonic() < deadline:
            await self.desk.change()
        self.failure = "This site has left the run."
        self._server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        self._end_role()
        if others:
            await asyncio.wait(others, timeout=timing.POLL)

    def _card(self) -> Card:
        desk = self.desk
        progress = desk.run, desk.log.held.entries, desk.log.released, self._term
        may_lead = self.failure is None and (desk.run is not None or not self._has_seen_a_run)
        return Card(
            desk.site, self._name, self._address, self._facts, *progress, bool(self.hub), self._is_cut_off, may_lead
        )

    def _hear(self, quorum: Quorum | None) -> None:
        if self.failure is not None:
            return
        try:
            if quorum is None:
                self._miss_the_lighthouse()
            else:
                self._take_in(quorum)
        except LowRankError as error:
            self.failure = str(error)
            self._end_role()

    def _miss_the_lighthouse(self) -> None:
        self._vacant_since, self.waiting_for = None, f"the lighthouse at {self._settings.lighthouse}"
        if not self._has_had_a_quorum and time.monotonic() - self._started_at > timing.FIRST_CONTACT:
            raise LowRankError(
                f"No lighthouse answers at {self._settings.lighthouse}. Start one with `lowrank lighthouse --bind "
                "HOST:PORT`, and let this site's rank 0 reach that port."
            )

    def _take_in(self, quorum: Quorum) -> None:
        desk, self._has_had_a_quorum = self.desk, True
        cards = [each.card for each in quorum.visitors if each.card and each.card.facts == self._facts]
        self._has_seen_a_run |= any(card.run is not None for card in cards)
        self._has_joined |= desk.is_level
        hub = election.sitting_hub([*(card for card in cards if card.id != desk.site), self._card()])
        if not self._has_joined and self._must_wait_for_a_namesake(cards, quorum.asked_at):
            return
        if hub is None:
            self._fill_the_vacancy(cards, quorum)
            return
        self._vacant_since = None
        if successor := election.usurper(hub, cards):
            self._end_role()
            if successor.id == desk.site:
                self._lead([card for card in cards if card.is_cut_off], hub.term + 1, quorum.asked_at)
        elif hub.id != desk.site:
            self._follow(hub)
        elif any(card.released > desk.log.held.entries for card in cards):
            self._end_role()  # A site with a newer checkpoint has come.
        elif self.hub:
            self.waiting_for = "the other sites"
            self.hub.confirm(cards, quorum.asked_at, self._term)

    def _must_wait_for_a_namesake(self, cards: Sequence[Card], now: float) -> bool:
        """This site's last start may still be in a quorum for a moment."""
        mine = next(card for card in cards if card.id == self.desk.site)
        if not any(card.name == self._name and card.seniority > mine.seniority for card in cards):
            self._namesake_since = None
            return False
        self._namesake_since = self._namesake_since or now
        if now - self._namesake_since > timing.VACANCY:
            raise LowRankError(f"Another site is called {self._name!r} already. Give each its own name in 'site'.")
        return True

    def _fill_the_vacancy(self, cards: Sequence[Card], quorum: Quorum) -> None:
        self._end_role()
        self._vacant_since = self._vacant_since or time.monotonic()
        is_time = quorum.asked_at - self._vacant_since >= timing.VACANCY
        if not self._has_joined and (is_time or any(each.is_hub for each in quorum.visitors)):
            self._require_own_kind(quorum.visitors)
        successor = election.successor(cards)
        self.waiting_for = "a new hub" if successor else "a site that has the run's weights, or a checkpoint of them"
        if is_time and successor and successor.id == self.desk.site:
            self._lead(cards, 1 + max(card.term for card in cards), quorum.asked_at)

    def _require_own_kind(self, visitors: Sequence[Visitor]) -> None:
        kind = election.prevailing_kind([(each.id, each.kind, each.is_hub) for each in visitors])
        other = next(each for each in visitors if each.kind == kind)
        if other.card is None:
            raise LowRankError(
                f"The site {other.id.rpartition('/')[0][:80]!r} at this lighthouse has another LOWRANK_SECRET. Give "
                "all sites of a run the same, and each run a lighthouse of its own."
            )
        for name, value in self._facts.items():
            if other.card.facts.get(name) != value:
                raise LowRankError(
                    f"The site {self._name!r} cannot join: {name} is {value!r} here, and "
                    f"{other.card.facts.get(name)!r} at {other.card.name!r}. Sites need the same model and settings."
                )

    def _lead(self, cards: Sequence[Card], term: int, confirmed_at: float) -> None:
        self._term, self._is_cut_off = term, False
        self.hub = Hub(self.desk, self._settings.site_timeout, cards, confirmed_at)
        self.desk.run = self.desk.run or time.time()
        self._begin_role(self.hub.run())

    def _follow(self, hub: Card) -> None:
        desk = self.desk
        if (hub.id, hub.term) != (self._followed, self._term):
            self._end_role()
            self._followed, self._term, self._is_cut_off = hub.id, hub.term, False
        if self._role is not None and not self._role.done():
            return
        self.waiting_for = f"the site {hub.name!r} at {hub.address[0]}, port {hub.address[1]}"
        if desk.log.released > hub.held and (desk.run != hub.run or not self._has_joined):
            return  # The hub will see this site's card, and step down.
        if desk.run is not None and hub.run is not None and desk.run < hub.run:
            raise LowRankError(
                f"The site {self._name!r} has the state of another run than {hub.name!r}, which began later and has "
                "got further. Nothing was changed. To join that run, start this site with no checkpoint; to go on with "
                "this one, stop the other sites first."
            )
        self._begin_role(self._stay_connected(hub))

    async def _stay_connected(self, hub: Card) -> None:
        channel = None
        try:
            host, port = hub.address
            channel = Channel(await dial(host, port, self._secret, self._settings.site_streams), self.desk.count_sent)
            self._is_cut_off = False
            await follow(self.desk, channel)
        except FAILURES as error:
            self._is_cut_off = channel is None or isinstance(error, asyncio.TimeoutError)
            self._note(error)
        finally:
            self.desk.is_level = False
            if channel is not None:
                channel.close()

    async def _serve(self, streams: list[Stream]) -> None:
        channel = Channel(streams, self.desk.count_sent)
        try:
            if self.hub is not None:
                await self.hub.serve(channel)
        except FAILURES as error:
            self._note(error)
        finally:
            channel.close()

    def _note(self, error: Exception) -> None:
        if isinstance(error, Refused) and (note := f"This site refused {error}, and goes on.") not in self.desk.notes:
            self.desk.notes = [*self.desk.notes[-9:], note]

    def _begin_role(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._role = self._loop.create_task(coroutine)
        self._role.add_done_callback(self._role_ended)

    def _role_ended(self, role: "asyncio.Task[None]") -> None:
        with suppress(asyncio.CancelledError):
            if error := role.exception():
                self.failure = f"This site's link has failed: {error!r}"

    def _end_role(self) -> None:
        if self._role is not None:
            self._role.cancel()
        self._role, self.hub, self.desk.is_level = None, None, False
