"""Scripts that know nothing of sites, each run unchanged at two: one starts first, and the other late."""

import json
import time
from itertools import pairwise
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from transformers import TrainerCallback, get_linear_schedule_with_warmup

import fsdp_lowrank
from benchmarks.harness.sites import Sites
from lowrank_core import LowRankError
from lowrank_core.metrics import read_metrics
from lowrank_core.site_loaders import reorder
from lowrank_tools.cli import main
from lowrank_tools.training.probe import batch
from tests.huggingface import fresh, llama, make_trainer, route
from tests.stacks.test_stacks import launch

pytestmark = pytest.mark.slow
STEPS, LATE, RATE, BATCH = 80, 20, 5e-3, 4
"""The second site comes once the first has taken `LATE` steps."""


@pytest.fixture
def sites(tmp_path):
    with Sites(2, tmp_path / "store") as sites:
        yield sites


def samples(count, seed=0):
    """The first two tokens of each are its number."""
    tokens = batch(seed, count)
    tokens[:, 0], tokens[:, 1] = torch.arange(count) // 100, torch.arange(count) % 100
    return [{"input_ids": each, "labels": each} for each in tokens]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Record(TrainerCallback):
    """What a script does at each step, by the count that it keeps."""

    def __init__(self, folder, model, is_late):
        self.folder, self.is_late, self.batches, self.rates = folder, is_late, [], {}
        model.register_forward_pre_hook(self._note_batch, with_kwargs=True)

    def _note_batch(self, model, args, kwargs):
        if model.training:
            self.batches.append(tuple((100 * kwargs["input_ids"][:, 0] + kwargs["input_ids"][:, 1]).tolist()))

    def wait_for_its_turn(self):
        while self.is_late and not (self.folder / "late").exists():
            time.sleep(0.02)

    def step_ended(self, step, next_rate):
        self.rates[step] = next_rate
        if step == LATE:
            (self.folder / "late").touch()
        while step == LATE + 5 and not self.is_late and len(list(self.folder.glob("store/*/tickets/*"))) < 2:
            time.sleep(0.02)
        time.sleep(0.05)

    def on_step_end(self, args, state, control, optimizer, **more):
        self.step_ended(state.global_step, optimizer.param_groups[0]["lr"])


def with_trainer(folder, settings, name, data, options=None):
    with route(name, local_steps=4, **settings) as switch:
        model, output = llama(), folder / settings["site"]
        record = Record(folder, model, settings["site"] != settings["founder"])
        options = {"max_steps": STEPS, "save_steps": 25, "logging_steps": 10, **switch, **(options or {})}
        trainer = make_trainer(model, output, data, learning_rate=RATE, **options)
        trainer.add_callback(record)
        record.wait_for_its_turn()
        mean_loss = trainer.train().metrics["train_loss"]
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        if len(losses) > 3:  # Steps that were left out must not count as losses of zero.
            assert min(losses) <= mean_loss <= max(losses) == pytest.approx(losses[0], rel=0.1)
        trainer.save_model(output / "final")
    return record.batches, record.rates


def with_accelerate(folder, settings, name, data):
    """It has the loop of Hugging Face's examples."""
    with fresh(), fsdp_lowrank.enable(local_steps=4, **settings):
        accelerator, model = Accelerator(cpu=True), llama()
        record = Record(folder, model, settings["site"] != settings["founder"])
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
        scheduler = get_linear_schedule_with_warmup(optimizer, 0, STEPS * accelerator.num_processes)
        loader = DataLoader(data, BATCH, shuffle=not isinstance(data, Stream))
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        record.wait_for_its_turn()
        completed = 0
        for _ in range(1 if isinstance(data, Stream) else 3):
            model.train()
            for each in loader:
                accelerator.backward(model(**each).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                completed += 1
                record.step_ended(optimizer.optimizer.stats.run_steps, scheduler.get_last_lr()[0])
                if completed >= STEPS:
                    break
        accelerator.wait_for_everyone()
        accelerator.unwrap_model(model).save_pretrained(folder / settings["site"] / "final")
    return record.batches, record.rates


def run_twice(sites, folder, script, *arguments, ranks=1):
    for index, job in enumerate([sites.launch(0, ranks), sites.launch(1, ranks)]):
        job.start(script, folder, sites.settings(index), *arguments)
    return sites.results((0, 1))


def assert_same_file(folder, name):
    first, second = (safetensors.torch.load_file(folder / f"site {index}" / name) for index in (0, 1))
    assert first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(
    ("script", "name", "kind", "ranks"),
    [
        (with_trainer, "ddp", "list", 2),
        (with_trainer, "zero2", "stream", 1),
        (with_accelerate, "ddp", "list", 1),
        (with_accelerate, "ddp", "stream", 1),
    ],
)
def test_sites_read_other_batches_follow_one_schedule_and_save_one_model(sites, tmp_path, script, name, kind, ranks):
    data = Stream(samples(2000)) if kind == "stream" else samples(30 * BATCH * ranks)
    (batches, rates), (late_batches, late_rates) = run_twice(sites, tmp_path, script, name, data, ranks=ranks)
    assert_same_file(tmp_path, "final/model.safetensors")
    assert max(rates) == STEPS and STEPS <= max(late_rates) <= STEPS + 4 * (script is with_accelerate)
    assert min(late_rates) >= LATE - 4 and 20 < len(late_batches) <= STEPS - LATE + 8
    for step, rate in late_rates.items():
        assert rate == pytest.approx(RATE * max(0, 1 - step / STEPS), abs=1e-9)
    assert len(set(batches) & set(late_batches[1:])) <= 2 * (kind == "stream")
    assert script is with_accelerate or (tmp_path / "site 1/checkpoint-80").exists()


def test_a_stream_that_is_a_sites_own_is_read_whole(sites, tmp_path):
    for index, job in enumerate([sites.launch(0), sites.launch(1)]):
        job.start(with_trainer, tmp_path, sites.settings(index), "ddp", Stream(samples(2000, index)), {"max_steps": 40})
    first, second = (batches for batches, _ in sites.results((0, 1)))
    assert all(after[0] - before[0] == BATCH for each in (first, second) for before, after in pairwise(each[1:]))
    assert second[1][0] == BATCH


def with_other_epochs(folder, settings):
    (folder / "late").touch()
    with_trainer(folder, settings, "ddp", samples(16), {"max_steps": -1, "num_train_epochs": 1})
    with pytest.raises(LowRankError, match=r"epochs come to 2 steps, and the founder's to 4\. Set max_steps to 4"):
        options = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 8}
        with_trainer(folder, settings | {"site": "larger"}, "ddp", samples(16), options)


def test_epochs_that_come_to_another_number_of_steps_are_named(sites, tmp_path):
    sites.launch(0).run(with_other_epochs, tmp_path, sites.settings(0))


def after_the_end_and_with_the_best_model(folder, settings):
    (folder / "late").touch()
    with_trainer(folder, settings, "ddp", samples(64), {"max_steps": 12})
    with_trainer(folder, settings | {"site": "site 1"}, "ddp", samples(64), {"max_steps": 12})
    options = {"max_steps": 24, "save_steps": 16, "eval_strategy": "steps", "eval_steps": 16}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    with_trainer(folder, settings | {"site": "best", "site_timeout": 0.2}, "ddp", samples(64), options)


def test_a_site_that_comes_after_the_end_saves_the_same_model_and_a_best_model_stays_loaded(sites, tmp_path):
    sites.launch(0).run(after_the_end_and_with_the_best_model, tmp_path, sites.settings(0))
    assert_same_file(tmp_path, "final/model.safetensors")
    best, final = ((tmp_path / f"best/{name}/model.safetensors").read_bytes() for name in ("checkpoint-16", "final"))
    assert best == final != (tmp_path / "best/checkpoint-24/model.safetensors").read_bytes()


def with_torchtitan(folder, settings):
    is_late, inputs = settings["site"] != settings["founder"], []
    log, stock = folder / "0/log.jsonl", torch.nn.Embedding.forward

    def forward(embedding, tokens):
        inputs.append(tuple(tokens[0].tolist()))
        time.sleep(0.1)
        while len(inputs) == LATE and not is_late and len(list(folder.glob("store/*/tickets/*"))) < 3:
            time.sleep(0.02)
        return stock(embedding, tokens)

    while is_late and (not log.exists() or len(log.read_text().splitlines()) < LATE - 1):
        time.sleep(0.02)
    flags = [f"--set={key}={value}" for key, value in (settings | {"local_steps": 4}).items()]
    arguments = [folder / settings["site"][-1], "1x1x1 --training.steps 50 --training.local_batch_size 2"]
    with (
        mock.patch.object(torch.nn.Embedding, "forward", forward),
        mock.patch("tests.stacks.test_stacks.main", lambda command: main([command[0], *flags, *command[1:]])),
    ):
        launch("titan", True, *arguments)
    return inputs


@pytest.mark.stacks
def test_torchtitan_at_two_sites(sites, tmp_path):
    first, late = run_twice(sites, tmp_path, with_torchtitan)
    logs = [(tmp_path / f"{index}/log.jsonl").read_text().splitlines() for index in (0, 1)]
    steps, late_steps = ([json.loads(line)["step"] for line in log] for log in logs)
    assert steps[-1] == late_steps[-1] == 50 and late_steps[0] >= LATE - 4 and len(late_steps) > 15
    assert len(set(first) & set(late[1:])) <= 2
    torch.testing.assert_close(*(torch.load(tmp_path / f"{index}/ended-0.pt") for index in (0, 1)), atol=0, rtol=0)


def command(arguments):
    dist.destroy_process_group()
    return main(arguments)


def test_lowrank_train_reads_other_data_at_each_site_and_its_export_loads_in_transformers(sites, tmp_path, text):
    from transformers import AutoModelForCausalLM

    for index, job in enumerate([sites.launch(0), sites.launch(1)]):
        flags = ["--model", "micro", "--vocabulary", "300", "--backend", "fsdp2", "--steps", "150", "--batch-size", "2"]
        flags += ["--output", str(tmp_path / f"site {index}/run"), "--eval-sequences", "8", "--log-every", "1"]
        settings = [f"--set={key}={value}" for key, value in (sites.settings(index) | {"local_steps": 5}).items()]
        job.start(command, ["train", str(text), *flags, *settings])
    assert sites.results((0, 1)) == [0, 0]
    assert_same_file(tmp_path, "run/model/model.safetensors")
    rows = [read_metrics(tmp_path / f"site {index}/run/metrics.jsonl").rows for index in (0, 1)]
    assert rows[0][-1]["valid_loss"] == rows[1][-1]["valid_loss"] and rows[0][-1]["sites"] == 2
    assert rows[0][-1]["loss"] != rows[1][-1]["loss"]

    saved, exported = tmp_path / "site 0/run/model", tmp_path / "exported"
    assert main(["export", sites.store, str(exported), "--shard-size", "100kB"]) == 0
    (exported / "config.json").write_text((saved / "config.json").read_text())
    models = [AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (saved, exported)]
    torch.testing.assert_close(*models, atol=0, rtol=0)
    assert (exported / "model.safetensors.index.json").exists()


@pytest.mark.parametrize("kind", ["sequential", "subset", "weighted", "distributed"])
def test_a_reordered_loader_draws_the_samples_that_its_sampler_allows(kind):
    def epoch(seed):
        torch.manual_seed(0)
        samplers = {
            "sequential": SequentialSampler(range(40)),
            "subset": SubsetRandomSampler(range(20)),
            "weighted": WeightedRandomSampler([1] * 20 + [0] * 20, 20, replacement=False),
            "distributed": DistributedSampler(range(40), num_replicas=1, rank=0),
        }
        loader = DataLoader(range(40), 4, sampler=samplers[kind])
        for _ in range(2):
            reorder(loader, seed, 0, is_for_training=True)
        return torch.cat(list(loader)).tolist()

    assert epoch(1) == epoch(1) != epoch(2)
    assert sorted(epoch(1)) == list(range(40 if kind in ("sequential", "distributed") else 20))
