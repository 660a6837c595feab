"""The metrics that any script writes with the `metrics` setting."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.links.process_group import ProcessGroupLink
from lowrank_core.metrics import read_metrics
from lowrank_tools.cli import main
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare

SEQUENCES, LENGTH, MICRO_BATCHES, DELAY = 3, 8, 2, 0.2


def start(backend, dtype, folder, **settings):
    model = models.build_llama(models.llama_config(models.PRESETS["micro"]), 0)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    config = {"fp16": {"initial_scale_power": 4}}
    setup = Setup(backend, {"metrics": folder, **settings}, False, dtype, MICRO_BATCHES, config)
    with mock.patch.object(CPU_Accelerator, "is_fp16_supported", lambda self: True):
        return prepare(model.train(), setup)


def step(trainee):
    windows, loss = torch.randint(1024, (SEQUENCES, LENGTH + 1)), 0.0
    for index in range(MICRO_BATCHES):
        loss += trainee.backward(lambda m: models.next_token_loss(m, windows) / MICRO_BATCHES, index == 1).item()
    trainee.step()
    with torch.no_grad():
        models.next_token_loss(trainee, windows)
    return loss


def train_and_go_back(backend, dtype, folder):
    backward, trainee = torch.autograd.backward, start(backend, dtype, str(folder))
    losses = [step(trainee) for _ in range(2)]
    trainee.save(folder / "save", {})
    step(trainee)
    trainee.load(folder / "save")
    losses += [step(trainee) for _ in range(2)]
    trainee.close()
    assert torch.autograd.backward is backward
    return losses, trainee.optimizer.stats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype"), [("zero2", "fp16"), ("zero3", "fp32"), ("fsdp2", "bf16"), ("ddp", "fp32")]
)
def test_one_setting_gives_the_rows_that_the_report_reads(ranks, tmp_path, backend, dtype):
    (losses, stats), _ = ranks(2).run(train_and_go_back, backend, dtype, tmp_path)
    rows = read_metrics(tmp_path).rows
    assert [row["loss"] for row in rows] == pytest.approx(losses, rel=1e-3)
    assert [row["tokens"] for row in rows] == [steps * 2 * MICRO_BATCHES * SEQUENCES * LENGTH for steps in (1, 2, 3, 4)]
    assert rows[-1]["bytes_sent"] == round(stats.bytes_sent) and rows[-1]["grad_norm"] == stats.grad_norm > 0
    assert rows[-1]["tokens_per_second"] == stats.last_step.tokens_per_second and rows[-1]["sites"] == 1
    assert 1 < rows[-1]["bits"] < 1.07 and rows[-1]["link_mbits"] > 0 and read_metrics(tmp_path).resumes == [2]
    assert read_metrics(tmp_path).facts["settings"]["metrics"] == str(tmp_path)
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "r.html")]) == 0


def wait_for_a_slow_link(folder, settings):
    trainee, exchange = start("ddp", "fp32", folder, **settings), ProcessGroupLink._exchange
    step(trainee)
    dist.barrier()
    with mock.patch.object(ProcessGroupLink, "_exchange", lambda *args: time.sleep(DELAY) or exchange(*args)):
        for _ in range(3):
            step(trainee)
    trainee.close()


@pytest.mark.parametrize("settings", [{}, {"local_steps": 1}], ids=["every step", "local steps"])
def test_waiting_for_the_link_is_counted_as_a_part_of_the_time(ranks, tmp_path, settings):
    ranks(2).run(wait_for_a_slow_link, tmp_path / "own.jsonl", settings)
    first, *_, last = read_metrics(tmp_path / "own.jsonl").rows
    assert first["waiting_seconds"] < last["waiting_seconds"] < last["seconds"]


def logs_around_a_pause():
    trainee, logs = start("ddp", "fp32", None), []
    for pauses in ([0, 0], [5 * DELAY, 0], [0, 0]):
        for pause in pauses:
            time.sleep(pause * dist.get_rank())
            step(trainee)
        logs.append(trainee.optimizer.meter.logs(trainee.optimizer.stats, "a trainer"))
    return logs, trainee.optimizer.meter.logs(trainee.optimizer.stats, "another")


def test_a_log_has_all_the_waiting_since_its_last_entry(ranks):
    logs, whole = ranks(2).run(logs_around_a_pause)[0]
    waited = [each["lowrank_waiting_seconds"] for each in logs]
    assert waited[1] == max(waited[1:]) and sum(waited) == pytest.approx(whole["lowrank_waiting_seconds"])
    assert logs[0]["lowrank_saving"] < whole["lowrank_saving"] < logs[2]["lowrank_saving"]  # First steps send more.


def refusal(destination):
    with pytest.raises(LowRankError) as caught:
        fsdp_lowrank.wrap(torch.nn.Linear(2, 2), metrics=destination)
    return str(caught.value)


def test_another_programs_file_is_left_alone_and_a_bad_place_is_refused_on_every_rank(ranks, tmp_path):
    (theirs := tmp_path / "metrics.jsonl").write_text('{"step": 1, "accuracy": 0.5}\n')
    assert all("holds something else" in said for said in ranks(2).run(refusal, tmp_path))
    assert all("cannot be written" in said for said in ranks(2).run(refusal, theirs / "below"))
    assert theirs.read_text() == '{"step": 1, "accuracy": 0.5}\n'
