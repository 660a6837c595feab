"""torchft's lighthouse, which says who is there. It is not trusted: cards are signed, and it never sees weights."""

import hmac
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple

from lowrank_core.errors import LowRankError

from . import timing
from .election import Card

TICK_MS = 20


def coordination() -> ModuleType:
    os.environ.setdefault("RUST_LOG", "error")  # Or else torchft writes several lines for each quorum.
    try:
        from torchft import coordination
    except ImportError as error:
        raise LowRankError(
            "A lighthouse needs lowrank's `sites` extra: torchft, and the release of OpenTelemetry that suits it. In "
            f'the checkout, run pip install ".[sites]". ({error})'
        ) from None
    return coordination


def serve(bind: str) -> Any:
    """It runs until its `shutdown`."""
    patience = int(1000 * timing.HEARTBEAT_TIMEOUT)
    return coordination().LighthouseServer(
        bind=bind, min_replicas=1, join_timeout_ms=patience, quorum_tick_ms=TICK_MS, heartbeat_timeout_ms=patience
    )


class Visitor(NamedTuple):
    id: str
    kind: str
    """The same for sites with one secret and the same facts."""
    is_hub: bool
    card: Card | None
    """None unless it is signed with this site's secret."""


class Quorum(NamedTuple):
    asked_at: float
    visitors: list[Visitor]


class Client:
    """Its threads send heartbeats and ask for quorums, until `stop`."""

    def __init__(
        self, address: str, secret: bytes, site: str, card: Callable[[], Card], told: Callable[[Quorum | None], None]
    ) -> None:
        """`told` gets None when the lighthouse has not answered."""
        self._address, self._secret, self._site, self._card, self._told = address, secret, site, card, told
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(request,), name="lowrank-lighthouse", daemon=True)
            for request in (self._beat, self._ask)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        """A thread that came back from torchft while Python exits would abort the process."""
        for thread in self._threads:
            thread.join()

    def _repeat(self, request: Callable[[Any], None]) -> None:
        client = None
        while not self._stopped.is_set():
            try:
                client = client or coordination().LighthouseClient(f"http://{self._address}", _seconds(4 * timing.POLL))
                request(client)
            except (RuntimeError, TimeoutError):
                client = None
                if request == self._ask:
                    self._told(None)
            self._stopped.wait(timing.POLL)

    def _beat(self, client: Any) -> None:
        client.heartbeat(self._site, _seconds(timing.HEARTBEAT_TIMEOUT))

    def _ask(self, client: Any) -> None:
        asked_at, card = time.monotonic(), self._card()
        text, kind = json.dumps(asdict(card)), self._signature(json.dumps(card.facts, sort_keys=True))
        data = {"card": text, "signature": self._signature(text), "kind": kind[:16], "is_hub": card.is_hub}
        quorum = client.quorum(replica_id=self._site, timeout=_seconds(timing.LEASE), data=data)
        visitors = [self._read(each.replica_id, each.data) for each in quorum.participants if _is_a_site(each.data)]
        if any(each.id == self._site and each.card for each in visitors):
            self._told(Quorum(asked_at, visitors))

    def _read(self, site: str, data: dict[str, Any]) -> Visitor:
        card = None
        if hmac.compare_digest(data["signature"].encode(), self._signature(data["card"]).encode()):
            with suppress(TypeError):  # Of a release with other fields.
                card = Card(**json.loads(data["card"]))
        return Visitor(site, data["kind"], bool(data.get("is_hub")), card if card and card.id == site else None)

    def _signature(self, text: str) -> str:
        return hmac.digest(self._secret, b"card " + text.encode(errors="replace"), "sha256").hex()


def _is_a_site(data: Any) -> bool:
    return isinstance(data, dict) and all(isinstance(data.get(key), str) for key in ("card", "signature", "kind"))


def _seconds(seconds: float) -> timedelta:
    return timedelta(seconds=seconds)
