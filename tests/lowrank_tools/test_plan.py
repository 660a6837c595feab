import json

import pytest

from benchmarks import planned_time
from benchmarks.harness.speed_report import RESULTS_FILE
from benchmarks.projections import LLAMA_70B
from lowrank_core import LowRankError
from lowrank_tools import units
from lowrank_tools.cli import main


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "text", ["10Gbps", "10 Gbit/s", "1.25GB/s", "10gbps", "10 Gb/s", "10000 Mbps", "1.25 GBytes/sec"]
)
def test_spellings_of_one_rate(text):
    assert units.read_rate(text) == 1.25e9


@pytest.mark.parametrize("text", ["10", "10G", "10GB", "0Gbps", "-1Gbps", "10GBPS", "1,25GB/s", "fast"])
def test_an_unclear_rate_is_refused(text):
    with pytest.raises(LowRankError, match="such as 10Gbps"):
        units.read_rate(text)


def test_bytes_and_costs_are_the_arithmetic(plan):
    flags = ["--nodes", 4, "--link", "10Gbps", "--steps", 1000, "--device-price", 2, "--traffic-price", 0.02]
    result = plan("1b", *flags, "--set", "compression=40")
    ours, dense = result["lowrank"], result["dense"]
    assert dense["bytes_a_step"] == result["parameters"] * 2 * 1.5
    assert 40 <= dense["bytes_a_step"] / ours["bytes_a_step"] < 41.5 and ours["peak_bytes"] < 2 * ours["bytes_a_step"]
    assert dense["traffic_cost"] == pytest.approx(dense["bytes_a_step"] * 4 * 1000 / 1e9 * 0.02)
    assert ours["compute_cost"] == pytest.approx(ours["step_seconds"] * 1000 / 3600 * 32 * 2)
    assert result["helps"] and result["speed_up"] > 2


def test_planned_times_are_within_a_quarter_of_the_stored_measurements():
    shaped, names = json.loads(RESULTS_FILE.read_text())["shaped"], (*planned_time.OURS, *planned_time.DENSE)
    errors = [planned_time.error(shaped, link, name) for link in shaped["links"].values() for name in names]
    assert len(errors) == 12 and max(map(abs, errors)) <= 0.25


def test_what_hides_behind_compute(plan):
    flags = ["7b", "--link", "10Gbps", "--round-trip", "0ms"]
    hiding, blocking, relayed = plan(*flags), plan(*flags, "--dense-overlap", 0), plan(*flags, "--nodes", 3)
    assert blocking["dense"]["waiting_seconds"] == pytest.approx(blocking["dense"]["bytes_a_step"] / 1.1955e9, rel=1e-4)
    assert hiding["dense"]["waiting_seconds"] < blocking["dense"]["waiting_seconds"] - 0.5
    for result in (hiding, relayed):  # Three parcels of four are hidden, with all their hops.
        ours = result["lowrank"]
        assert ours["waiting_seconds"] == pytest.approx(1 / 4 * ours["bytes_a_step"] / 1.1955e9, rel=0.15)
    with pytest.raises(SystemExit):
        plan(*flags, "--dense-overlap", 50)


@pytest.mark.parametrize("flags", [["--link", "3200Gbps"], ["--link", "1Gbps", "--nodes", 1]])
def test_says_when_it_will_not_help(plan, flags):
    result = plan("1b", *flags)
    assert not result["helps"] and "will not help" in result["verdict"]


def test_a_70b_config_needs_no_weights_and_names_what_does_not_fit(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    result = plan(tmp_path, "--link", "10Gbps", "--devices-per-node", 2)
    assert result["parameters"] == 68_976_648_192 and "does not fit on one node" in result["verdict"]
    assert plan(tmp_path, "--link", "10Gbps", "--device-memory", "141GB")["lowrank"]["stage"] == 3


def test_patches_a_config_without_touching_it_and_the_result_trains(plan, ranks, text, tmp_path, capsys):
    theirs = {"optimizer": {"type": "OnebitAdam", "params": {"lr": "auto", "freeze_step": 9}}, "steps_per_print": 7}
    (old := tmp_path / "old.json").write_text(json.dumps(theirs))
    plan("micro", "--link", "1Gbps", "--config", old, "--write-config", new := tmp_path / "new.json")
    assert json.loads(old.read_text()) == theirs
    patched = {"optimizer": {"type": "LowRankAdam", "params": {"lr": "auto"}}, "zero_optimization": {"stage": 2}}
    assert json.loads(new.read_text()) == theirs | patched
    assert main(["plan", "micro", "--link", "1Gbps", "--write-config", str(old)]) == 2
    ready = tmp_path / "ready.json"
    assert main(["plan", "micro", "--link", "1Gbps", "--write-config", str(ready)]) == 0
    assert "bytes a step" in capsys.readouterr().out
    train = [
        "train",
        text,
        "--model",
        "micro",
        "--steps",
        2,
        "--batch-size",
        4,
        "--eval-sequences",
        4,
        "--config",
        ready,
    ]
    assert ranks(2).run(main, [*map(str, train), "--output", str(tmp_path / "run")]) == [0, 0]


def test_a_config_for_muon_stays_one_and_its_momentum_and_iteration_are_counted(plan, tmp_path):
    params = {"muon_lr": 0.02, "lr": "auto", "momentum": 0.9, "ns_method": "gram"}
    (theirs := tmp_path / "muon.json").write_text(json.dumps({"optimizer": {"type": "Muon", "params": params}}))
    muon, adam = (plan("1b", "--link", "100Gbps", *flags) for flags in (["--config", theirs], []))
    assert muon["deepspeed_config"]["optimizer"] == {"type": "LowRankMuon", "params": params}
    assert muon["lowrank"]["memory"] - adam["lowrank"]["memory"] == pytest.approx(4 * 1.2e9 / 8, rel=0.1)
    assert muon["lowrank"]["step_seconds"] > 1.05 * adam["lowrank"]["step_seconds"]


def test_local_steps_wait_only_for_a_link_that_cannot_carry_a_sync_a_step(plan):
    flags = ["7b", "--round-trip", "100ms", "--set", "local_steps=10", "--set", "compression=250"]
    fast, slow = (plan(*flags, "--link", link)["lowrank"] for link in ("1Gbps", "100Mbps"))
    assert fast["waiting_seconds"] == 0 and fast["bytes_a_step"] == pytest.approx(6.74e9 * 2 / 250, rel=0.02)
    assert slow["step_seconds"] == pytest.approx(slow["bytes_a_step"] / 1.1955e7, rel=1e-3)
