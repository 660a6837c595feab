"""Resuming, resizing, and checkpoints that cannot be used."""

import copy
import json
import resource
import shutil
import signal
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.rules import adam, cores
from lowrank_core.storage import migrations
from lowrank_core.storage.files import read_file
from lowrank_core.storage.pieces import save_piece
from lowrank_tools.training.probe import Probe
from tests.backends import stored_runs
from tests.layouts import DISTINCT, cases, everything, identical, probe, train

DEFAULTS = {"wire_bits": None, "refresh_every": None, "max_grad_norm": 0.3}
FIXTURES = Path(__file__).parent / "checkpoints"


def save_own(trainee, folder):
    trainee.save(folder, {"note": "kept"})


def load_own(trainee, folder):
    assert trainee.load(folder) == {"note": "kept"}


def save_distributed(trainee, folder):
    model, optimizer = get_state_dict(trainee.model, trainee.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def load_distributed(trainee, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(trainee.model, trainee.optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        trainee.model, trainee.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def save_plain(trainee, folder):
    torch.save([trainee.model.state_dict(), trainee.optimizer.state_dict()], f"{folder}-{dist.get_rank()}.pt")


def load_plain(trainee, folder):
    model, optimizer = torch.load(f"{folder}-{dist.get_rank()}.pt", weights_only=True)
    trainee.model.load_state_dict(model)
    trainee.optimizer.load_state_dict(optimizer)


def resumes_exactly(backend, node_size, dtype, folder, save, load):
    """Three stops in a row are before, at and after a refresh of each basis. Step 16 also adapts the schedule."""
    stops, straight = (14, 15, 16), probe(backend, node_size, dtype=dtype, **DEFAULTS)
    for first, stop in zip((0, *stops), stops):
        train(straight, range(first, stop))
        save(straight, folder / str(stop))
    train(straight, range(16, 19))
    for stop in stops:
        resumed = probe(backend, node_size, Probe(seed=1), dtype, **DEFAULTS)
        load(resumed, folder / str(stop))
        train(resumed, range(stop, 19))
        assert identical(everything(resumed), everything(straight)), stop
        assert resumed.optimizer.stats.steps == 19
    return True


@cases("1", "2", "3", "2x2")
def test_resume_is_bit_identical(ranks, tmp_path, backend, world, node_size):
    dtype = "bf16" if world % 2 == 0 else "fp32"
    assert all(ranks(world).run(resumes_exactly, backend, node_size, dtype, tmp_path, save_own, load_own))


@cases("2x2", backends=("fsdp2", "fsdp1", "ddp"))
@pytest.mark.slow
def test_resume_through_distributed_checkpoint(ranks, tmp_path, backend, world, node_size):
    route = (save_distributed, load_distributed)
    assert all(ranks(world).run(resumes_exactly, backend, node_size, "fp32", tmp_path, *route))


@cases("3", backends=("fsdp2", "ddp"))
@pytest.mark.slow
def test_resume_through_plain_state_dicts(ranks, tmp_path, backend, world, node_size):
    assert all(ranks(world).run(resumes_exactly, backend, node_size, "fp32", tmp_path, save_plain, load_plain))


def leg(backend, node_size, source, steps, target, rule="adam"):
    """`source` and `target` may hold {rank}, for ranks with disks of their own.

    Under the rule "adam", the number of nodes changes no loss.
    """
    trainee = probe(backend, node_size, Probe(seed=int(source is not None)), refresh_every=None, rule=rule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if source:
            load_own(trainee, Path(str(source).format(rank=dist.get_rank())))
    losses = train(trainee, steps)
    save_own(trainee, Path(str(target).format(rank=dist.get_rank())))
    return losses, [str(warning.message) for warning in caught if "residual" in str(warning.message)]


def mean_losses(results):
    return torch.tensor([losses for losses, _ in results]).mean(0).tolist()


@pytest.mark.slow
def test_resizing_and_changing_the_back_end_continue_the_same_run(ranks, tmp_path):
    legs = [(2, "zero2", 1), (3, "zero3", 1), (1, "ddp", 1), (4, "fsdp2", 2), (3, "fsdp1", 1), (4, "zero1", 2)]
    straight, losses = mean_losses(ranks(1).run(leg, "ddp", 1, None, range(18), tmp_path / "straight")), []
    for index, (world, backend, node_size) in enumerate(legs):
        source, steps = tmp_path / str(index - 1) if index else None, range(3 * index, 3 * index + 3)
        results = ranks(world).run(leg, backend, node_size, source, steps, tmp_path / str(index))
        assert not results[0][1]
        losses += mean_losses(results)
    assert losses == pytest.approx(straight, rel=1e-3)


@pytest.mark.slow
def test_nodes_resume_from_their_own_disks_and_a_new_one_from_a_copy(ranks, tmp_path):
    straight = mean_losses(ranks(1).run(leg, "ddp", 1, None, range(10), tmp_path / "straight"))
    ranks(2).run(leg, "zero2", 1, None, range(5), tmp_path / "disk{rank}/save")
    shutil.copytree(tmp_path / "disk1", tmp_path / "disk2")
    results = ranks(3).run(leg, "zero2", 1, tmp_path / "disk{rank}/save", range(5, 10), tmp_path / "end")
    assert not results[0][1] and mean_losses(results) == pytest.approx(straight[5:], rel=1e-3)

    ((losses, (warning,)),) = ranks(1).run(leg, "ddp", 1, tmp_path / "disk0/save", range(5, 10), tmp_path / "end")
    assert "nodes [1]" in warning and losses == pytest.approx(straight[5:], rel=0.02)


def refusal(backend, folder, changes):
    trainee = probe(backend, model=Probe(width=changes.pop("width", 35)), refresh_every=None, **changes)
    before = everything(trainee)
    with pytest.raises(LowRankError) as caught:
        trainee.load(folder)
    assert identical(before, everything(trainee))
    train(trainee, [0])
    return str(caught.value)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def zero_some_weights(path):
    data = path.read_bytes()
    weights = read_file(path)["lowrank"]["weights"]["embedding.weight"]["values"][:50].numpy().tobytes()
    path.write_bytes(data.replace(weights, bytes(len(weights))))


def from_the_future(path):
    saved = torch.load(path)
    saved["lowrank"]["format_version"] += 1
    torch.save(saved, path)


def with_an_object(path):
    torch.save(torch.load(path) | {"object": Probe()}, path)


@pytest.mark.parametrize("backend", ["zero2", "fsdp2"])
@pytest.mark.parametrize(
    ("damage", "changes", "message"),
    [
        (truncate, {}, "truncated or damaged"),
        (zero_some_weights, {}, "truncated or damaged"),
        (from_the_future, {}, "Upgrade lowrank"),
        (with_an_object, {}, "does not unpickle"),
        (None, {"width": 36}, "different model"),
        (None, {"rank": 6}, "has rank 5 in the checkpoint and 6 now"),
    ],
)
def test_an_unusable_checkpoint_is_refused_on_all_ranks_and_changes_nothing(
    ranks, tmp_path, backend, damage, changes, message
):
    ranks(2).run(leg, backend, 1, None, range(1), tmp_path / "save", "eigen")
    if damage:
        damage(max((tmp_path / "save").glob("*optim_states.pt")))
    assert all(message in text for text in ranks(2).run(refusal, backend, tmp_path / "save", changes))


def save_on_a_full_disk(backend, folder):
    trainee = probe(backend)
    train(trainee, [0])
    save_own(trainee, folder)
    train(trainee, [1])
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000 if dist.get_rank() else limit[0], limit[1]))
    try:
        with pytest.raises(LowRankError, match="Free some space"):
            save_own(trainee, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    load_own(trainee, folder)
    return trainee.optimizer.stats.steps


@pytest.mark.parametrize("backend", DISTINCT)
def test_a_full_disk_leaves_the_last_checkpoint_whole(ranks, tmp_path, backend):
    assert ranks(2).run(save_on_a_full_disk, backend, tmp_path / "save") == [1, 1]
    assert not list(tmp_path.rglob("*.partial"))


def save_after(backend, steps, folder, clock_error=0, killed_rank=None):
    """`killed_rank` never gets to rename its files."""
    trainee = probe(backend)
    train(trainee, range(steps))
    rename = mock.Mock(side_effect=OSError("killed")) if dist.get_rank() == killed_rank else Path.replace
    with (
        mock.patch.object(time, "time_ns", return_value=time.time_ns() + clock_error * 10**9),
        mock.patch.object(Path, "replace", rename),
        pytest.raises((OSError, LowRankError), match="killed") if killed_rank is not None else nullcontext(),
    ):
        save_own(trainee, Path(str(folder).format(rank=dist.get_rank())))


def steps_in(backend, folder):
    trainee = probe(backend)
    load_own(trainee, Path(str(folder).format(rank=dist.get_rank())))
    return trainee.optimizer.stats.steps


@pytest.mark.parametrize("backend", ["zero2", "ddp"])
@pytest.mark.parametrize("damage", [None, truncate], ids=["whole", "truncated"])
def test_a_stale_file_from_a_clock_that_ran_ahead_does_not_hide_a_new_save(ranks, tmp_path, backend, damage):
    ranks(3).run(save_after, backend, 1, tmp_path / "save", 3600)
    if damage:
        damage(max((tmp_path / "save").glob("*optim_states.pt")))
    ranks(2).run(save_after, backend, 2, tmp_path / "save")
    assert ranks(2).run(steps_in, backend, tmp_path / "save") == [2, 2]


@pytest.mark.parametrize("backend", ["zero2", "ddp"])
@pytest.mark.parametrize("place", ["save", "disk{rank}/save"], ids=["one disk", "own disks"])
def test_kills_between_two_ranks_renames_leave_the_newest_save_whole(ranks, tmp_path, backend, place):
    for steps, killed_rank in [(1, 0), (2, 1), (3, 1), (4, None)]:
        ranks(2).run(save_after, backend, steps, tmp_path / place, -3600 * steps, killed_rank)
        assert ranks(2).run(steps_in, backend, tmp_path / place) == [steps] * 2
    assert not list(tmp_path.rglob("*.partial"))


def tiny_run():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 6), torch.nn.Linear(6, 5))
    optimizer = fsdp_lowrank.wrap(
        model, lr=0.01, eps=1e-4, scale=0.7, embedding_scale=2, rank=2, wire_bits=32, compress=["weight"]
    )

    def step():
        loss = (model(torch.arange(9)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return optimizer, step


@contextmanager
def rule_of_the_first_release():
    """With the step sizes that it had, its stored losses show that the state still means what it meant."""
    with (
        mock.patch.object(cores, "shortening", lambda rank, side: min(max(side / (2 * rank), 1), 4)),
        mock.patch.object(adam, "drift", lambda cores, exp_avg: None),
    ):
        yield


@rule_of_the_first_release()
def test_format_version_1_still_loads_whole():
    """The fixture is `tiny_run` after 5 steps, saved with the losses of its next 3. It is never made again."""
    optimizer, step = tiny_run()
    extra = fsdp_lowrank.load_checkpoint(FIXTURES / "version-1", optimizer)
    saved = migrations.upgrade(read_file(next((FIXTURES / "version-1").iterdir()))["lowrank"]["piece"])["tensors"]
    loaded = save_piece(optimizer.binding)
    torch.testing.assert_close(loaded["tensors"], saved, rtol=0, atol=0)
    assert [step() for _ in range(3)] == pytest.approx(extra["next_losses"], rel=1e-4)


@rule_of_the_first_release()
def carry_on_from_the_first_release(route, folder):
    run = stored_runs.StoredRun(route, seed=1)
    run.load(folder)
    assert run.optimizer.stats.steps == stored_runs.SAVED_AT
    tensors = copy.deepcopy(save_piece(run.optimizer.binding)["tensors"])
    return tensors, run.train(range(stored_runs.SAVED_AT, stored_runs.SAVED_AT + stored_runs.NEXT_STEPS))


@pytest.mark.parametrize("route", stored_runs.ROUTES)
def test_what_the_first_release_stored_by_each_route_loads_whole_and_trains_on(ranks, tmp_path, route):
    shutil.unpack_archive(FIXTURES / "version-1-routes.tar.xz", tmp_path)
    results = ranks(4).run(carry_on_from_the_first_release, route, tmp_path / route)
    expected, losses = json.loads((tmp_path / "losses.json").read_text())[route], results[0][1]
    # Matrices that now share a clock refresh at other steps than they did.
    assert losses[0] == pytest.approx(expected[0], rel=1e-3) and losses == pytest.approx(expected, rel=0.1)
    if route != "deepspeed":  # The other three saved the same run.
        for rank, (tensors, _) in enumerate(results):
            (saved,) = read_file(tmp_path / f"state_dict/{rank}.pt")[1]["param_groups"][0]["lowrank"].values()
            saved = migrations.upgrade(saved)
            if route == "distributed_checkpoint":  # FSDP cuts residuals at whole rows, and sums in another order.
                for fields in (*tensors.values(), *saved["tensors"].values()):
                    fields.pop("residual", None)
            torch.testing.assert_close(tensors, saved["tensors"], rtol=0, atol=1e-3 * ("distributed" in route))


@mock.patch("lowrank_core.strategies.local_steps.updates.multiplies_bf16", lambda device: False)
def carry_on_with_local_steps(route, folder):
    """That release ran Newton-Schulz in fp32 on every processor."""
    run = stored_runs.StoredRun(route, 1, stored_runs.LOCAL_STEPS)
    run.load(folder)
    assert len(run.optimizer.engine.strategy.syncs.in_flight) == 2
    return run.train(range(stored_runs.SAVED_AT, stored_runs.SAVED_AT + stored_runs.NEXT_STEPS))


@pytest.mark.parametrize("route", stored_runs.ROUTES)
@pytest.mark.slow
def test_local_steps_of_version_2_go_on_as_they_would_have(ranks, tmp_path, route):
    shutil.unpack_archive(FIXTURES / "version-2-local-steps.tar.xz", tmp_path)
    losses = ranks(4).run(carry_on_with_local_steps, route, tmp_path / route)[0]
    expected = json.loads((tmp_path / "losses.json").read_text())[route]
    assert losses == pytest.approx(expected, rel=0.02 if route == "deepspeed" else 1e-4)  # That one is in bf16.


def carry_on_with_a_script(name, route, folder):
    script = stored_runs.StoredScript(name, route, seed=1)
    with script.block, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        script.load(folder)
        return script.train(range(stored_runs.SAVED_AT, stored_runs.SAVED_AT + stored_runs.NEXT_STEPS))


@pytest.mark.parametrize(("name", "route"), stored_runs.SCRIPTS)
@pytest.mark.slow
def test_scripts_that_version_2_saved_under_enable_go_on_as_they_would_have(ranks, tmp_path, name, route):
    shutil.unpack_archive(FIXTURES / "version-2-scripts.tar.xz", tmp_path)
    losses = ranks(4).run(carry_on_with_a_script, name, route, tmp_path / name / route)[0]
    expected = json.loads((tmp_path / "losses.json").read_text())[f"{name}/{route}"]
    if "Muon" in name:
        # torch's Muon works in bf16. A sync now leaves before the second optimizer steps, which shows in the last loss.
        assert losses[:-1] == pytest.approx(expected[:-1], rel=0.01) and losses[-1] < losses[-2]
    else:
        assert losses == pytest.approx(expected, rel=1e-4)


def test_a_wide_run_of_version_1_keeps_the_rank_of_its_embedding(tmp_path):
    def begin(rule):
        return fsdp_lowrank.wrap(torch.nn.Embedding(1100, 1088), rule=rule)

    with mock.patch("lowrank_core.planning.budget.EMBEDDING_GROWTH", 1 / 8):
        older = begin("adam")
    with mock.patch("lowrank_core.storage.facts._what_decides_ranks", return_value=None):
        fsdp_lowrank.save_checkpoint(tmp_path, older)
    assert begin("adam").engine.plan.ranks == {"weight": 128 + 64 // 2}
    fsdp_lowrank.load_checkpoint(tmp_path, optimizer := begin(None))
    assert optimizer.engine.plan.ranks == {"weight": 1088 // 8} and optimizer.engine.plan.rules == {"weight": "adam"}


def small_run_with_a_pattern(compress=("1.weight",)):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8))
    optimizer = fsdp_lowrank.wrap(model, rule="adam", rank=32, wire_bits=16, compress=compress)

    def step():
        model(torch.eye(32)).square().mean().backward()
        optimizer.step()
        return model[0].weight.detach().clone()

    return optimizer, step


def test_a_pattern_spares_other_matrices_but_an_older_run_keeps_what_it_compressed(tmp_path):
    older, older_step = small_run_with_a_pattern(["*.weight"])  # Version 1 compressed these under any pattern.
    older_step()
    with mock.patch("lowrank_core.storage.facts._what_decides_ranks", return_value=None):
        fsdp_lowrank.save_checkpoint(tmp_path, older)
    optimizer, step = small_run_with_a_pattern()
    assert list(optimizer.engine.plan.matrices) == ["1.weight"]
    fsdp_lowrank.load_checkpoint(tmp_path, optimizer)
    assert len(optimizer.engine.plan.matrices) == 2 and torch.equal(step(), older_step())
