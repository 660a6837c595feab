import json
import re
from unittest import mock

import deepspeed
import pytest

from benchmarks import planned_time
from benchmarks.harness.large_models import LLAMA_70B, QWEN3_30B_A3B, saved_config
from benchmarks.harness.speed_report import RESULTS_FILE
from ds_lowrank._deepspeed import avoid_compiling
from lowrank_core import LowRankError
from lowrank_core.deepspeed_config import refused_keys, with_planned_values
from lowrank_core.metrics import read_metrics
from lowrank_core.settings import read_settings
from lowrank_tools import units
from lowrank_tools.cli import main
from lowrank_tools.planner.choice import LOCAL_BITS
from tests import huggingface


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
    shaped, names = json.loads(RESULTS_FILE.read_text())["shaped"], planned_time.PLANNED
    errors = [planned_time.error(shaped, link, name) for link in shaped["links"].values() for name in names]
    assert len(errors) == 15 and max(map(abs, errors)) <= 0.25


def test_what_hides_behind_compute(plan):
    flags = ["7b", "--link", "10Gbps", "--round-trip", "0ms", "--micro-batch-size", 8, "--set", "preset=default"]
    hiding, blocking, relayed = plan(*flags), plan(*flags, "--dense-overlap", 0), plan(*flags, "--nodes", 3)
    assert blocking["dense"]["waiting_seconds"] == pytest.approx(blocking["dense"]["bytes_a_step"] / 1.17e9, rel=1e-4)
    assert hiding["dense"]["waiting_seconds"] < blocking["dense"]["waiting_seconds"] - 0.5
    for result in (hiding, relayed):  # Three chunks of four are hidden, with all their hops.
        ours = result["lowrank"]
        assert ours["waiting_seconds"] == pytest.approx(1 / 4 * ours["bytes_a_step"] / 1.17e9, rel=0.15)
    with pytest.raises(SystemExit):
        plan(*flags, "--dense-overlap", 50)


@pytest.mark.parametrize("flags", [["--link", "3200Gbps"], ["--link", "1Gbps", "--nodes", 1]])
def test_says_when_it_will_not_help(plan, flags):
    result = plan("1b", *flags)
    assert not result["helps"] and "will not help" in result["verdict"]


@pytest.mark.parametrize("rule", ["eigen", "muon"])
def test_a_lead_on_small_models_is_no_promise_for_a_large_one_on_infiniband(plan, rule):
    result = plan("7b", "--nodes", 4, "--link", "400Gbps", "--batch", "4M", "--set", f"rule={rule}")
    ours, dense = (result["to_the_loss"][name] for name in ("lowrank", "dense"))
    assert ours["tokens"] == pytest.approx(dense["tokens"]) and ours["seconds"] > dense["seconds"]
    assert result["loss"]["uncounted_lead"] > 0 and "will not help" in result["verdict"]


@pytest.mark.slow
def test_a_70b_config_needs_no_weights_and_names_what_does_not_fit(plan, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    result = plan(tmp_path, "--link", "10Gbps", "--devices-per-node", 2)
    assert result["parameters"] == 68_976_648_192 and "does not fit on one node" in result["verdict"]
    assert plan(tmp_path, "--link", "10Gbps", "--device-memory", "141GB")["lowrank"]["stage"] == 3
    assert main(["plan", str(tmp_path), "--link", "10Gbps", "--devices-per-node", "2"]) == 0
    assert re.search("step time +does not fit +does not fit", capsys.readouterr().out)


def train_with(config, ranks, text, output):
    flags = ["--model", "micro", "--steps", 2, "--eval-sequences", 4, "--config", config, "--output", output]
    assert ranks(2).run(main, list(map(str, ["train", text, *flags]))) == [0, 0]
    return read_metrics(output)


TWO_DEVICES = ["micro", "--devices-per-node", 1, "--tokens-per-device", 128, "--device-tflops", 0.01]


def test_patches_a_config_without_touching_it(plan, tmp_path):
    theirs = {"optimizer": {"type": "OnebitAdam", "params": {"lr": "auto", "freeze_step": 9}}, "steps_per_print": 7}
    theirs |= {"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}
    (old := tmp_path / "old.json").write_text(json.dumps(theirs))
    result = plan("1b", "--link", "100Gbps", "--config", old, "--write-config", new := tmp_path / "new.json")
    assert json.loads(old.read_text()) == theirs
    written = json.loads(new.read_text())
    assert written["optimizer"] == {"type": "LowRankAdam", "params": {"lr": "auto", "bits": 1.07, "node_size": 8}}
    assert written["zero_optimization"] == {"stage": 2} and written["steps_per_print"] == 7
    assert all(word in " ".join(result["notes"]) for word in ("zero_quantized_gradients", "OnebitAdam"))
    assert main(["plan", "micro", "--link", "1Gbps", "--write-config", str(old)]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("link", "is_local"), [("10Gbps", False), ("1Mbps", True)])
def test_the_written_config_trains_as_it_is_and_sends_what_was_planned(plan, ranks, text, tmp_path, link, is_local):
    result = plan(*TWO_DEVICES, "--link", link, "--dtype", "fp32", "--write-config", config := tmp_path / "ds.json")
    metrics, chosen = train_with(config, ranks, text, tmp_path / "run"), result["lowrank"]["settings"]
    assert chosen.items() <= metrics.facts["settings"].items() and ("local_steps" in chosen) == is_local
    assert metrics.facts["batch_size"] == 2 * 128 // 64 and metrics.rows[-1]["loss"] < 7.1


@pytest.mark.slow
def test_other_peoples_configs_are_rewritten_into_ones_that_train(plan, ranks, text, shared, tmp_path):
    for theirs in sorted((shared / "deepspeed-configs").glob("*.json")):
        ours = tmp_path / theirs.name
        plan(*TWO_DEVICES, "--link", "10Gbps", "--dtype", "bf16", "--config", theirs, "--write-config", ours)
        assert not refused_keys(json.loads(ours.read_text()))
        assert train_with(ours, ranks, text, tmp_path / theirs.stem).facts["optimizer"] == "lowrank"


def waiting(result):
    return result["lowrank"]["waiting_seconds"] / result["lowrank"]["step_seconds"]


def test_the_time_to_the_loss_has_the_measured_tokens_and_no_other_budget_is_sooner(plan):
    flags = ["1b", "--link", "1Gbps", "--nodes", 4, "--run-tokens", "30B", "--batch", "1M", "--device-price", 2]
    chosen, tight = plan(*flags)["to_the_loss"], plan(*flags, "--set", "bits=0.32", "--set", "rule=eigen")
    ours = tight["to_the_loss"]["lowrank"]
    more_tokens = (1 + tight["loss"]["tokens"]) / (1 - tight["loss"]["uncounted_lead"])
    assert ours["batch"] == 2**20 and ours["tokens"] == pytest.approx(30e9 * more_tokens, rel=0.01)
    assert ours["seconds"] == pytest.approx(ours["tokens"] / 2**20 * tight["lowrank"]["step_seconds"])
    assert ours["cost"] == pytest.approx(ours["seconds"] / 3600 * 32 * 2) and chosen["dense"]["tokens"] == 30e9
    others = [plan(*flags, "--set", setting)["to_the_loss"] for setting in ("bits=1.07", "local_steps=10", "rule=adam")]
    assert all(chosen["lowrank"]["seconds"] <= 1.01 * each["lowrank"]["seconds"] for each in others)


def test_local_steps_are_not_chosen_for_a_gain_within_the_error_of_their_tokens(plan):
    with saved_config(LLAMA_70B) as model:
        flags = [model, "--nodes", 8, "--islands", 2, "--link", "10Gbps", "--round-trip", "10ms"]
        chosen, local = plan(*flags), plan(*flags, "--set", "local_steps=10")
    gain = chosen["to_the_loss"]["lowrank"]["seconds"] / local["to_the_loss"]["lowrank"]["seconds"]
    assert 1.01 < gain < 1.1 and "local_steps" not in chosen["lowrank"]["settings"]


def test_its_rival_reduces_in_16_bits_and_may_accumulate(plan):
    flags = ["1b", "--link", "25Gbps", "--dtype", "fp32", "--batch", "256k"]
    result, harmless = plan(*flags), plan(*flags, "--critical-batch", "1B")
    assert result["dense"]["bytes_a_step"] == 2 * result["parameters"]
    dense, larger = (result["to_the_loss"][name] for name in ("dense", "accumulating"))
    assert (
        larger["batch"] > dense["batch"] and larger["tokens"] > dense["tokens"] and larger["seconds"] < dense["seconds"]
    )
    assert result["helps"] and not harmless["helps"] and "AdamW with a batch of" in harmless["verdict"]


def test_it_shows_several_batches_unless_one_is_given(capsys):
    for flags, words in (([], "No --batch was given"), (["--batch", "64k"], "With --batch ")):
        assert main(["plan", "350m", "--link", "2Gbps", *flags]) == 0
        said = capsys.readouterr().out
        assert words in said and "times as many" in said and "time to the same loss" in said


def under_trainer(config, folder, arguments):
    with huggingface.fresh():
        trainer = huggingface.make_trainer(None, folder, deepspeed=str(config), max_steps=2, **arguments)
        trainer.train()
        settings = huggingface.bare(trainer).settings
        return settings.lr, settings.betas, settings.bits, trainer.model_wrapped.train_micro_batch_size_per_gpu()


def under_deepspeed(config):
    avoid_compiling()
    engine, optimizer, _, _ = deepspeed.initialize(model=huggingface.llama(), config=str(config))
    settings = optimizer.settings
    return settings.lr, settings.betas, settings.bits, engine.train_micro_batch_size_per_gpu()


@pytest.mark.slow
def test_the_written_config_runs_unedited_under_trainer_and_without_it(plan, ranks, tmp_path):
    result = plan(*TWO_DEVICES, "--link", "10Gbps", "--busy", 0.9, "--write-config", config := tmp_path / "ds.json")
    planned, arguments = ranks(2).run(under_deepspeed, config)[0], result["training_arguments"]
    assert planned == (arguments["learning_rate"], (0.9, 0.999), 1.07, result["lowrank"]["micro_batch"])
    assert ranks(2).run(under_trainer, config, tmp_path, arguments)[0] == planned
    assert ranks(2).run(under_trainer, config, tmp_path, {"adam_beta2": 0.9})[0] == (5e-3, (0.9, 0.9), 1.07, 4)


def test_with_busy_it_chooses_the_most_bits_that_keep_the_devices_busy(plan):
    fast, middling, slow = (plan("7b", "--link", link, "--busy", 0.9) for link in ("100Gbps", "2Gbps", "200Mbps"))
    assert fast["lowrank"]["bits"] > middling["lowrank"]["bits"] > slow["lowrank"]["bits"]
    assert ["local_steps" in each["lowrank"]["settings"] for each in (fast, slow)] == [False, True]
    assert all(waiting(each) <= 0.1 and not each["loss"]["beyond"] for each in (fast, middling, slow))
    settings = slow["lowrank"]["settings"]
    looser = settings | {"bits": LOCAL_BITS[LOCAL_BITS.index(settings["bits"]) - 1]}
    flags = [word for key, value in looser.items() for word in ("--set", f"{key}={value}")]
    assert waiting(plan("7b", "--link", "200Mbps", *flags)) > 0.1
    assert fast["loss"]["local_steps"] is None and slow["loss"]["local_steps"] and slow["loss"]["gap"] > 0


def test_it_says_when_a_choice_lies_beyond_all_measurements(capsys):
    assert main(["plan", "1b", "--link", "1Gbps", "--upload", "5Mbps", "--nodes", "16"]) == 0
    said = capsys.readouterr().out
    assert (
        "nearest measurement has a loss of +" in said and "none sent fewer than" in said and "more than 8 nodes" in said
    )


def test_version_1_of_the_json_keeps_its_fields(plan):
    result = plan("1b", "--link", "10Gbps")
    both = {"bytes_a_step", "peak_bytes", "memory", "fits", "step_seconds", "waiting_seconds"}
    both |= {"compute_cost", "traffic_cost"}
    assert result["format_version"] == 1 and result.keys() >= {"model", "parameters", "speed_up", "helps", "verdict"}
    assert result["lowrank"].keys() >= both | {"stage", "settings"} and "optimizer" in result["deepspeed_config"]
    assert result["dense"].keys() >= both | {"sharded_across_nodes"}


def test_unequal_machines_are_nodes_of_one_size_or_sites(plan, tmp_path):
    flags = ["1b", "--link", "1Gbps", "--devices-per-node", "8,8,4,4", "--device-price", 1, "--steps", 3600]
    one_job = plan(*flags)["lowrank"]
    assert one_job["settings"]["node_size"] == 4
    assert one_job["compute_cost"] == pytest.approx(24 * one_job["step_seconds"])
    plan(*flags, "--set", "store=s3://bucket/run", "--write-config", tmp_path / "ds.json")
    written = [with_planned_values(json.loads(path.read_text())) for path in sorted(tmp_path.glob("ds-site-*.json"))]
    written = [config["optimizer"]["params"] for config in written]
    assert [read_settings(params).site for params in written] == [f"site-{number}" for number in (1, 2, 3, 4)]
    assert {params["founder"] for params in written} == {"site-1"}


def test_islands_are_nodes_with_the_memory_of_all_their_machines(plan, capsys):
    with saved_config(LLAMA_70B) as model:
        flags = [model, "--nodes", 8, "--link", "100Gbps", "--set", "offload=false", "--set", "compression=20"]
        machines, islands = plan(*flags), plan(*flags, "--islands", 2)
        by_setting = plan(*flags, "--set", "node_size=32")
        slower = plan(*flags, "--islands", 2, "--island-link", "5GB/s")
        assert main(["plan", *map(str, flags), "--islands", "3"]) == 2
    assert "whole machines" in capsys.readouterr().err
    assert islands["lowrank"]["fits"] and not machines["lowrank"]["fits"] and "--islands" in machines["verdict"]
    assert islands["deepspeed_config"]["optimizer"]["params"]["node_size"] == 32 and by_setting == islands
    assert islands["dense"]["bytes_a_step"] == 2 * islands["parameters"]
    assert slower["lowrank"]["step_seconds"] > 1.5 * islands["lowrank"]["step_seconds"]


@pytest.mark.slow
def test_a_mixture_computes_with_its_active_parameters_and_sends_and_holds_all(plan, capsys):
    with saved_config(QWEN3_30B_A3B) as model:
        flags = [model, "--nodes", 4, "--islands", 2, "--link", "100Gbps", "--set", "bits=1", "--set", "rule=eigen"]
        without, parallel = plan(*flags), plan(*flags, "--expert-parallel", 8)
        assert main(["plan", *map(str, flags), "--expert-parallel", "32"]) == 2
    assert "a node's 16 devices" in capsys.readouterr().err
    assert (round(parallel["parameters"], -8), round(parallel["active_parameters"], -8)) == (30.5e9, 3.4e9)
    assert parallel["lowrank"]["bytes_a_step"] == pytest.approx(parallel["parameters"] / 8, rel=0.02)
    assert (parallel["lowrank"]["stage"], without["lowrank"]["stage"]) == (2, 3)
    passes = 6 * parallel["active_parameters"] * parallel["tokens_per_device"] / 400e12
    assert passes < parallel["dense"]["step_seconds"] - parallel["dense"]["waiting_seconds"] < 1.5 * passes


def test_fp64_has_its_own_rate(plan):
    flags = ["7b", "--link", "100Gbps", "--set", "rank=512", "--set", "rule=adam", "--device-fp64-tflops"]
    fast, slow = (plan(*flags, tflops)["lowrank"]["step_seconds"] for tflops in (40, 0.5))
    assert 0.15 < slow - fast < 0.6  # The refreshes take some 0.15 TFLOP of it.


@pytest.mark.parametrize(("setting", "numbers"), [("rank=512", 32000 * 512), ("local_steps=2", 6.74e9 / 2 / 8)])
def test_memory_counts_the_largest_message_that_a_rank_encodes(plan, setting, numbers):
    flags = ["7b", "--link", "100Gbps", "--set", setting, "--set", "rule=adam", "--device-memory", "999GB"]
    with mock.patch("lowrank_tools.planner.estimate.ENCODING_BYTES", 0):
        without = plan(*flags)["lowrank"]["memory"]
    assert plan(*flags)["lowrank"]["memory"] - without == pytest.approx(8 * numbers, rel=0.05)


def test_offload_accumulation_and_long_sequences_cost_what_they_should(plan):
    flags = ["7b", "--link", "10Gbps", "--set", "compression=30", "--set", "rule=adam"]
    plain, offloaded = (plan(*flags, "--set", f"offload={value}")["lowrank"] for value in ("false", "true"))
    assert offloaded["host_memory"] == pytest.approx(8 * 6.74e9, rel=0.01) and plain["host_memory"] == 0
    assert offloaded["offload_seconds"] == pytest.approx(1.2 * 6.74e9 / 25e9, rel=0.01)
    assert offloaded["busy"] < 1 - offloaded["offload_seconds"] / offloaded["step_seconds"]
    assert not plan(*flags, "--set", "offload=true", "--host-memory", "32GB")["lowrank"]["fits"]
    accumulating = plan(*flags, "--micro-batch-size", 1)["lowrank"]
    assert accumulating["accumulation"] == 8 and accumulating["waiting_seconds"] > plain["waiting_seconds"]
    assert plan(*flags, "--node-link", "10GB/s")["lowrank"]["node_seconds"] > 1
    assert plan(*flags, "--sequence-length", 16384)["lowrank"]["step_seconds"] > 1.1 * plain["step_seconds"]


def test_a_name_on_the_hub_needs_only_its_config(plan, tmp_path, capsys):
    published = LLAMA_70B | {"num_hidden_layers": 1, "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}}
    (config := tmp_path / "config.json").write_text(json.dumps(published))
    with mock.patch("huggingface_hub.hf_hub_download", return_value=config) as download:
        assert plan("org/model", "--link", "100Gbps")["parameters"] == plan(config, "--link", "100Gbps")["parameters"]
        download.assert_called_once_with("org/model", "config.json")
        download.side_effect = OSError
        assert main(["plan", "org/absent", "--link", "1Gbps"]) == 2 and "Check the name" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--round-trip", "1e999s"],
        ["--upload", "1e999Gbps"],
        ["--nodes", "1000000000"],
        ["--devices-per-node", "8,0"],
        ["--devices-per-node", "8,4", "--nodes", "3"],
        ["--device-tflops", "nan"],
        ["--device-tflops", "1e-320"],
        ["--device-price", "inf"],
        ["--sequence-length", "0"],
        ["--batch", "4"],
        ["--run-tokens", "many"],
        ["--steps", "9" * 400],
        ["--set", "compression=1e12"],
    ],
    ids=lambda flags: " ".join(flags)[:30],
)
def test_an_absurd_number_is_refused(flags):
    try:
        status = main(["plan", "micro", "--link", "1Gbps", "--device-price", "1", *flags])
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2


@pytest.mark.parametrize(("key", "size"), [("num_hidden_layers", 0), ("num_hidden_layers", 10**8), ("vocab_size", -1)])
def test_an_absurd_model_is_refused_by_the_name_of_its_size(tmp_path, capsys, key, size):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {key: size}))
    assert main(["plan", str(tmp_path), "--link", "1Gbps"]) == 2 and key in capsys.readouterr().err


def test_a_config_for_muon_stays_one_and_its_momentum_and_iteration_are_counted(plan, tmp_path):
    params = {"muon_lr": 0.02, "lr": "auto", "momentum": 0.9, "ns_method": "gram"}
    (theirs := tmp_path / "muon.json").write_text(json.dumps({"optimizer": {"type": "Muon", "params": params}}))
    flags = ["1b", "--link", "100Gbps", "--dtype", "bf16", "--set", "rank=256", "--micro-batch-size", "1"]
    muon, adam = plan(*flags, "--config", theirs), plan(*flags, "--set", "rule=adam")
    assert muon["deepspeed_config"]["optimizer"] == {
        "type": "LowRankMuon",
        "params": params | {"rank": 256, "node_size": 8},
    }
    assert muon["lowrank"]["memory"] - adam["lowrank"]["memory"] == pytest.approx(4 * 1.2e9 / 8, rel=0.1)
    assert muon["lowrank"]["step_seconds"] > 1.05 * adam["lowrank"]["step_seconds"]


def test_local_steps_wait_only_for_a_link_that_cannot_carry_a_sync_a_step(plan):
    flags = ["7b", "--round-trip", "100ms", "--set", "local_steps=10", "--set", "compression=250"]
    fast, slow = (plan(*flags, "--link", link)["lowrank"] for link in ("1Gbps", "100Mbps"))
    assert fast["waiting_seconds"] == 0 and fast["bytes_a_step"] == pytest.approx(6.74e9 * 2 / 250, rel=0.02)
    assert slow["step_seconds"] == pytest.approx(slow["bytes_a_step"] / 1.17e7, rel=1e-3)
    assert slow["step_seconds"] == pytest.approx(8 * slow["bytes_with_headers"] / 100e6)


def test_a_stores_bill_follows_the_downloads_which_a_second_hop_keeps_from_growing(plan):
    def store(sites, *flags):
        settings = ["--set", "store=s3://bucket/run", "--set", "bits=0.06"]
        return plan("7b", "--nodes", sites, "--link", "10Gbps", *settings, *flags)["store"]

    four, sixteen, offer = store(4), store(16), 6.738e9 * 0.06 / 8
    assert four["egress_cost"] == pytest.approx(10_000 * 4 * 3 * offer / 1e9 * 0.09, rel=0.05)
    assert sixteen["egress_cost"] / 16 == pytest.approx(four["egress_cost"] / 4 * (2 * 15 / 16) / 3, rel=0.01)
    assert plan("7b", "--link", "10Gbps", "--set", "store=runs")["lowrank"]["host_memory"] < 2 * 6.738e9
    free = store(4, "--traffic-price", 0, "--read-price", 0, "--write-price", 0)
    assert free["egress_cost"] == free["requests_cost"] == 0 < free["storage_cost"] < four["requests_cost"]
