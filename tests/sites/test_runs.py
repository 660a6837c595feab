"""Sites that train at the same time, as real processes that meet in a folder."""

import time
import warnings
import zlib
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.sites import Journal, Sites, meet, prepare_site
from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.collectives import world_rank
from lowrank_core.planning import payloads
from lowrank_core.planning.store_traffic import store_traffic
from lowrank_core.sites.pace import Pace
from lowrank_tools.cli import main
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch, train_step
from lowrank_tools.training.whole_state import whole_weights
from tests.layouts import identical

pytestmark = pytest.mark.slow
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "local_steps": 4, "max_grad_norm": 1.0}


@pytest.fixture
def sites(tmp_path):
    with Sites(8, tmp_path / "store") as sites:
        yield sites


def probe(seed=0):
    """Its trained weights follow the seed, and its frozen ones do not."""
    model = Probe(seed=seed)
    for own, common in zip(model.blocks, Probe().blocks):
        own.frozen.data.copy_(common.frozen)
    return model


def site(folder, settings, backend="ddp", seed=0, steps=40, together=1, seconds=0.05, before_step=None):
    """It trains until the run has had `steps`, or until the file `end` appears. Its payloads have several chunks."""
    journal, losses = Journal(folder / "journal"), []
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(payloads, "SMALLEST_CHUNK", 60):
        warnings.simplefilter("always")
        trainee = prepare(probe(seed), Setup(backend, SETTINGS | settings))
        optimizer = trainee.optimizer
        journal.watch(optimizer)
        optimizer.synchronize()
        meet(folder, "joined", together)
        while optimizer.stats.run_steps < steps and not gather_json((folder / "end").exists())[0]:
            time.sleep(seconds)
            if before_step:
                before_step(optimizer)
            losses.append(train_step(trainee, batch(optimizer.site_seed + len(losses), 8)))
            journal.write_step(optimizer)
        optimizer.synchronize()
    weights = whole_weights(optimizer.engine)
    trainee.close()
    messages = " ".join(str(each.message) for each in caught)
    offered = gather_json(optimizer.site._client.offered_bytes)
    return {"offered": offered, "weights": weights, "losses": losses, "stats": optimizer.stats, "warnings": messages}


def assert_one_model(found, folder, store=None):
    assert all(identical(found[0]["weights"], other["weights"]) for other in found)
    assert Journal(folder / "journal").rows("sync") and Journal(folder / "journal").disagreements() == 0
    if store:
        with mock.patch.object(payloads, "SMALLEST_CHUNK", 60):
            assert main(["export", store, str(folder / "model")]) == 0
        exported = safetensors.torch.load_file(folder / "model/model.safetensors")
        assert len(exported) > 10 and all(torch.equal(found[0]["weights"][name], exported[name]) for name in exported)


@pytest.mark.parametrize(("backends", "local_steps"), [(("zero2", "fsdp2"), 4), (("fsdp1", "zero3"), None)])
def test_sites_of_other_frameworks_and_sizes_hold_the_founders_bits(sites, tmp_path, backends, local_steps):
    """The site that is not the founder starts first, and its name sorts first."""
    changes = {"local_steps": local_steps, "bits": 0.4 if local_steps else None, "founder": "site 1"}
    for node, job in enumerate([sites.launch(0, 3), sites.launch(1, 2)]):
        job.start(site, tmp_path, sites.settings(node) | changes, backends[node], node, 40, 2)
        time.sleep(1 - node)
    other, founder = found = sites.results((0, 1))
    assert_one_model(found, tmp_path, sites.store)
    assert "own weights give way" in other["warnings"] and "give way" not in founder["warnings"]
    for by_rank in (each["offered"] for each in found):
        assert min(by_rank) > max(by_rank) / 3, "Each rank moves its own share."
    assert other["stats"].sites == 2 and founder["losses"][-1] < founder["losses"][0] - 1


def never_slow():
    """On a busy machine one site may well be slower, and would then leave steps out."""
    Pace.slowness = lambda pace, others: (1, 0.0)


def node(settings, seeds):
    trainee = prepare(probe(), Setup("ddp", SETTINGS | settings | {"node_size": 1}))
    for step in range(30):
        train_step(trainee, torch.cat([batch(seed + step, 8) for seed in seeds]))
    trainee.optimizer.synchronize()
    weights = whole_weights(trainee.optimizer.engine)
    trainee.close()
    return weights


def test_two_sites_in_step_end_with_the_bits_of_two_nodes(sites, tmp_path, ranks):
    settings = {"bits": 0.4, "sync_delay": 4}
    for index, job in enumerate([sites.launch(0), sites.launch(1)]):
        job.run(never_slow)
        job.start(site, tmp_path, sites.settings(index) | settings | {"site_timeout": 60}, "ddp", 0, 30, 2, 0.1)
    first, _ = found = sites.results((0, 1))
    seeds = [zlib.crc32(f"site {index}".encode()) % 2**31 for index in (0, 1)]
    assert all(len(each["losses"]) == 30 and "give way" not in each["warnings"] for each in found)
    assert identical(first["weights"], ranks(2).run(node, settings, seeds)[0])


def spread_a_delta(folder, settings, count):
    """At a rate of zero and with no outer step, so that the shared weights should move by the mean delta."""
    changes = {"lr": 0.0, "outer_lr": 1.0, "outer_momentum": 0.0, "site_timeout": 60, "sync_delay": 4}
    with mock.patch.object(payloads, "SMALLEST_CHUNK", 60):
        trainee = prepare(probe(), Setup("ddp", SETTINGS | settings | changes))
        optimizer, generator = trainee.optimizer, torch.Generator().manual_seed(trainee.optimizer.site_seed)
        optimizer.synchronize()
        meet(folder, "joined", count)
        shared = optimizer.engine.strategy.shared.weights
        before, deltas = torch.cat(list(shared.values())), []
        for shard in shared:
            deltas.append(torch.randn(shard.info.numel, generator=generator))
            shard.weight().sub_(deltas[-1])
        with mock.patch.object(optimizer.site.limits, "limit", return_value=torch.tensor(1e9).double()):
            while optimizer.stats.run_steps < 64:
                train_step(trainee, batch(optimizer.site_seed + optimizer.stats.steps, 8))
    moved, sites = before - torch.cat(list(shared.values())), optimizer.stats.sites
    meet(folder, "trained", count)
    optimizer.release_model()
    return torch.cat(deltas), moved, sites


def test_what_the_second_hop_rounds_off_the_mean_is_fed_back(sites, tmp_path):
    for index, job in enumerate([sites.launch(index) for index in range(6)]):
        job.run(never_slow)
        job.start(spread_a_delta, tmp_path, sites.settings(index) | {"site_tokens": 64}, 6)

    deltas, moved, counts = zip(*sites.results(range(6)))
    mean = torch.stack(deltas).mean(0)
    assert set(counts) == {6} and list((tmp_path / "store").glob("*/offers/0/step-*-mean-1"))
    assert (moved[0] - mean).norm() < 0.02 * mean.norm(), "One rounding at 2 bits loses a third of the norm."


def end_with_a_delta_of_one(folder, settings, is_late):
    """At a rate of zero, so that nothing else moves the weights."""
    trainee = prepare(probe(), Setup("ddp", SETTINGS | settings | {"lr": 0.0, "site_timeout": 1, "wire_bits": 32}))
    optimizer, before = trainee.optimizer, whole_weights(trainee.optimizer.engine)
    optimizer.synchronize()
    meet(folder, "joined", 2)
    while optimizer.stats.run_steps < 12:
        train_step(trainee, batch(optimizer.site_seed, 8))
    for shard in optimizer.engine.shards:
        shard.weight().sub_(1)
    while is_late and not (folder / "end").exists():
        time.sleep(0.05)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.synchronize()
    (folder / "end").touch()
    trained = [shard.name for shard in optimizer.engine.shards]
    moved = torch.cat([(before[name] - whole_weights(optimizer.engine)[name]).flatten() for name in trained])
    kept = torch.cat([optimizer.engine.strategy.shared.delta(s.name, s.weight_span) for s in optimizer.engine.shards])
    trainee.close()
    return float(moved.min()), float(moved.max()), float(kept.mean()), sum("too late" in str(w.message) for w in caught)


def test_a_site_that_is_late_for_the_last_average_ends_with_it_and_keeps_its_delta(sites, tmp_path):
    for index, job in enumerate([sites.launch(0), sites.launch(1)]):
        job.run(never_slow)
        job.start(end_with_a_delta_of_one, tmp_path, sites.settings(index), index == 1)
    assert sites.results((0, 1)) == [pytest.approx((1, 1, 0, 0), abs=1e-4), pytest.approx((1, 1, 1, 1), abs=1e-4)]


def warm_up(optimizer):
    optimizer.param_groups[0]["lr"] = 0.01 * (optimizer.stats.steps + 1) / 2000


def test_a_site_in_its_own_warm_up_costs_the_other_no_work(sites, tmp_path):
    for index, job in enumerate([sites.launch(0), sites.launch(1)]):
        job.start(site, tmp_path, sites.settings(index), "ddp", 0, 40, 2, 0.02, warm_up if index else None)
    first, _ = found = sites.results((0, 1))
    assert_one_model(found, tmp_path)
    assert first["stats"].rejected_syncs == 0 and "unharmed" not in first["warnings"]
    assert first["losses"][-1] < first["losses"][0] - 1


def poison_own_weights(optimizer):
    if optimizer.stats.steps == 10 and not optimizer.stats.skipped_steps:
        optimizer.engine.shards[-1].weight().fill_(float("nan"))


def flip_a_shared_weight(step, optimizer):
    if optimizer.stats.steps == step and world_rank() == 1:
        next(iter(optimizer.engine.strategy.shared.weights.values()))[:1] += 0.001


@pytest.mark.parametrize("step", [25, 49])
def test_nan_at_one_site_and_a_flipped_bit_at_another_leave_the_run_unharmed(sites, tmp_path, step):
    """After step 49, only the last average can still notice."""
    jobs = [sites.launch(0), sites.launch(1, 2)]
    for index, fault in enumerate((poison_own_weights, partial(flip_a_shared_weight, step))):
        jobs[index].run(never_slow)
        jobs[index].start(site, tmp_path, sites.settings(index), "ddp", 0, 50, 2, 0.05, fault)
    first, second = sites.results((0, 1))
    assert identical(first["weights"], second["weights"]) and all(w.isfinite().all() for w in first["weights"].values())
    assert "unharmed" in first["warnings"] and "read from the store again" in second["warnings"]
    assert second["stats"].rejected_syncs >= 1 and second["stats"].repairs == 1


def test_ranks_wait_for_longer_than_their_process_groups_timeout(sites, tmp_path):
    with Cluster(1, 2, timeout=3) as patient:
        patient.run(prepare_site, {}, 0.0)
        patient.start(site, tmp_path, sites.settings(1), "fsdp2", 1, 10, 2)
        founder = sites.launch(0)
        time.sleep(8)
        founder.start(site, tmp_path, sites.settings(0), "ddp", 0, 10, 2)
        sites.jobs[1] = patient
        assert_one_model(sites.results((0, 1)), tmp_path)


def count_requests(folder, settings):
    trainee = prepare(probe(), Setup("ddp", SETTINGS | settings))
    optimizer, counts = trainee.optimizer, []
    optimizer.synchronize()
    meet(folder, "joined", 2)
    for step in range(40):
        time.sleep(0.1)
        train_step(trainee, batch(optimizer.site_seed + step, 8))
        counts.append((optimizer.site._client.reads, optimizer.site._client.writes))
    expected = store_traffic(optimizer.engine.plan, 2, 1).times(30)
    trainee.close()
    return [(last - tenth) / its for last, tenth, its in zip(counts[-1], counts[9], expected[2:])]


def test_sites_make_about_the_requests_that_they_announce(sites, tmp_path):
    for index, job in enumerate([sites.launch(0), sites.launch(1)]):
        job.start(count_requests, tmp_path, sites.settings(index))
    reads, writes = torch.tensor(sites.results((0, 1))).mean(0)
    assert 0.33 < reads < 3 and 0.8 < writes < 1.25
