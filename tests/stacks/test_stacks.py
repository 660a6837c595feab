"""Other people's trainers through `lowrank run`, beside their stock runs, between two network namespaces."""

import json
import runpy
import sys
import warnings
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import fsdp_lowrank
from lowrank_tools.cli import main
from tests.huggingface import fresh
from tests.stacks.scripts.common import SAVED_AT, STEPS

pytestmark = pytest.mark.stacks
SCRIPTS = Path(__file__).parent / "scripts"
EXPERTS = "2x2x1 --model.name qwen3 --parallelism.expert_parallel_degree"


def launch(script, switched_on, *arguments):
    command = [str(SCRIPTS / f"{script}.py"), *map(str, arguments)]
    with (
        fresh(),
        mock.patch.dict("os.environ", HF_DATASETS_CACHE=str(arguments[0].parent / "cache")),
        mock.patch.multiple(sys, argv=command, path=[str(SCRIPTS), *sys.path]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        if switched_on:
            assert main(["run", *(() if switched_on is True else ("--set", switched_on)), *command]) == 0
        else:
            runpy.run_path(command[0], run_name="__main__")
    return [str(warning.message) for warning in caught]


class Run:
    def __init__(self, cluster, script, variant, folder, switched_on=True, resume=None):
        self.folder, flags = folder, ("--resume", resume.folder) if resume else ()
        self.warnings = " ".join(cluster.run(launch, script, switched_on, folder, variant, *flags)[0])
        rows = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
        self.steps, self.losses, self.norms, self.sent = ([row[key] for row in rows] for key in rows[0])

    @property
    def bytes_a_step(self):
        """Of steps 3 to 8: after the start, and before the save."""
        return (self.sent[SAVED_AT - 2] - self.sent[1]) / (SAVED_AT - 3)


@pytest.mark.parametrize(
    ("script", "variant", "node_size", "resumes_exactly"),
    [
        ("nano", "aot_eager", 1, False),
        ("lightning_fit", "ddp", 2, False),
        ("lightning_fit", "zero2", 1, True),
        ("titan", "2x1x1", 1, True),
        pytest.param("titan", "2x2x2", 4, True, marks=pytest.mark.long),
        pytest.param("titan", f"{EXPERTS} 2", 2, True, id="titan-experts", marks=pytest.mark.long),
        ("trl_train", "sft-zero2", 1, True),
        ("trl_train", "dpo-zero2", 1, True),
        ("trl_train", "grpo-zero2", 1, True),
        pytest.param("trl_train", "sft-zero3", 2, True, marks=pytest.mark.long),
        pytest.param("trl_train", "dpo-zero3", 2, True, marks=pytest.mark.long),
        ("trl_train", "grpo-zero3", 2, True),
    ],
)
def test_it_saves_bytes_follows_stock_and_resumes(machines, tmp_path, script, variant, node_size, resumes_exactly):
    """Where only one rank saves, the other node's residual is lost."""
    setting = machines(2, node_size), script, variant
    stock, ours = Run(*setting, tmp_path / "stock", switched_on=False), Run(*setting, tmp_path / "ours")
    saving, gap = stock.bytes_a_step / ours.bytes_a_step, fmean(ours.losses[-4:]) / fmean(stock.losses[-4:]) - 1
    print(f"{script} {variant}: {saving:.1f}× fewer bytes, and a loss of {gap:+.1%}")
    assert saving > 10
    assert ours.losses[0] == pytest.approx(stock.losses[0], rel=1e-4)
    assert fmean(ours.losses[-4:]) < ours.losses[0] and gap < 0.1
    assert stock.norms[0] is None or ours.norms[0] == pytest.approx(stock.norms[0], rel=0.1)

    resumed = Run(*setting, tmp_path / "resumed", resume=ours)
    assert resumed.steps == list(range(SAVED_AT + 1, STEPS + 1)) and "fresh optimizer" not in resumed.warnings
    assert resumed.losses == pytest.approx(ours.losses[SAVED_AT:], rel=1e-5 if resumes_exactly else 0.02)

    switched = Run(*setting, tmp_path / "switched", resume=stock)
    assert switched.steps == resumed.steps and "fresh optimizer" in switched.warnings
    assert switched.losses[0] == pytest.approx(stock.losses[SAVED_AT], rel=1e-4)


@pytest.mark.parametrize("way", ["enable", "wrap"])
def test_zero_grad_works_through_lightnings_wrapper(way):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    with fsdp_lowrank.enable():
        model = torch.nn.Linear(40, 40)
        optimizer = torch.optim.AdamW(model.parameters()) if way == "enable" else fsdp_lowrank.wrap(model)
        wrapper = LightningOptimizer(optimizer)
        (model(torch.ones(40)).sum() * torch.nan).backward()
        wrapper.zero_grad()
        model(torch.ones(40)).sum().backward()
        optimizer.step()
    assert (optimizer.stats.steps, optimizer.stats.skipped_steps) == (1, 0)


@pytest.mark.long
def test_torchtitan_logs_stocks_gradient_norm(machines, tmp_path):
    """On its own debug model. With a rate of zero, both runs have the same gradient at every step."""
    flags = "--model.flavor debugmodel --optimizer.lr 0 --training.local_batch_size 1 --checkpoint.no_enable"
    setting = machines(2, 2), "titan", f"2x2x1 {flags}"
    stock, ours = Run(*setting, tmp_path / "stock", switched_on=False), Run(*setting, tmp_path / "ours")
    print(f"at most {max(abs(own / its - 1) for own, its in zip(ours.norms, stock.norms)):.1%} from stock's norm")
    assert len(ours.norms) == STEPS and ours.norms == pytest.approx(stock.norms, rel=0.03)


def test_torchtitans_expert_parallelism_changes_no_loss_or_norm_and_keeps_routers_alike(machines, tmp_path):
    """Its wire is exact, since signs would amplify the other order of sums."""
    cluster, exact = machines(2, 2), "wire_bits=32"
    without, ours = (Run(cluster, "titan", f"{EXPERTS} {degree}", tmp_path / degree, exact) for degree in "12")
    assert ours.losses == pytest.approx(without.losses, rel=1e-3)
    assert ours.norms == pytest.approx(without.norms, rel=1e-2)
    assert ours.bytes_a_step == pytest.approx(without.bytes_a_step, rel=0.02)
    assert_one_model(ours.folder, "ended")
    biases = [torch.load(ours.folder / f"router-biases-{rank}.pt") for rank in (0, 3)]
    assert torch.equal(*biases) and biases[0].any()


def test_torchtitans_export_of_experts_loads_in_transformers_and_gives_the_runs_loss(machines, tmp_path):
    flags = "--checkpoint.last_save_in_hf --checkpoint.last_save_model_only"
    ours = Run(machines(2, 2), "titan", f"{EXPERTS} 2 {flags}", tmp_path / "ours")
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "vocab_size": 264, "moe_intermediate_size": 128, "rope_theta": 1e6}
    export = ours.folder / f"checkpoint/step-{STEPS}"
    Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, **sizes).save_pretrained(export)
    model, found = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    tokens, loss = torch.load(ours.folder / "last-loss.pt")
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(loss, rel=1e-4)


def test_torchtitans_context_parallelism_changes_no_norm_and_no_weight(machines, tmp_path):
    """The first weights would depend on the layout. So both runs load them."""
    start = Run(machines(2, 1), "titan", "2x1x1 --training.steps 1", tmp_path / "start", switched_on=False)
    plain = f"2x1x1 --checkpoint.initial_load_path {start.folder}/checkpoint/step-1"
    flags = "--parallelism.context_parallel_degree 2 --parallelism.context_parallel_load_balancer None"
    ours = Run(machines(2, 2), "titan", f"{plain} {flags}", tmp_path / "ours", "wire_bits=32")
    without = Run(machines(2, 1), "titan", f"{plain} summed", tmp_path / "without", "wire_bits=32")
    assert ours.losses == pytest.approx(without.losses, rel=1e-3)
    assert ours.norms == pytest.approx(without.norms, rel=1e-2)
    assert ours.bytes_a_step == pytest.approx(without.bytes_a_step, rel=0.05)
    weights = (torch.load(run.folder / "ended-0.pt") for run in (ours, without))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


def launch_as_stages(script, setting, *arguments):
    """The cluster has numbered its ranks, so they only take the places that `lowrank run --stages 2` would give."""
    with mock.patch.dict("os.environ", GROUP_RANK=str(dist.get_rank() // 2 % 2)):
        return launch(script, setting, *arguments)


@pytest.mark.parametrize(
    ("setting", "schedule"),
    [("local_steps=3", "1F1B"), pytest.param("bits=1", "Interleaved1F1B", marks=pytest.mark.long)],
)
def test_torchtitans_pipeline_trains_as_stock_does_at_first_and_resumes_exactly(ranks, tmp_path, setting, schedule):
    flags = f"2x2x1 --parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule {schedule}"
    where = mock.Mock(run=lambda _, *arguments: ranks(8).run(launch_as_stages, *arguments)), "titan", flags
    stock, ours = Run(*where, tmp_path / "stock", switched_on=False), Run(*where, tmp_path / "ours", setting)
    assert ours.losses[0] == pytest.approx(stock.losses[0], rel=1e-4)
    assert ours.norms[0] == pytest.approx(stock.norms[0], rel=0.1)
    assert ours.losses[-1] < min(0.8 * ours.losses[0], 1.1 * stock.losses[-1])
    for copies in ((0, 2), (4, 6)):
        torch.testing.assert_close(*(torch.load(ours.folder / f"ended-{rank}.pt") for rank in copies), atol=0, rtol=0)
    resumed = Run(*where, tmp_path / "resumed", setting, resume=ours)
    assert resumed.losses == pytest.approx(ours.losses[SAVED_AT:], rel=1e-5)


def test_with_local_steps_torchtitan_resumes_exactly_and_all_nodes_validate_and_export_one_model(machines, tmp_path):
    flags = "--validation.enable --validation.freq 4 --validation.steps 1 --validation.dataset c4_test"
    flags += (
        f" --validation.dataset_path {tmp_path}/assets/data --validation.seq_len 32 --checkpoint.export_dtype bfloat16"
    )
    setting = machines(2, 2), "titan", f"2x2x1 {flags}"
    ours = Run(*setting, tmp_path / "ours", "local_steps=5")
    resumed = Run(*setting, tmp_path / "resumed", "local_steps=5", resume=ours)
    assert resumed.losses == pytest.approx(ours.losses[SAVED_AT:], rel=1e-5) and "own weights" not in ours.warnings
    assert_one_model(ours.folder, "validated", "ended")
    dcp_to_torch_save(ours.folder / f"checkpoint/step-{STEPS}", tmp_path / "export.pt")
    exported, ended = torch.load(tmp_path / "export.pt"), torch.load(ours.folder / "ended-0.pt")
    assert all(torch.equal(exported[name], weight.bfloat16()) for name, weight in ended.items())


def test_with_local_steps_lightning_validates_and_saves_the_shared_weights(machines, tmp_path):
    setting = machines(2, 2), "lightning_fit", "ddp"
    ours = Run(*setting, tmp_path / "ours", "local_steps=4")
    assert_one_model(ours.folder, "validated", "ended")
    saved, validated = torch.load(ours.folder / "saved.ckpt")["state_dict"], torch.load(ours.folder / "validated-0.pt")
    assert all(torch.equal(saved[name], weight) for name, weight in validated.items())
    resumed = Run(*setting, tmp_path / "resumed", "local_steps=4", resume=ours)
    assert resumed.losses == pytest.approx(ours.losses[SAVED_AT:], rel=0.05) and "state dict has" not in ours.warnings


def assert_one_model(folder, *moments):
    for moment in moments:
        torch.testing.assert_close(*(torch.load(folder / f"{moment}-{rank}.pt") for rank in (0, 2)), atol=0, rtol=0)
