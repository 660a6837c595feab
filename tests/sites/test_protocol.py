"""The parts of the protocol between sites, in one process."""

import asyncio
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.layout.tokens import TokenCount
from lowrank_core.settings import read_settings
from lowrank_core.sites import election, timing
from lowrank_core.sites.channel import FAILURES, FRAME_BYTES, Channel, Listener, Refused, dial
from lowrank_core.sites.log import Entry, Head, Log, Slot, Verdict
from lowrank_tools.cli import main
from lowrank_tools.training.launch import free_port
from lowrank_tools.training.probe import Probe, batch

SECRET, PAYLOAD = b"one secret of sixteen", os.urandom(3 * FRAME_BYTES + 5)


def deliver(tamper=None, secret=SECRET, streams=1, expected=None, again=False):
    """Sends PAYLOAD twice through a relay on this machine. Returns what the listener made of each connection."""
    outcomes, recorded = [], bytearray()

    async def serve(accepted):
        channel = Channel(accepted, lambda *sizes: None)
        try:
            for _ in range(2):
                outcomes.append((await channel.receive(lambda header: expected or len(PAYLOAD)))[1] == PAYLOAD)
        except FAILURES as error:
            outcomes.append(error)
        channel.close()

    async def relay(reader, writer):
        upstream, onward = await asyncio.open_connection(*listener.sockets[0].getsockname())
        writer.write(await upstream.readexactly(16))
        onward.write(nonce := await reader.readexactly(16))
        frames = []
        while length := await reader.read(4):
            frames.append(length + await reader.readexactly(int.from_bytes(length, "big") + 32))
        recorded.extend(nonce + b"".join(frames))
        onward.write(b"".join(tamper(frames) if tamper else frames))
        onward.write_eof()
        await upstream.read()
        onward.close()
        writer.close()

    async def run():
        nonlocal listener
        listener = await asyncio.start_server(Listener(SECRET, serve, outcomes.append), "127.0.0.1", 0)
        middle = await asyncio.start_server(relay, "127.0.0.1", 0)
        opened = await dial(*middle.sockets[0].getsockname(), secret, streams)
        for _ in range(2):
            await Channel(opened, lambda *sizes: None).send({}, PAYLOAD)
        for stream in opened:
            stream._writer.write_eof()
        await asyncio.gather(*(stream._reader.read() for stream in opened), return_exceptions=True)
        if again:
            _, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
            writer.write(recorded)
        while len(outcomes) < 1 + 2 * again or outcomes == [True]:
            await asyncio.sleep(0.01)

    listener = None
    asyncio.run(asyncio.wait_for(run(), 20))
    return outcomes


@pytest.mark.parametrize("streams", [1, 3])
def test_messages_arrive_whole_over_any_number_of_streams(streams):
    assert deliver(streams=streams) == [True, True]


def flip(frame):
    return frame[:10] + bytes([frame[10] ^ 1]) + frame[11:]


@pytest.mark.parametrize(
    ("how", "arrived", "error"),
    [
        ({"secret": b"another secret altogether"}, 0, Refused),
        ({"tamper": lambda frames: [*frames[:2], flip(frames[2]), *frames[3:]]}, 0, Refused),
        ({"tamper": lambda frames: [*frames[:6], *frames[1:6]]}, 1, Refused),
        ({"again": True}, 2, Refused),
        ({"tamper": lambda frames: [*frames[:7], frames[7][:100]]}, 1, EOFError),
        ({"tamper": lambda frames: [*frames[:2], b"\x7f\xff\xff\xff"]}, 0, Refused),
        ({"expected": 10}, 0, Refused),
    ],
    ids=["wrong secret", "changed", "replayed", "replayed anew", "truncated", "oversized frame", "oversized message"],
)
def test_all_else_is_refused(how, arrived, error):
    *whole, last = deliver(**how)
    assert whole == [True] * arrived and isinstance(last, error)


def test_the_log_keeps_what_a_replay_is_worth_and_what_is_still_needed():
    log = Log(Head(0, 0, "start"))
    for step in range(1, 11):
        log.append(Entry.after(log.held, Verdict(Slot(False, step), ["a"], [], 1.0, None), bytes(10)))
    log.released = 8
    log.drop_unreleased()
    log.trim(30, needed_after=2)
    assert (log.base.entries, log.held.step) == (2, 8)
    log.trim(30, needed_after=8)
    assert log.head(4) is None and log.head(5) == log.base and log.entry(6).verdict.slot.number == 6


def card(name, held, **fields):
    return replace(election.Card(name, name, [], {}, 1.0, held, held, 1, False, False, True), **fields)


def test_the_longest_log_leads_and_a_fresh_site_that_has_seen_a_run_never_does():
    fresh = card("z", 0, run=None)
    assert election.successor([fresh, card("a", 9), card("b", 3)]).id == "a"
    assert election.successor([fresh, card("a", 0)]).id == "a"
    assert election.successor([replace(fresh, may_lead=False)]) is None


def test_only_most_sites_that_lack_nothing_can_replace_a_hub():
    hub, lost = card("hub", 9, is_hub=True), card("a", 9, is_cut_off=True)
    assert election.usurper(hub, [hub, lost, replace(lost, id="b", held=8)]) == lost
    assert election.usurper(hub, [hub, lost]) is None
    assert election.usurper(hub, [hub, lost, card("b", 9)]) is None
    assert election.usurper(hub, [hub, *(replace(lost, id=name, held=8) for name in "ab")]) is None


def test_tokens_are_counted_from_ids_however_they_are_passed():
    count, ids = TokenCount(), torch.zeros(2, 5, dtype=torch.long)
    count.add((ids,), {})
    count.add((), {"attention_mask": torch.ones(2, 1, 5, 5), "input_ids": ids})
    count.add(({"input_ids": ids},), {})
    count.add((torch.zeros(2, 5, 16),), {})
    assert (count.take(), count.take()) == (40, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lighthouse": "host", "site": "a"}, "a host and a port"),
        ({"lighthouse": "host:70000", "site": "a"}, "a host and a port"),
        ({"lighthouse": "host:1"}, "Set 'site'"),
        ({"site": "a"}, "Set 'lighthouse' too"),
        ({"lighthouse": "[::1]:1", "site": "a", "site_address": "0.0.0.0:5"}, "other sites can reach"),
        ({"lighthouse": "host:1", "site": "a", "rank": 8}, "is for cores"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(LowRankError, match=message):
        read_settings(settings)


def test_what_is_missing_is_named(monkeypatch, capsys):
    site = {"lighthouse": f"127.0.0.1:{free_port()}", "site": "paris"}
    monkeypatch.delenv("LOWRANK_SECRET", raising=False)
    with pytest.raises(LowRankError, match="LOWRANK_SECRET"):
        fsdp_lowrank.wrap(Probe(), **site)

    monkeypatch.setenv("LOWRANK_SECRET", SECRET.decode())
    monkeypatch.setattr(timing, "FIRST_CONTACT", 0.0)
    monkeypatch.setattr(timing, "POLL", 0.05)
    optimizer = fsdp_lowrank.wrap(model := Probe(), **site)
    with pytest.raises(LowRankError, match="No lighthouse answers"):
        model(batch(0, 2))
    optimizer.detach()

    monkeypatch.setitem(sys.modules, "torchft", None)
    with pytest.raises(LowRankError, match=r"\[sites\]"):
        fsdp_lowrank.wrap(Probe(), **site)
    assert main(["lighthouse", "--bind", site["lighthouse"]]) == 2 and "[sites]" in capsys.readouterr().err


@pytest.mark.slow
def test_the_lighthouse_listens_on_its_address_alone_until_it_is_stopped(capsys):
    port = free_port()
    command = [sys.executable, "-m", "lowrank_tools", "lighthouse", "--bind", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "The lighthouse is at" in process.stdout.readline()
            socket.create_connection(("127.0.0.1", port)).close()
            socket.create_server(("127.0.0.2", port)).close()  # It would be taken, had the lighthouse bound them all.
            assert main(command[3:]) == 2 and "Name a free port" in capsys.readouterr().err
        finally:
            process.terminate()
    assert process.returncode == 0
