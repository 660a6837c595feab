"""Authenticated messages between two sites, over several TCP streams at once.

A stream's keys come from the secret and a fresh nonce of each end, and its frames are numbered. So a frame that is
forged, changed, replayed, reflected or moved to another stream fails its check. Nothing is encrypted.
"""

import asyncio
import hmac
import json
import secrets
import struct
import time
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from lowrank_core.settings import MOST_STREAMS

from . import timing

FRAME_BYTES, NONCE_BYTES, MAC_BYTES = 1 << 16, 16, 32
_LENGTH = struct.Struct("!I")

Header = dict[str, Any]
Payload = bytes | bytearray | memoryview
FAILURES = (OSError, EOFError, asyncio.TimeoutError, ValueError, LookupError, TypeError)
"""All that a dead, slow or confused peer can cause."""


class Refused(ConnectionError):
    """What arrived is not a message that this site may take."""


class Stream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._written, self._read = count(), count()

    async def greet(self, secret: bytes, has_dialled: bool) -> None:
        self._writer.write(mine := secrets.token_bytes(NONCE_BYTES))
        theirs = await self._exactly(NONCE_BYTES)
        self._write_key = hmac.digest(secret, bytes([has_dialled]) + mine + theirs, "sha256")
        self._read_key = hmac.digest(secret, bytes([not has_dialled]) + theirs + mine, "sha256")

    async def write(self, body: Payload) -> None:
        mac = _mac(self._write_key, next(self._written), body)
        self._writer.write(b"".join([_LENGTH.pack(len(body)), body, mac]))
        await self._writer.drain()

    async def read(self) -> bytes:
        (length,) = _LENGTH.unpack(await self._exactly(_LENGTH.size))
        if length > FRAME_BYTES:
            raise Refused(f"a frame of {length} bytes, where {FRAME_BYTES} are the most")
        frame = await self._exactly(length + MAC_BYTES)
        if not hmac.compare_digest(frame[length:], _mac(self._read_key, next(self._read), frame[:length])):
            raise Refused("a frame that was not made for this connection with this site's LOWRANK_SECRET")
        return frame[:length]

    def close(self) -> None:
        self._writer.transport.abort()

    async def _exactly(self, length: int) -> bytes:
        return await asyncio.wait_for(self._reader.readexactly(length), timing.SILENCE)


def _mac(key: bytes, number: int, body: Payload) -> bytes:
    mac = hmac.new(key, number.to_bytes(8, "big"), "sha256")
    mac.update(body)
    return mac.digest()


class Channel:
    """A message is a header in JSON on the first stream, and a payload whose frames go to the streams in turn."""

    def __init__(self, streams: list[Stream], count_sent: Callable[[int, int], None]) -> None:
        """`count_sent` is told the bytes of each message's payload, and of its framing."""
        self._streams, self._count_sent = streams, count_sent

    async def send(self, header: Header, payload: Payload = b"") -> None:
        text, view = json.dumps(header | {"bytes": len(payload)}).encode(), memoryview(payload)
        await self._streams[0].write(text)
        starts = range(0, len(view), FRAME_BYTES)
        for index, start in enumerate(starts):
            await self._streams[index % len(self._streams)].write(view[start : start + FRAME_BYTES])
        self._count_sent(len(view), len(text) + (1 + len(starts)) * (_LENGTH.size + MAC_BYTES))

    async def receive(self, size_of: Callable[[Header], int]) -> tuple[Header, bytearray]:
        """`size_of` gives the bytes that a message with this header must have. No other takes any memory."""
        header = json.loads(await self._streams[0].read())
        size = size_of(header)
        if header["bytes"] != size:
            raise Refused(f"a message of {header['bytes']} bytes, where {size} were due")
        payload = bytearray(size)
        for index, start in enumerate(range(0, size, FRAME_BYTES)):
            frame = await self._streams[index % len(self._streams)].read()
            if len(frame) != min(FRAME_BYTES, size - start):
                raise Refused("a frame of the wrong length")
            payload[start : start + len(frame)] = frame
        return header, payload

    def close(self) -> None:
        for stream in self._streams:
            stream.close()


async def dial(host: str, port: int, secret: bytes, count: int) -> list[Stream]:
    bundle = secrets.token_hex(NONCE_BYTES)
    opened: dict[int, Stream] = {}

    async def open_stream(index: int) -> None:
        opened[index] = Stream(*await asyncio.wait_for(asyncio.open_connection(host, port), timing.SILENCE))
        await opened[index].greet(secret, has_dialled=True)
        await opened[index].write(json.dumps([bundle, index, count]).encode())

    try:
        for result in await asyncio.gather(*map(open_stream, range(count)), return_exceptions=True):
            if result is not None:
                raise result
    except BaseException:
        for stream in opened.values():
            stream.close()
        raise
    return [opened[index] for index in range(count)]


class Listener:
    """For `asyncio.start_server`. It hands on the streams of one `dial` once all have shown the secret."""

    def __init__(
        self, secret: bytes, serve: Callable[[list[Stream]], Awaitable[None]], refused: Callable[[Exception], None]
    ) -> None:
        self._secret, self._serve, self._refused = secret, serve, refused
        self._bundles: dict[str, dict[int, Stream]] = {}

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        try:
            await stream.greet(self._secret, has_dialled=False)
            bundle, index, count = json.loads(await stream.read())
            if not 0 <= index < count <= MOST_STREAMS:
                raise Refused(f"stream {index} of {count}")
        except FAILURES as error:
            stream.close()
            self._refused(error)
            return
        streams = self._bundles.setdefault(bundle, {})
        streams[index] = stream
        if len(streams) == count:
            await self._serve([stream for _, stream in sorted(self._bundles.pop(bundle).items())])
        else:
            asyncio.get_running_loop().call_later(timing.SILENCE, self._expire, bundle)

    def _expire(self, bundle: str) -> None:
        for stream in self._bundles.pop(bundle, {}).values():
            stream.close()


class Pings:
    """Says when a status has to be sent: when it has changed, or to show that the connection is alive."""

    def __init__(self) -> None:
        self._last: object = None
        self._sent_at = 0.0

    def is_due(self, status: object) -> bool:
        if status == self._last and time.monotonic() - self._sent_at < timing.SILENCE / 5:
            return False
        self._last, self._sent_at = status, time.monotonic()
        return True


async def until_one_ends(*jobs: Awaitable[None]) -> None:
    """Raises what that one raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for error in filter(None, [task.exception() for task in done]):
            raise error
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())  # Or else asyncio logs it.
