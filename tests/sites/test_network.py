"""Sites on machines of their own, which reach a real S3 server and nothing else."""

import socket
import time

import pytest

from benchmarks.harness import network, stores
from benchmarks.harness.cluster import Cluster
from benchmarks.harness.sites import SECRET, Journal, Sites
from tests.sites.test_runs import assert_one_model, probe, site

pytestmark = pytest.mark.slow
EVERY_PROTOCOL = 3


@pytest.fixture(scope="module")
def machines_and_server():
    if not network.available():
        pytest.skip("needs network namespaces: iproute2, and root or unshare -rn")
    if not stores.has_server():
        pytest.skip(stores.NO_SERVER)
    with Sites(3, round_trip_ms=100) as sites:
        sites.network.limit_both_ways(0, 1e6 / 8)
        sites.network.allow_only_outbound(1)
        yield sites


@pytest.fixture
def sites(machines_and_server, tmp_path):
    """Site 0 is on a link of 1 Mbit/s and 100 ms. Site 1 founds the run, and takes no connection."""
    sites = machines_and_server
    sites.store, sites.founder = f"s3://{stores.BUCKET}/{tmp_path.name}", 1
    yield sites
    for node in list(sites.jobs):
        sites.kill(node)


def listen(folder):
    """Return all that crosses the test's own link to the store's machine."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL)) as tap:
        tap.bind((network.INTERFACE, 0))
        tap.settimeout(0.2)
        (folder / "listening").touch()
        frames = []
        while not (folder / "end").exists():
            try:
                frames.append(tap.recv(1 << 17))
            except TimeoutError:
                continue
    return b"".join(frames)


def knock(address):
    with pytest.raises(TimeoutError):
        socket.create_connection((address, 9), timeout=0.5)


def start(sites, node, folder, seed=0):
    sites.launch(node).start(site, folder, sites.settings(node) | {"local_steps": 10}, "ddp", seed, 10**6, 1, 0.2)


def test_a_site_that_only_connects_outwards_trains_with_a_far_one_and_the_wire_shows_no_weight(sites, tmp_path):
    journal = Journal(tmp_path / "journal")
    with Cluster(1, 1, sites.network, first_node=sites.count) as beside_the_store:
        beside_the_store.run(knock, sites.network.address(1))
        beside_the_store.start(listen, tmp_path)
        while not (tmp_path / "listening").exists():
            time.sleep(0.05)
        start(sites, 1, tmp_path)
        journal.wait_for([1], 1)
        start(sites, 0, tmp_path, seed=7)
        journal.wait_for([0, 1], 2)
        (tmp_path / "end").touch()
        found, wire = sites.results((0, 1)), beside_the_store.result(0)
    assert_one_model(found, tmp_path)
    assert wire.count(b"GET /lowrank/%s" % tmp_path.name.encode()) > 50
    first_chunk = b"/snapshots/0/0-0 HTTP"
    assert sum(line.startswith(b"GET") for line in _lines_with(wire, first_chunk)) == 1, "It was to be fetched once."
    weights = probe().embedding.weight.detach().numpy().tobytes()
    assert not any(weights[at : at + 16] in wire for at in range(0, len(weights), 512))
    assert SECRET.encode() not in wire and b"site 1" not in wire and b"embedding" not in wire


def _lines_with(wire, ending):
    before = wire.split(ending)[:-1]
    return [each[each.rindex(b" /lowrank/") - 3 :] for each in before]


def test_a_run_outlives_a_partition_an_outage_of_the_store_and_all_of_its_sites(sites, tmp_path):
    journal = Journal(tmp_path / "journal")
    for node in (1, 2):
        start(sites, node, tmp_path)
    journal.wait_for([1, 2], 2)
    sites.cut_off(1)
    journal.wait_for([2], 1)
    sites.cut_off(1, False)
    journal.wait_for([1, 2], 2)

    sites.server.freeze()
    time.sleep(4)
    paused_at = len(journal.rows("step"))
    time.sleep(8)
    assert len(journal.rows("step")) == paused_at
    sites.server.freeze(False)
    journal.wait_for([1, 2], 2)

    for node in (1, 2):
        sites.kill(node)
    before, last = len(journal.rows("step")), max(row["step"] for row in journal.rows("step"))
    for node in (2, 0):
        start(sites, node, tmp_path, seed=node + 1)
    journal.wait_for([0, 2], 2)
    (tmp_path / "end").touch()
    found = sites.results((0, 2))
    assert_one_model(found, tmp_path)
    assert journal.rows("step")[before]["step"] > last - 10 and all("give way" in each["warnings"] for each in found)
