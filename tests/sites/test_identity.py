"""Who may join a run, and what it is told. Sites take turns in this one process, so each outlives the last."""

import asyncio
import logging
import shutil
import tarfile
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.codecs.levels import LEVELS
from lowrank_core.log import logger
from lowrank_core.planning.payloads import Payload
from lowrank_core.planning.syncs import Fragment
from lowrank_core.sites import follower, site
from lowrank_core.spans import Span
from lowrank_tools.cli import main
from lowrank_tools.stored_run import open_run
from tests.backends.stored_runs import Deep

STORED = Path(__file__).parents[1] / "backends/checkpoints"


def identical(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


class Job:
    def __init__(self, url, name="paris", seed=0, model=None, checkpoint=None, **settings):
        self.model, self.first_batch = model or Deep(seed), 1000 * seed
        defaults = {"lr": 0.01, "local_steps": 4, "store": url, "site": name, "founder": "paris", "site_timeout": 0.2}
        self.optimizer = fsdp_lowrank.wrap(self.model, **defaults | settings)
        if checkpoint:
            fsdp_lowrank.load_checkpoint(checkpoint, self.optimizer)

    def train(self, steps):
        for _ in range(steps):
            generator = torch.Generator().manual_seed(self.first_batch + self.optimizer.stats.steps)
            self.model(torch.randint(11, (64,), generator=generator)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def synchronize(self):
        self.optimizer.synchronize()
        return self

    def save(self, folder):
        fsdp_lowrank.save_checkpoint(folder, self.optimizer)
        return self

    def die(self):
        self.optimizer.release_model()
        return self

    def weights(self):
        return {
            name: each.detach().clone() for name, each in (*self.model.named_parameters(), *self.model.named_buffers())
        }

    def shared_weights(self):
        with self.optimizer.shared_weights():
            return self.weights()


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture
def said(caplog):
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "lowrank"):
        yield caplog
    logger.removeHandler(caplog.handler)


def exported(url, folder, *flags):
    assert main(["export", url, str(folder), *flags]) == 0
    return {k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()}


def test_a_fresh_site_goes_on_from_the_store_alone_and_is_told(url, tmp_path, capsys, said, monkeypatch):
    monkeypatch.setattr(site, "WORD_SECONDS", 0.05)
    first = Job(url, wire_bits=32).train(70).synchronize().die()
    assert "founds the run" in said.text and "GB of downloads" in said.text
    assert "snapshots/0/0-manifest" not in asyncio.run(keys(url, "snapshots/0"))
    assert identical(exported(url, tmp_path / "model", "--shard-size", "1kB"), first.weights())
    with pytest.warns(UserWarning, match="own weights give way to those of the run .* founded by 'paris'"):
        fresh = Job(url, "lima", seed=1, founder=None, wire_bits=32).synchronize()
    assert identical(fresh.weights(), first.weights()) and fresh.optimizer.stats.run_steps == 70
    fresh.train(30).synchronize().die()

    capsys.readouterr()
    assert main(["status", url]) == 0
    heading, _, _, paris, lima = capsys.readouterr().out.splitlines()
    assert f"founded by paris, is at step {fresh.optimizer.stats.run_steps}" in heading
    assert fresh.optimizer.stats.run_steps >= 100 and "70.0%" in paris and "30.0%" in lima
    assert "do not wait for it" in paris and " ms " in lima and "synchronized at step" in lima


async def keys(url, folder):
    store, _ = await open_run(url)
    return await store.list(folder)


def test_the_export_of_a_run_that_is_under_way_has_its_shared_weights(tmp_path, capsys):
    job = Job(url := str(tmp_path / "store"), bits=0.8, sync_delay=1).train(41)
    with pytest.raises(LowRankError, match="taken this one's place"):
        resumed = Job(url, checkpoint=job.save(tmp_path / "saved") and tmp_path / "saved", bits=0.8).synchronize()
        job.train(8)
    weights = exported(url, tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").exists()
    resumed.optimizer.site.abandon()
    assert identical(weights, resumed.synchronize().shared_weights())
    assert main(["export", url, str(tmp_path / "model")]) == 2 and "exists already" in capsys.readouterr().err
    assert main(["status", str(tmp_path / "typo")]) == 2 and not (tmp_path / "typo").exists()
    assert main(["status", str(tmp_path)]) == 2 and "holds no run" in capsys.readouterr().err


def test_a_checkpoint_keeps_its_unsent_work_unless_that_was_sent_afterwards(tmp_path):
    url = str(tmp_path / "store")
    job = Job(url).train(10).save(tmp_path / "old").train(12).synchronize().train(1)
    own = job.save(tmp_path / "new").die().weights()
    resumed = Job(url, checkpoint=tmp_path / "new").synchronize()
    assert torch.equal(resumed.weights()["embedding.weight"], own["embedding.weight"])
    assert not torch.equal(resumed.shared_weights()["embedding.weight"], own["embedding.weight"])
    resumed.die()
    for name, checkpoint in (("paris", "old"), ("lima", "new")):
        other = Job(url, name, checkpoint=tmp_path / checkpoint).synchronize()
        assert identical(other.weights(), other.shared_weights()) and other.die().optimizer.stats.run_steps >= 22


def test_a_checkpoint_of_another_run_is_refused_however_far_that_was(tmp_path):
    Job(str(tmp_path / "earlier")).train(40).save(tmp_path / "saved").die()
    live = Job(url := str(tmp_path / "store"), seed=1).train(5).synchronize()
    before = live.weights()
    with pytest.raises(LowRankError, match=r"has loaded a checkpoint of the run \w+, and .* holds the run \w+"):
        Job(url, checkpoint=tmp_path / "saved").train(1)
    assert identical(exported(url, tmp_path / "model"), before) and live.train(3).optimizer.stats.run_steps == 8


def with_frozen_embedding(seed, dtype=torch.float32):
    model = Deep(seed).to(dtype)
    model.embedding.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"founder": "lima"}, "the setting 'founder' is lima here, and paris there"),
        ({"local_steps": 5}, "the setting 'local_steps' is 5 here, and 4 there"),
        ({"bits": 0.9}, "the bytes of a step"),
        ({"model": Deep(0)}, "the model is"),
        ({"model": with_frozen_embedding(1)}, "The frozen weight embedding.weight is not that of the run"),
    ],
)
def test_a_site_of_another_run_is_refused_by_name(tmp_path, changes, words):
    Job(url := str(tmp_path), model=with_frozen_embedding(0)).train(2).die()
    other = Job(url, "lima", **{"model": with_frozen_embedding(0)} | changes)
    before = other.weights()
    with pytest.raises(LowRankError, match=words):
        other.train(1)
    assert identical(other.weights(), before)


def test_frozen_weights_may_have_another_dtype(tmp_path):
    Job(url := str(tmp_path), model=with_frozen_embedding(0)).train(2).die()
    with pytest.warns(UserWarning, match="give way"):
        Job(url, "lima", model=with_frozen_embedding(0, torch.bfloat16)).train(2).die()


def test_another_secret_no_secret_and_no_founder_are_refused(tmp_path, monkeypatch):
    with pytest.raises(LowRankError, match=r"holds no run.*set 'founder'"):
        Job(url := str(tmp_path), founder=None).train(1)
    Job(url).train(1).die()
    monkeypatch.setenv("LOWRANK_SECRET", "some other long secret")
    with pytest.raises(LowRankError, match="run was written with another LOWRANK_SECRET"):
        Job(url, "lima").train(1)
    monkeypatch.delenv("LOWRANK_SECRET")
    with pytest.raises(LowRankError, match="openssl rand"):
        Job(url)


class WithBuffers(Deep):
    def __init__(self, seed):
        super().__init__(0)
        self.register_buffer("features", torch.randn(11, generator=torch.Generator().manual_seed(seed)))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, tokens):
        self.passes += 1
        return super().forward(tokens) * self.features.square().mean()


def test_a_site_with_other_buffers_gets_those_of_the_last_average_and_is_told(tmp_path):
    first = Job(url := str(tmp_path / "store"), model=WithBuffers(0)).train(6).synchronize().die()
    with pytest.warns(UserWarning, match="buffers give way to the run's: features, passes"):
        second = Job(url, "lima", model=WithBuffers(1)).synchronize().die()
    assert identical(second.weights(), first.weights()) and second.model.passes == 6
    assert identical(exported(url, tmp_path / "model"), first.weights())


@pytest.mark.slow
def test_a_site_that_reads_anothers_batches_stops(tmp_path):
    Job(url := str(tmp_path)).train(30).synchronize().die()
    with pytest.raises(LowRankError, match=r"reads the same batches as the site 'paris'.*site_seed"):
        Job(url, "lima").train(10)
    own = Job(url, "lima")
    own.first_batch = own.optimizer.site_seed
    own.train(30).die()


def test_the_budget_changes_with_the_store_and_the_run_goes_on(tmp_path):
    first = Job(str(tmp_path / "first"), bits=4).train(9)
    with pytest.raises(LowRankError, match="a new 'store'"):
        first.optimizer.set_bits(2)
    saved = first.synchronize().save(tmp_path / "saved").die().weights()
    second = Job(str(tmp_path / "second"), seed=1, checkpoint=tmp_path / "saved", bits=2).synchronize()
    assert identical(second.weights(), saved)
    stats = second.train(8).synchronize().die().optimizer.stats
    assert (stats.run_steps, stats.budgets, stats.site_names) == (17, {0: 4, 9: 2}, ("paris",))
    assert second.optimizer.meter.logs(stats, "a trainer")["lowrank_bits"] < 2


def test_a_checkpoint_of_a_site_at_a_lighthouse_founds_a_run_that_its_like_can_join(tmp_path):
    """Version 2 saved it after 18 steps, beside the own and the shared weights that it then had."""
    with tarfile.open(STORED / "version-2-site.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    saved = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    own, shared = ({k[len(kind) :]: v for k, v in saved.items() if k.startswith(kind)} for kind in ("own ", "shared "))
    founder = Job(url := str(tmp_path / "store"), seed=5, checkpoint=tmp_path / "checkpoint").synchronize()
    assert identical(founder.weights(), own) and identical(exported(url, tmp_path / "model"), shared)
    assert founder.train(6).synchronize().die().optimizer.stats.run_steps == 24
    assert identical(
        Job(url, "lima", checkpoint=tmp_path / "checkpoint").synchronize().die().weights(), founder.weights()
    )


@pytest.mark.slow
def test_a_store_that_has_lost_or_damaged_objects_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "LOST_AFTER", 1)
    Job(str(tmp_path / "store")).train(9).synchronize().save(tmp_path / "saved").die()
    for name, pattern, words in (
        ("cut", "*/offers/1/step-2-*-0", "offers/1/step-2-1-0 .* is cut"),
        ("expired", "*/offers/1/step-2-*-0", "has lost .*offers/1/step-2-1-0, and no snapshot replaces it"),
        ("rolled back", "*/commits/??", "lacks commit"),
    ):
        for path in shutil.copytree(tmp_path / "store", tmp_path / name).glob(pattern):
            path.write_bytes(path.read_bytes()[:-1]) if name == "cut" else path.unlink()
        with pytest.raises(LowRankError, match=words):
            Job(str(tmp_path / name), checkpoint=tmp_path / "saved" if name == "rolled back" else None).train(1)


@pytest.mark.slow
def test_under_enable_a_late_site_takes_its_first_gradient_on_the_runs_weights(tmp_path):
    first = Job(url := str(tmp_path)).train(40).synchronize().die()
    tokens = torch.arange(11)
    with fsdp_lowrank.enable(local_steps=4, store=url, site="lima", site_timeout=0.2):
        model = Deep(1)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(4):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                loss = model(tokens)
            assert step or (loss == first.model(tokens) and "give way" in str(caught[0].message))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.stats.run_steps == 44
    optimizer.detach()


def test_weights_that_a_script_loads_never_replace_the_shared_ones_behind_the_log(tmp_path):
    job = Job(url := str(tmp_path / "store")).train(8)
    job.model.load_state_dict(Deep(1).state_dict())
    assert identical(job.train(8).synchronize().die().weights(), exported(url, tmp_path / "model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"local_steps": 60}, torch.float32),
        ({"rule": "muon", "offload": True}, torch.bfloat16),
        ({"local_steps": None, "wire_bits": 32}, torch.float64),
    ],
    ids=["empty parts", "offload in bf16", "every step in fp64"],
)
def test_a_fresh_site_and_the_export_get_the_same_bits_with_any_settings(tmp_path, settings, dtype):
    first = Job(url := str(tmp_path / "store"), model=Deep(0).to(dtype), **settings).train(62).synchronize().die()
    with pytest.warns(UserWarning, match="give way"):
        fresh = Job(url, "lima", model=Deep(1).to(dtype), **settings).synchronize().die()
    assert identical(fresh.weights(), first.weights())
    assert identical(
        {name: each.to(dtype) for name, each in exported(url, tmp_path / "model").items()}, first.weights()
    )


def test_a_store_of_version_1_opens_whole(tmp_path):
    """It is never made again. It has five sites' syncs and an average."""
    with tarfile.open(STORED / "version-1-store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    url = str(tmp_path / "store")
    assert identical(exported(url, tmp_path / "model"), expected)
    with pytest.warns(UserWarning, match="give way"):
        job = Job(url, "lima", seed=9, founder=None, bits=0.8).synchronize()
    assert identical(job.weights(), expected) and job.train(5).synchronize().die().optimizer.stats.run_steps >= 17


def test_chunks_keep_the_layout_of_version_1():
    def chunks(numel):
        return Payload.of_sync([Fragment("weight", Span(0, numel), 2, 1.0, LEVELS)], 0).chunks

    assert [chunks(numel) for numel in (64, 10**6, 10**7, 10**8, 10**9)] == [1, 1, 10, 16, 68]
