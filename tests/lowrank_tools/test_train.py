import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.faults import kill_repeatedly, wait_for_step
from benchmarks.harness.cluster import Cluster
from lowrank_core.metrics import read_metrics
from lowrank_tools.cli import main
from lowrank_tools.training import models
from lowrank_tools.training.backends import BACKENDS
from lowrank_tools.training.launch import free_port
from lowrank_tools.training.loop import Loop

ROOT = Path(__file__).parents[2]
META = torch.device("meta")


@pytest.fixture
def command(text, tmp_path):
    def arguments(*flags, output="run", files=(text,)):
        sizes = ["--model", "micro", "--batch-size", 7, "--sequence-length", 16, "--eval-sequences", 15, "--steps", 8]
        places = ["--output", tmp_path / output, "--token-cache", text.parent / "tokens"]
        return list(map(str, ["train", *files, *sizes, *places, *flags]))

    return arguments


def complaint(arguments):
    with redirect_stderr(StringIO()) as printed:
        assert main(arguments) == 2
    return printed.getvalue()


@pytest.mark.slow
def test_every_back_end_and_an_uneven_batch_give_one_result_that_transformers_opens(ranks, command, tmp_path):
    """Under the rule "adam", the number of nodes does not count."""
    exact, losses = ["--set", "rule=adam", "--set", "wire_bits=32", "--set", "rank=6", "--set", "eps=1e-4"], []
    for world, backend in [(1, "ddp"), *((3, backend) for backend in BACKENDS[2:])]:
        flags = ["--backend", backend, "--micro-batch-size", 2, "--activation-checkpointing", "--lr", 1e-3, *exact]
        assert ranks(world).run(main, command(*flags, output=f"{backend}{world}")) == [0] * world
        model = AutoModelForCausalLM.from_pretrained(folder := tmp_path / f"{backend}{world}/model")
        tokens = AutoTokenizer.from_pretrained(folder)("the statement is executed", return_tensors="pt").input_ids
        losses.append([read_metrics(folder.parent).rows[-1]["valid_loss"], model(tokens, labels=tokens).loss.item()])
    assert losses[0][0] < 6.9  # Chance is 6.93.
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(losses[:1] * len(losses)), rtol=2e-3, atol=0)


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.json")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_ready_config_trains(ranks, command, tmp_path, config):
    assert ranks(2).run(main, command("--config", config, "--log-every", 4)) == [0, 0]
    metrics = read_metrics(tmp_path / "run")
    assert metrics.facts["backend"] == config.stem[:5] and metrics.rows[-1]["loss"] < metrics.rows[0]["loss"]
    assert metrics.facts["optimizer"] == ("adamw" if "adamw" in config.stem else "lowrank")


@pytest.mark.slow
def test_adamw_carries_on_from_lowranks_model_and_back(ranks, command, tmp_path):
    source, losses = "micro", []
    for index, optimizer in enumerate(["adamw", "lowrank", "adamw"]):
        flags = ["--backend", "fsdp2", "--dtype", "bf16", "--optimizer", optimizer, "--model", source, "--lr", 3e-4]
        assert ranks(2).run(main, command(*flags, output=str(index))) == [0, 0]
        source = tmp_path / f"{index}/model"
        losses.append(read_metrics(source.parent).rows[-1]["valid_loss"])
    # The rate is low, so that three such short runs stay clear of the plateau at the tokens' frequencies.
    assert losses[0] > losses[1] + 0.01 > losses[2] + 0.02


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "does not exist"),
        ("empty.txt", b" \n", "is empty"),
        ("binary.txt", bytes(range(256)), "binary"),
        ("latin.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("cut.txt.gz", gzip.compress(b"some text " * 99, mtime=0)[:-9], "cannot be read to its end"),
        ("other.jsonl", b'{"body": "x"}\n', "--text-field"),
        ("short.txt", b"too short", "Give more text"),
    ],
)
def test_bad_text_stops_every_rank_before_the_first_step(ranks, command, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert all(message in said for said in ranks(2).run(complaint, command(files=[tmp_path / name])))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "rank=0"], "'rank' is 0"),
        (["--set", "dense=nothing"], "matches no trainable parameter"),
        (["--model", "8b"], "micro, tiny"),
        (["--batch-size", 1], "too small for 2 workers"),
        (["--config", "absent.json"], "cannot be read"),
    ],
)
def test_bad_flags_stop_every_rank(ranks, command, flags, message):
    assert all(message in said for said in ranks(2).run(complaint, command(*flags)))


@pytest.mark.slow
def test_a_config_for_muon_gives_one_result_with_and_without_deepspeed(ranks, command, tmp_path):
    params, weights = {"muon_lr": 0.02, "adam_lr": 0.002, "rank": 6, "wire_bits": 32, "eps": 1e-4}, []
    (config := tmp_path / "muon.json").write_text(json.dumps({"optimizer": {"type": "LowRankMuon", "params": params}}))
    for backend in ("zero3", "fsdp1"):
        assert ranks(2).run(main, command("--config", config, "--backend", backend, output=backend)) == [0, 0]
        weights.append(load_file(tmp_path / backend / "model/model.safetensors"))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
    (saved, *_) = (tmp_path / "fsdp1/checkpoints").rglob("*optim_states.pt")
    groups = torch.load(saved, weights_only=True)["lowrank"]["groups"]
    assert groups[0]["use_muon"] and groups[0]["adjust_lr_fn"] == "original"
    assert groups[0]["lr"] == pytest.approx(10 * groups[1]["lr"])


def test_a_run_is_not_resumed_on_other_data(ranks, command):
    ranks(1).run(main, command())
    assert "another seed" in ranks(1).run(complaint, command("--seed", 1))[0]


def test_a_finished_baseline_is_not_overwritten(ranks, command):
    ranks(1).run(main, command("--optimizer", "adamw"))
    assert "belongs to a run with AdamW" in ranks(1).run(complaint, command())[0]


def saves_of(run):
    return sorted((run / "checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    "backend", ["fsdp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zero2", "zero3", "fsdp1", "ddp"))]
)
def test_the_baseline_resumes_exactly_from_the_last_good_save(ranks, command, tmp_path, backend):
    arguments, run = command("--optimizer", "adamw", "--backend", backend, "--save-every", 5), tmp_path / "run"
    assert ranks(2).run(main, arguments) == [0, 0]
    straight, damaged = final_weights(run), max(saves_of(run)[-1].glob("*optim_states.pt"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert ranks(2).run(main, arguments) == [0, 0]
    assert read_metrics(run).facts["start"] == 5 and final_weights(run) == straight


def on_own_disks(arguments):
    return main([word.replace("RANK", os.environ["RANK"]) for word in arguments])


@pytest.mark.parametrize("backend", ["zero2", pytest.param("ddp", marks=pytest.mark.slow)])
def test_nodes_go_back_to_the_newest_save_that_they_share(ranks, command, tmp_path, backend):
    arguments = command("--backend", backend, "--save-every", 5, output="diskRANK")
    ranks(2).run(on_own_disks, arguments)
    straight = final_weights(tmp_path / "disk0")
    shutil.rmtree(saves_of(tmp_path / "disk1")[-1])
    assert ranks(2).run(on_own_disks, arguments) == [0, 0]
    assert read_metrics(tmp_path / "disk0").facts["start"] == 5 and final_weights(tmp_path / "disk0") == straight


def complaint_after_nan(arguments, first_bad_step):
    step = Loop._step

    def poisoned(loop):
        if loop.step + 1 == first_bad_step:
            next(loop._trainee.model.parameters()).data.fill_(torch.nan)
        return step(loop)

    with mock.patch.object(Loop, "_step", poisoned), mock.patch("lowrank_tools.training.loop.PATIENCE", 6):
        return complaint(arguments)


@pytest.mark.parametrize("optimizer", ["lowrank", "adamw"])
def test_a_run_that_has_turned_nan_stops_and_keeps_its_good_saves(ranks, command, tmp_path, optimizer):
    flags, run = ["--backend", "ddp", "--optimizer", optimizer, "--save-every", 2], tmp_path / "run"
    for said in ranks(2).run(complaint_after_nan, command(*flags, "--steps", 100), 5):
        assert "turned NaN: its last sound step was 4" in said and f"--resume-from {saves_of(run)[0]}" in said
    assert [save.name for save in saves_of(run)] == ["step-00000002", "step-00000004"] and not (run / "model").exists()
    assert ranks(2).run(main, command(*flags, "--resume-from", saves_of(run)[0])) == [0, 0]
    assert read_metrics(run).facts["start"] == 2 and read_metrics(run).rows[-1]["valid_loss"] < 7


def test_a_resumed_run_takes_the_commands_hyperparameters(ranks, command, tmp_path):
    ranks(1).run(main, command("--steps", 2))
    ranks(1).run(main, command("--steps", 3, "--set", "weight_decay=0.5", "--set", "betas=[0.5,0.6]"))
    (saved,) = saves_of(tmp_path / "run")[-1].glob("*optim_states.pt")
    hidden, *_ = torch.load(saved, weights_only=True)["lowrank"]["groups"]
    assert hidden["weight_decay"] == 0.5 and list(hidden["betas"]) == [0.5, 0.6]


def test_a_model_that_no_machine_holds_is_refused_before_it_is_built(ranks, command, tmp_path):
    huge = {"model_type": "llama", "hidden_size": 1 << 17, "intermediate_size": 1 << 20, "num_hidden_layers": 16}
    (config := tmp_path / "huge.json").write_text(json.dumps(huge))
    assert "Use a smaller model" in ranks(1).run(complaint, command("--model", config))[0]


def test_nothing_that_the_run_did_not_write_is_deleted(ranks, command, tmp_path):
    run = tmp_path / "run"
    for path in (run / "model/config.json", run / "checkpoints/step-00000001/theirs.pt"):
        path.parent.mkdir(parents=True)
        path.write_text("theirs")
    for steps in (2, 3):
        assert ranks(1).run(main, command("--steps", steps)) == [0]
    (run / "model/README.md").write_text("theirs")
    assert ranks(1).run(main, command("--steps", 4)) == [0]
    theirs = {str(path.relative_to(run)) for path in run.rglob("*.*") if path.read_bytes() == b"theirs"}
    assert theirs == {"model-kept-1/config.json", "model-kept-2/README.md", "checkpoints/step-00000001/theirs.pt"}
    assert not (run / "model-kept-3").exists() and not (run / "checkpoints/step-00000002").exists()


@pytest.mark.parametrize(("free_bytes", "place"), [(80e9, "meta"), (1e5, "cpu")])
def test_a_model_is_built_on_its_device_if_it_fits(free_bytes, place, tmp_path):
    config = models.model_config("micro")
    models.build_fresh(config, torch.device("cpu")).bfloat16().save_pretrained(tmp_path)
    with mock.patch.object(torch, "get_device_module") as device_module:
        device_module().mem_get_info.return_value = free_bytes, 80e9
        built = [models.build_fresh(config, META), models.load_pretrained(str(tmp_path), config, META)]
    assert {(param.device.type, param.dtype) for model in built for param in model.parameters()} == {
        (place, torch.float32)
    }


def final_weights(folder):
    return (folder / "model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_sigterm_on_one_rank_saves_and_the_run_resumes_exactly(ranks, command, tmp_path):
    flags, cluster = ["--steps", 60, "--log-every", 1], ranks(2)
    cluster.run(main, command(*flags, output="straight"))
    cluster.start(main, command(*flags))
    wait_for_step(tmp_path / "run", 3)
    os.kill(cluster.processes[1].pid, signal.SIGTERM)
    assert [cluster.result(rank) for rank in range(2)] == [143, 143]
    assert cluster.run(main, command(*flags)) == [0, 0]
    assert final_weights(tmp_path / "run") == final_weights(tmp_path / "straight")
    assert [row["step"] for row in read_metrics(tmp_path / "run").rows] == list(range(1, 61))


@pytest.mark.slow
def test_kills_at_random_moments_lose_only_the_steps_since_the_last_save(text, tmp_path):
    outcome = kill_repeatedly(text, tmp_path, kills=4)
    assert outcome["lost beyond the last save"] == 0 and outcome["same as an unbroken run"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "silent"])
@pytest.mark.slow
def test_a_lost_peer_ends_the_others_with_a_message(command, tmp_path, fate):
    with Cluster(2, timeout=8) as cluster:
        cluster.start(complaint, command("--steps", 10**6, "--backend", "ddp"))
        wait_for_step(tmp_path / "run", 1)
        os.kill(cluster.processes[1].pid, fate)
        assert "lost a peer" in cluster.result(0, 60)


def torchrun(*arguments):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *arguments], env=environment, start_new_session=True
    )


@pytest.mark.slow
def test_elastic_torchrun_carries_on_with_fewer_workers_and_with_more(command, tmp_path):
    flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    job = ["-m", "lowrank_tools", *command("--backend", "ddp", "--steps", 10**6, "--save-every", 5, "--log-every", 1)]
    timing, run, agents = "last_call_timeout=4,keep_alive_interval=1,keep_alive_max_attempt=8", tmp_path / "run", []

    def add_node():
        agents.append(
            torchrun(*flags, "--local-addr=127.0.0.1", f"--rdzv-conf=is_host={int(not agents)},{timing}", *job)
        )

    def trains_with(workers):
        deadline = time.monotonic() + 180
        wait_for_step(run, 1)
        while (facts := read_metrics(run).facts)["workers"] != workers:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        wait_for_step(run, facts["start"] + 7)
        return facts["start"]

    try:
        add_node()
        add_node()
        first = trains_with(2)
        for process in (psutil.Process(agents[1].pid), *psutil.Process(agents[1].pid).children()):
            process.kill()
        second = trains_with(1)
        add_node()
        assert first + 5 <= second <= trains_with(2) - 5
    finally:
        for agent in agents:
            agent.terminate()
        for agent in agents:
            agent.wait()
    steps = [row["step"] for row in read_metrics(run).rows]
    assert steps == list(range(1, len(steps) + 1))
