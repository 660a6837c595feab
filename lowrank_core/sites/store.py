"""A run's objects, in a bucket or a folder. A request that fails is repeated until the store answers."""

import asyncio
import atexit
import os
import secrets
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import LocalStore, from_url

from lowrank_core.errors import LostPeer, LowRankError

from .exiting import wait_for_callbacks
from .sealing import seal, unseal

T = TypeVar("T")
FIRST_CONTACT, GIVING_UP = 20.0, 3600.0
"""The seconds for which a store may be away: before it has been seen to work, and afterwards."""
SHORTEST_TIMEOUT, LONGEST_BACKOFF = 10.0, 2.0
SMALL_BYTES, TRANSFERS_AT_ONCE = 1 << 14, 8
_ABSENT = (FileNotFoundError, exceptions.NotFoundError)
_TAKEN = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
_REFUSED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, NotImplementedError, *_ABSENT)

atexit.register(wait_for_callbacks)


class Missing(Exception):
    """An object that the log names is not there. It was most likely deleted, because newer snapshots replace it."""


def connect(url: str) -> Any:
    """Return obstore's client for a URL or a folder."""
    options: dict[str, Any] = {
        "client_options": {"timeout": timedelta(days=1), "allow_http": True},
        "retry_config": {"max_retries": 0},
    }
    try:
        if "://" not in url.removeprefix("file://"):
            return LocalStore(Path(url.removeprefix("file://")).expanduser().absolute(), mkdir=True)
        if url.startswith("memory:"):
            raise ValueError("No other site could reach it")
        if url.startswith("s3") and "AWS_ACCESS_KEY_ID" not in os.environ:  # obstore does not read ~/.aws by itself.
            import boto3
            from obstore.auth.boto3 import Boto3CredentialProvider

            options["credential_provider"] = Boto3CredentialProvider(session := boto3.Session())
            endpoint = session.client("s3").meta.endpoint_url
            options |= {} if endpoint.endswith(".amazonaws.com") else {"endpoint": endpoint}
        return from_url(url, **options)
    except Exception as error:
        raise LowRankError(_unusable(url, error)) from None


class Store:
    def __init__(self, client: Any, name: str, secret: bytes) -> None:
        """`name` is for messages."""
        self._client, self.name, self._secret = client, name, secret
        self.prefix = ""
        """The run's folder, once that is known. Keys are counted from it."""
        self.trouble = ""
        """What the last request has failed with, if it has."""
        self.is_proven = False
        """Until then, a refusal is final. Afterwards it may only be credentials that are being renewed."""
        self._sent = Counter[str]()
        self._latencies: deque[float] = deque(maxlen=31)
        self._seconds_a_byte = 1e-5
        self._lanes = {lane: asyncio.Semaphore(TRANSFERS_AT_ONCE) for lane in ("up", "down")}
        self._lanes["snapshots"] = asyncio.Semaphore(2)

    @property
    def latency(self) -> float:
        """Return the seconds that a small request takes."""
        return median(list(self._latencies) or [0.0])

    def take_sent(self) -> dict[str, int]:
        """Return the bytes written since the last call, by the first folder of their keys."""
        sent, self._sent = self._sent, Counter[str]()
        return dict(sent)

    async def read(self, key: str, size: int = 0) -> bytes | None:
        """`size` is about what a large object is expected to have."""

        async def get() -> bytes | None:
            try:
                return bytes(await (await self._client.get_async(self.prefix + key)).bytes_async())
            except _ABSENT:
                return None

        sealed = await self._request(get, size, "down")
        return None if sealed is None else unseal(self._secret, self.prefix + key, sealed)

    async def require(self, key: str, size: int = 0) -> bytes:
        content = await self.read(key, size)
        if content is None:
            raise Missing(self.prefix + key)
        return content

    async def has(self, key: str) -> bool:
        async def head() -> bool:
            try:
                return bool(await self._client.head_async(self.prefix + key))
            except _ABSENT:
                return False

        return await self._request(head)

    async def write(self, key: str, content: bytes, mode: str = "overwrite") -> bool:
        """Use it for a key whose writers all have the same content. Return False if the key was taken."""
        sealed, folder = seal(self._secret, self.prefix + key, content), key.partition("/")[0]

        async def put() -> bool:
            try:
                await self._client.put_async(self.prefix + key, sealed, mode=mode, use_multipart=False)
            except _TAKEN:
                return False
            return True

        self._sent[folder] += len(sealed)
        return await self._request(put, len(sealed), "snapshots" if folder == "snapshots" else "up")

    async def create(self, key: str, content: bytes) -> bytes:
        """Return what the key's first writer has written.

        A create that is refused may have been this one's own first try, or may have met another that then failed. Some
        servers take seconds to refuse one, so the key is also read while the answer is overdue.
        """
        writing, overdue = asyncio.create_task(self.write(key, content, "create")), 0.1 + 4 * self.latency
        try:
            while True:
                has_ended, _ = await asyncio.wait([writing], timeout=overdue)
                if has_ended and writing.result():
                    return content
                if (first := await self.read(key, len(content))) is not None:
                    return first
                writing = asyncio.create_task(self.write(key, content, "create")) if has_ended else writing
                overdue *= 2
        finally:
            writing.cancel()

    async def list(self, folder: str) -> dict[str, datetime]:
        """Return the keys in a folder, with the times at which they were written. A listing costs as a write does."""
        found = await self._request(lambda: self._client.list(self.prefix + folder).collect_async())
        return {each["path"].removeprefix(self.prefix): each["last_modified"] for each in found}

    async def delete(self, *keys: str) -> None:
        async def delete_one(key: str) -> None:
            try:
                await self._client.delete_async(self.prefix + key)
            except _ABSENT:
                return

        for first in range(0, len(keys), TRANSFERS_AT_ONCE):
            some = keys[first : first + TRANSFERS_AT_ONCE]
            await asyncio.gather(*(self._request(lambda key=key: delete_one(key)) for key in some))  # type: ignore[misc]

    async def check(self) -> None:
        """Try every kind of request. Some servers ignore the condition of a create, and sites would then fork."""
        key = f"probes/{secrets.token_hex(8)}"
        wins = await asyncio.gather(*(self.write(key, bytes([racer]), "create") for racer in range(2)))
        await self.create(key, b"a latecomer")  # If both were refused, one may still have been written.
        wins_later = await self.write(key, b"another", "create")
        await self.list("probes")
        await self.delete(key)
        if all(wins) or wins_later:
            raise LowRankError(
                f"The store {self.name} has let two writers create the same object, so sites could not agree there. "
                "Use one that has conditional writes (If-None-Match), such as R2, S3, GCS or Azure."
            )

    async def _request(self, send: Callable[[], Awaitable[T]], size: int = 0, lane: str = "") -> T:
        if size <= SMALL_BYTES:
            return await self._repeat(send, size)
        async with self._lanes[lane]:
            return await self._repeat(send, size)

    async def _repeat(self, send: Callable[[], Awaitable[T]], size: int) -> T:
        """The timeout is only for connections that have died in silence. It follows the link, and then doubles."""
        clock = asyncio.get_running_loop().time
        timeout, away = SHORTEST_TIMEOUT + 8 * (self.latency + size * self._seconds_a_byte), 0.0
        while True:
            began = clock()
            try:
                result = await asyncio.wait_for(send(), timeout)
                break
            except (asyncio.TimeoutError, exceptions.BaseError, OSError, NotImplementedError) as error:
                backoff = min(LONGEST_BACKOFF, 0.1 + away / 2)
                away += min(clock() - began, timeout) + backoff
                timeout *= 2 if isinstance(error, asyncio.TimeoutError) else 1
                self.trouble = _first_line(error)
                if not self.is_proven and (isinstance(error, _REFUSED) or away > FIRST_CONTACT):
                    raise LowRankError(_unusable(self.name, error)) from None
                if away > GIVING_UP:
                    raise LostPeer(f"For {away:.0f} s: {_unusable(self.name, error)} Then restart this site.") from None
                await asyncio.sleep(backoff)
        self.trouble, seconds = "", clock() - began
        if size <= SMALL_BYTES:
            self._latencies.append(seconds)
        elif result is not None:
            self._seconds_a_byte = max(seconds / size, 0.9 * self._seconds_a_byte)
        return result


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or "It has not answered"


def _unusable(name: str, error: Exception) -> str:
    return (
        f"The store {name} cannot be used ({_first_line(error)}). Check its name, the network, and that this machine's "
        "credentials may read, write, list and delete there."
    )
