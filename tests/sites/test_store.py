"""The objects of a store, on a folder and on a real S3 server."""

import asyncio
import os
from unittest import mock

import pytest

from benchmarks.harness import stores
from lowrank_core import LowRankError
from lowrank_core.settings import read_settings
from lowrank_core.sites import sealing, store
from lowrank_core.sites.store import Store, connect

SECRET, CONTENT = b"a secret of some length", b"weights " * 5000


def open_store(url, secret=SECRET, client=None):
    return Store(client or connect(url), url, secret)


def test_of_racing_creates_one_wins_and_all_learn_which(url):
    async def race():
        await open_store(url).check()
        racers = [open_store(url) for _ in range(6)]
        for key in ("commits/1", "commits/2", "commits/3"):
            seen = await asyncio.gather(*(each.create(key, bytes([n])) for n, each in enumerate(racers)))
            assert set(seen) == {await racers[0].read(key)}
        assert await racers[0].read("commits/4") is None and not await racers[0].has("commits/4")

    asyncio.run(race())


def test_a_store_that_ignores_the_condition_is_refused(url):
    client = mock.Mock(wraps=connect(url))
    client.put_async = lambda key, content, mode, use_multipart: connect(url).put_async(key, content)
    with pytest.raises(LowRankError, match="has let two writers create the same object"):
        asyncio.run(open_store(url, client=client).check())


def test_objects_are_encrypted_and_a_cut_swapped_or_foreign_one_is_an_error(url):
    async def damage():
        own, client = open_store(url), connect(url)
        own.prefix = "run-1/"
        await own.write("offers/0/a", CONTENT)
        sealed = bytes(client.get("run-1/offers/0/a").bytes())
        assert await own.read("offers/0/a") == CONTENT and b"weights" not in sealed and SECRET not in sealed
        assert sealed[8:] != sealing.seal(SECRET, "run-1/offers/0/a", CONTENT)[8:]
        flipped = sealed[:100] + bytes([sealed[100] ^ 1]) + sealed[101:]
        swapped, foreign = (sealing.seal(SECRET, path, CONTENT) for path in ("run-1/offers/0/b", "run-2/offers/0/a"))
        strangers = sealing.seal(b"another secret, as long", "run-1/offers/0/a", CONTENT)
        for bad in (b"", sealed[:7], sealed[:45], sealed[:-1], sealed + b"0", flipped, swapped, foreign, strangers):
            client.put("run-1/offers/0/a", bad)
            with pytest.raises(LowRankError, match=r"run-1/offers/0/a was written with another LOWRANK_SECRET, or is"):
                await own.read("offers/0/a")
        client.put("run-1/offers/0/a", sealed[:7] + b"\2" + sealed[8:])
        with pytest.raises(LowRankError, match="newer lowrank"):
            await own.read("offers/0/a")

    asyncio.run(damage())


def test_a_listing_has_one_folder_and_deleting_twice_is_harmless(url):
    async def work():
        own = open_store(url)
        for key in ("offers/1/a", "offers/1/b", "offers/10/a"):
            await own.write(key, b"")
        await own.delete("offers/1/b", "offers/1/b", "offers/1/c")
        return list(await own.list("offers/1")), await own.list("words")

    assert asyncio.run(work()) == (["offers/1/a"], {})


@pytest.mark.slow
def test_credentials_come_from_a_profile_and_wrong_ones_are_named(s3_server, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FIRST_CONTACT", 3600)
    lines = ["[paris]", f"aws_access_key_id = {stores.ACCESS_KEY}", f"aws_secret_access_key = {stores.SECRET_KEY}"]
    (tmp_path / "credentials").write_text("\n".join(lines))
    (tmp_path / "config").write_text(f"[profile paris]\nendpoint_url = {s3_server.environment['AWS_ENDPOINT_URL']}")
    profile = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"), "AWS_PROFILE": "paris"}
    with mock.patch.dict(os.environ, profile, AWS_CONFIG_FILE=str(tmp_path / "config"), NO_PROXY="127.0.0.1"):
        client = connect(f"s3://{stores.BUCKET}/profile")
        assert client.config["endpoint"] == s3_server.environment["AWS_ENDPOINT_URL"]
        asyncio.run(open_store("the bucket", client=client).check())
    with mock.patch.dict(os.environ, s3_server.environment, AWS_SECRET_ACCESS_KEY="a wrong key"):
        with pytest.raises(LowRankError, match=r"cannot be used .*403.*credentials") as refusal:
            asyncio.run(open_store(f"s3://{stores.BUCKET}/wrong").check())
        assert "a wrong key" not in str(refusal.value)


@pytest.mark.parametrize("name", ["ftp://host/run", "memory:///", "/proc/nowhere"])
def test_what_is_no_store_is_refused_at_once(name):
    with pytest.raises(LowRankError, match="cannot be used"):
        connect(name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lighthouse": "10.0.0.1:29510"}, "'lighthouse' is gone.*'store'"),
        ({"site_address": "10.0.0.2"}, "'site_address' is gone"),
        ({"site_streams": 4}, "'site_streams' is gone"),
        ({"store": None, "founder": "paris"}, "Set 'store' too"),
        ({"site": None}, "Set 'site'"),
        ({"store": "s3://key:hunter2@bucket/run"}, "no credentials"),
        ({"store": "https://account.blob.core.windows.net/run?sig=hunter2"}, "no credentials"),
    ],
)
def test_settings_are_refused_by_name(settings, words):
    with pytest.raises(LowRankError, match=words) as refusal:
        read_settings({"store": "s3://bucket/run", "site": "paris"} | settings)
    assert "hunter2" not in str(refusal.value)
