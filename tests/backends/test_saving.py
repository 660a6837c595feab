"""Saves in the background, what a load opens, and the way back to an earlier save."""

import threading
import warnings
from unittest import mock

import pytest
import torch.distributed as dist

import fsdp_lowrank
from benchmarks.faults import kill_while_saving
from lowrank_core import LowRankError
from lowrank_core.storage import checkpoint, files, folders, writing
from lowrank_tools.training.probe import Probe
from tests.layouts import cases, everything, identical, probe, train


def train_while_the_disk_stalls(backend, node_size, folder):
    trainee, disk_is_ready = probe(backend, node_size, dtype="bf16"), threading.Event()
    train(trainee, range(2))
    at_the_save, extra = everything(trainee), {"seen": [1]}
    with mock.patch.object(writing, "write_durably", lambda *a: disk_is_ready.wait(30) and files.write_durably(*a)):
        save = trainee.save(folder, extra, wait=False)
        extra["seen"].append(2)
        train(trainee, range(2, 4))
        assert not save.whole.done()
        disk_is_ready.set()
        save.whole.result(30)  # With no call of wait(), as when a job is killed later.
    resumed = probe(backend, node_size, Probe(seed=1), "bf16")
    assert resumed.load(folder) == {"seen": [1]}
    return identical(everything(resumed), at_the_save)


@cases("2", "2x2", backends=("zero2", "zero3", "fsdp2"))
def test_training_goes_on_during_a_save_and_does_not_change_it(ranks, tmp_path, backend, world, node_size):
    assert all(ranks(world).run(train_while_the_disk_stalls, backend, node_size, tmp_path / "save"))


def fail_in_the_background(folder):
    trainee = probe("ddp")
    train(trainee, [0])
    trainee.save(folder, {})
    train(trainee, [1])
    write = mock.Mock(side_effect=OSError("no space")) if dist.get_rank() else files.save_with_checksums
    with mock.patch.object(writing, "save_with_checksums", write), pytest.raises(LowRankError, match="no space"):
        trainee.save(folder, {}, wait=False).wait()
    trainee.load(folder)
    return trainee.optimizer.stats.steps


def test_a_failure_in_the_background_is_raised_on_every_rank_and_spares_the_last_save(ranks, tmp_path):
    assert ranks(2).run(fail_in_the_background, tmp_path) == [1, 1] and not list(tmp_path.glob(".*.partial"))


def files_opened(backend, node_size, folder):
    trainee, read = probe(backend, node_size), mock.Mock(wraps=files.read_file)
    train(trainee, [0])
    trainee.save(folder, {})
    with mock.patch.object(checkpoint, "read_file", read), mock.patch.object(folders, "read_file", read):
        trainee.load(folder)
    return len({call.args[0] for call in read.call_args_list})


@cases("2x2", backends=("zero3", "fsdp2"))
def test_on_the_same_layout_a_rank_opens_only_its_own_file(ranks, tmp_path, backend, world, node_size):
    assert ranks(world).run(files_opened, backend, node_size, tmp_path / "save") == [1] * world


def save_three_times(backend, root):
    trainee = probe(backend)
    for step, name in enumerate("cab"):
        train(trainee, [step])
        trainee.model.save_checkpoint(root, name) if backend == "zero2" else trainee.save(root / name, {})


def load_the_newest(backend, root):
    trainee = probe(backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if backend == "zero2":
            trainee.model.load_checkpoint(root)
        else:
            fsdp_lowrank.load_checkpoint(root, trainee.optimizer)
    return trainee.optimizer.stats.steps, any("Going back" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("backend", ["zero2", "fsdp2"])
def test_a_folder_of_saves_gives_the_newest_good_one_with_a_warning(ranks, tmp_path, backend):
    ranks(2).run(save_three_times, backend, tmp_path)
    assert ranks(2).run(load_the_newest, backend, tmp_path)[0] == (3, False)
    damaged = max((tmp_path / "b").glob("*optim_states.pt"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert ranks(2).run(load_the_newest, backend, tmp_path) == [(2, True), (2, False)]


@pytest.mark.slow
def test_kills_while_saving_into_one_folder_leave_the_newest_whole_save(tmp_path):
    assert kill_while_saving(tmp_path, 4)["newest whole save loaded"] == 4
