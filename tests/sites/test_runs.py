"""Real sites in network namespaces. The protocol's times are shortened."""

import os
import socket
import time
import warnings
import zlib
from contextlib import suppress
from statistics import fmean

import pytest
import torch
import torch.distributed as dist

from benchmarks.harness import network
from benchmarks.harness.cluster import RankError
from benchmarks.harness.sites import Journal, Sites
from lowrank_core import LowRankError
from lowrank_tools.training.audit import whole_weights
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch, train_step
from tests.layouts import identical

pytestmark = pytest.mark.slow
QUICKER = {"POLL": 0.15, "HEARTBEAT_TIMEOUT": 1.5, "SILENCE": 2.0, "LEASE": 2.0, "VACANCY": 2.5}
SETTINGS = {"lr": 0.01, "local_steps": 4, "max_grad_norm": 1.0}


@pytest.fixture
def sites():
    if not network.available():
        pytest.skip("needs network namespaces: iproute2, and root or unshare -rn")
    with Sites(3, QUICKER) as sites:
        yield sites


def site(folder, settings, backend="ddp", seed=0, steps=None, resumes=False, dtype="fp32"):
    """Trains until the run has had `steps`, or until the file `end` appears."""
    journal, saved = Journal(folder / "journal"), folder / settings["site"]
    trainee = prepare(Probe(seed=seed), Setup(backend, SETTINGS | settings, dtype=dtype))
    if resumes:
        trainee.load(saved)
    optimizer, losses = trainee.optimizer, []
    journal.watch(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        while optimizer.stats.run_steps < (steps or 10**6) and not (folder / "end").exists():
            time.sleep(0.08)
            if (folder / f"poison {settings['site']}").exists():
                (folder / f"poison {settings['site']}").unlink()
                optimizer.engine.shards[-1].weight().fill_(float("nan"))
            losses.append(train_step(trainee, batch(zlib.crc32(f"{settings['site']} {len(losses)}".encode()), 8)))
            journal.write_step(optimizer)
            if optimizer.stats.steps % 10 == 0:
                trainee.save(saved, {})
        optimizer.synchronize()
    trainee.save(saved, {})
    weights = whole_weights(optimizer.engine)
    shared = {shard.name: values.clone() for shard, values in optimizer.engine.strategy.shared.weights.items()}
    trainee.close()
    messages = " ".join(str(each.message) for each in caught)
    return {"weights": weights, "shared": shared, "losses": losses, "stats": optimizer.stats, "warnings": messages}


def start(sites, node, folder, *options, ranks=1, **settings):
    sites.launch(node, ranks).start(site, folder, sites.settings(node) | settings, *options)


def results(sites, nodes):
    found = [sites.jobs[node].result(0, 90) for node in nodes]
    for each in found:
        if isinstance(each, RankError):
            raise each
    return found


def finish(sites, folder, nodes):
    (folder / "end").touch()
    first, *others = found = results(sites, nodes)
    assert all(identical(first["weights"], other["weights"]) for other in others)
    assert Journal(folder / "journal").disagreements() == 0
    return found


@pytest.mark.parametrize(("backends", "local_steps"), [(("zero2", "fsdp2"), 4), (("fsdp1", "zero3"), None)])
def test_sites_of_other_frameworks_and_sizes_hold_the_same_bits(sites, tmp_path, backends, local_steps):
    budget = {"local_steps": local_steps, "compression": 100 if local_steps else None}
    jobs = [sites.launch(0), sites.launch(1, 2)]
    for node, job in enumerate(jobs):
        job.start(site, tmp_path, sites.settings(node) | budget, backends[node], node, 40)
    first, second = results(sites, (0, 1))
    assert identical(first["weights"], second["weights"])
    assert first["stats"].sites == second["stats"].sites == 2
    assert first["losses"][-1] < first["losses"][0] - 1
    journal = Journal(tmp_path / "journal")
    assert journal.disagreements() == 0 and [row["sites"] for row in journal.rows("step", 1)[-10:]] == [2] * 10


def test_a_run_outlives_its_first_site_a_partition_nan_and_its_lighthouse(sites, tmp_path):
    journal, everyone = Journal(tmp_path / "journal"), [0, 1, 2]
    start(sites, 0, tmp_path)
    journal.wait_for([0], 1)
    for node in (1, 2):
        start(sites, node, tmp_path, "ddp", node)
    journal.wait_for(everyone, 3)

    sites.cut_off(0, from_lighthouse=False)  # It is the hub, and still in every quorum.
    journal.wait_for([1, 2], 2)
    last = journal.rows("entry", 0)[-1]["entry"]
    journal.wait_for([1, 2], 2)
    assert journal.rows("entry", 0)[-1]["entry"] == last < journal.rows("entry", 1)[-1]["entry"]
    sites.cut_off(0, False, from_lighthouse=False)
    journal.wait_for(everyone, 3)

    sites.kill(3)
    time.sleep(QUICKER["LEASE"])
    sites.start_lighthouse()
    (tmp_path / "poison site 1").touch()
    journal.wait_for(everyone, 3)

    sites.kill(2)
    journal.wait_for([0, 1], 2)
    start(sites, 2, tmp_path, "ddp", 7, None, True)
    journal.wait_for(everyone, 3)
    first, second, third = finish(sites, tmp_path, everyone)
    assert first["stats"].repairs == 0, "It was to replay what it had missed."
    assert second["stats"].repairs == 1 and third["stats"].repairs == 1, "Each got the state once, when it was fresh."
    assert "unharmed" in second["warnings"] and all(weight.isfinite().all() for weight in first["weights"].values())


def test_a_half_that_loses_the_lighthouse_stops_and_the_other_goes_on(sites, tmp_path):
    journal = Journal(tmp_path / "journal")
    start(sites, 0, tmp_path)
    journal.wait_for([0], 1)
    for node in (1, 2):
        start(sites, node, tmp_path)
    journal.wait_for([0, 1, 2], 3)
    pairs = [(0, 2), (1, 2), (0, 3), (1, 3)]
    for pair in pairs:
        sites.network.separate(*pair)
    journal.wait_for([2], 1)
    last = journal.rows("entry", 0)[-1]["entry"]
    journal.wait_for([2], 1)
    assert journal.rows("entry", 0)[-1]["entry"] == last
    for pair in pairs:
        sites.network.separate(*pair, apart=False)
    journal.wait_for([0, 1, 2], 3)
    finish(sites, tmp_path, [0, 1, 2])


def test_the_newest_checkpoint_wins_over_an_older_one_and_over_fresh_weights(sites, tmp_path):
    for node, steps in ((0, 12), (1, 50)):
        start(sites, node, tmp_path, "ddp", 0, steps, site_timeout=1)
    older, newest = results(sites, (0, 1))
    assert "site_timeout" in older["warnings"] + newest["warnings"]
    between = fmean([*older["losses"][-3:], *newest["losses"][-3:]])
    journal = Journal(tmp_path / "journal")
    before = len(journal.rows("step"))
    jobs = {node: sites.launch(node) for node in (2, 0, 1)}
    for node, job in jobs.items():
        job.start(site, tmp_path, sites.settings(node), "ddp", 5 + node, 70, node < 2)
    assert max(fmean(resumed["losses"][:3]) for resumed in results(sites, (0, 1, 2))) < between
    assert min(row["step"] for row in journal.rows("step")[before:]) > 50 and journal.disagreements() == 0


def end_with_a_delta_of_one(folder, settings, is_late):
    """At a rate of zero, so that nothing else moves the weights."""
    trainee = prepare(Probe(), Setup("ddp", SETTINGS | settings | {"lr": 0.0, "site_timeout": 1, "wire_bits": 32}))
    optimizer, before = trainee.optimizer, whole_weights(trainee.optimizer.engine)
    while optimizer.stats.sites < 2 or optimizer.stats.run_steps % 20:
        time.sleep(0.05)
        train_step(trainee, batch(0, 8))
    for shard in optimizer.engine.shards:
        shard.weight().sub_(1)
    while is_late and not (folder / "end").exists():
        time.sleep(0.05)
    optimizer.synchronize()
    (folder / "end").touch()
    moved = torch.cat([(before[name] - after).flatten() for name, after in whole_weights(optimizer.engine).items()])
    trainee.close()
    return float(moved.min()), float(moved.max())


def test_a_site_that_is_late_for_the_last_average_does_not_add_its_delta_to_it(sites, tmp_path):
    for node in (0, 1):
        sites.launch(node).start(end_with_a_delta_of_one, tmp_path, sites.settings(node), node == 1)
    assert results(sites, (0, 1)) == [pytest.approx((1, 1), abs=1e-4)] * 2


def be_refused(folder, settings, secret, width):
    os.environ["LOWRANK_SECRET"] = secret or os.environ["LOWRANK_SECRET"]
    trainee = prepare(Probe(width=width), Setup("ddp", SETTINGS | settings))
    with pytest.raises(LowRankError) as refusal:
        train_step(trainee, batch(0, 8))
    return str(refusal.value)


def send_rubbish(host, port):
    for rubbish in (os.urandom(16) + b"\xff" * 4, os.urandom(16) + (8).to_bytes(4, "big") + os.urandom(40), b"GET /"):
        with socket.create_connection((host, port)) as connection, suppress(ConnectionError):
            connection.sendall(rubbish)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(100):
                pass
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, port + 1))


def test_strangers_and_rubbish_are_refused_by_name_and_training_goes_on(sites, tmp_path):
    journal, host = Journal(tmp_path / "journal"), sites.network.address(0)
    start(sites, 0, tmp_path, site_address=f"{host}:29600-29605")
    start(sites, 1, tmp_path, site_streams=1)
    journal.wait_for([0, 1], 2)
    stranger, own = sites.launch(2, 2), sites.settings(2)
    for changes, secret, width, words in (
        ({}, None, 36, "the model is"),
        ({"local_steps": 5}, None, 35, "'local_steps' is 5 here, and 4 at"),
        ({"site": "site 1"}, None, 35, "called 'site 1' already"),
        ({}, "some other long secret", 35, "another LOWRANK_SECRET"),
    ):
        for refusal in stranger.run(be_refused, tmp_path, own | changes, secret, width):
            assert words in refusal and "long secret" not in refusal
    stranger.run(send_rubbish, host, 29600)
    journal.wait_for([0, 1], 2)
    first, _ = finish(sites, tmp_path, [0, 1])
    assert "refused a frame of 4294967295 bytes" in first["warnings"] and "LOWRANK_SECRET" in first["warnings"]
    assert not any(b"not the secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def command(arguments):
    from lowrank_tools.cli import main

    dist.destroy_process_group()
    return main(arguments)


def test_lowrank_train_reads_other_data_at_each_site_and_ends_on_one_model(sites, tmp_path, text):
    from safetensors.torch import load_file

    from lowrank_core.metrics import read_metrics

    jobs = [sites.launch(node) for node in (0, 1)]
    for node, job in enumerate(jobs):
        flags = ["--model", "micro", "--vocabulary", "300", "--backend", "fsdp2", "--steps", "150", "--batch-size", "2"]
        flags += ["--output", str(tmp_path / f"{node}/run"), "--eval-sequences", "8", "--log-every", "1"]
        settings = [f"--set={key}={value}" for key, value in (sites.settings(node) | {"local_steps": 5}).items()]
        job.start(command, ["train", str(text), *flags, *settings])
    assert results(sites, (0, 1)) == [0, 0]
    first, second = (load_file(tmp_path / f"{node}/run/model/model.safetensors") for node in (0, 1))
    assert all(torch.equal(first[name], second[name]) for name in first)
    rows = [read_metrics(tmp_path / f"{node}/run/metrics.jsonl").rows for node in (0, 1)]
    assert rows[0][-1]["valid_loss"] == rows[1][-1]["valid_loss"] and rows[0][-1]["sites"] == 2
    assert rows[0][0]["loss"] != rows[1][0]["loss"]
