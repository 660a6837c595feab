"""The quality benchmark can be trusted: every contestant runs, keeps its budget, and is tied to its code."""

from dataclasses import replace

import pytest
import torch

from benchmarks.harness.ledger import Ledger, digest
from benchmarks.harness.panel import bf16, local_report, studies
from benchmarks.harness.panel.comparison import compare, extra_tokens
from benchmarks.harness.panel.contestant import Run
from benchmarks.harness.panel.results import CONTESTANTS
from benchmarks.harness.panel.training import train
from benchmarks.harness.panel.workload import SEQUENCE_LENGTH, Workload
from lowrank_tools.data.corpus import Corpus
from lowrank_tools.data.tokens import cache_tokens

ADAMW = Run(Workload("llama", 64, "prose", 300, 20, 256), "dense", 3e-3, 1e-2, bf16=False)
FIXED_BITS = {"Dense 1 bit": 1, "Dense 2 bits": 2, "Dense Muon": 32}


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    whole = Corpus(cache_tokens([text], [], tmp_path_factory.mktemp("tokens"), None, 300), SEQUENCE_LENGTH, 0)
    whole.valid.count = 4
    return lambda run: train(run, CONTESTANTS[run.contestant], whole, compiled=False)


@pytest.mark.parametrize("name", studies.ENTRIES)
@pytest.mark.slow
def test_every_contestant_learns_within_its_budget(trained, name):
    result = trained(replace(ADAMW, bits=1.5, **studies.ENTRIES[name].start))
    assert result["loss"] < result["curve"][0] - 0.05
    if name in FIXED_BITS:
        assert FIXED_BITS[name] <= result["bits"] < FIXED_BITS[name] + 0.4
    else:  # In so short a run, the first bases of GaLore and TSR-Adam weigh more.
        assert 1.0 < result["bits"] < (2.1 if name in ("GaLore", "TSR-Adam") else 1.7)


@pytest.mark.parametrize("name", [*local_report.ENTRIES, "sketches"])
@pytest.mark.slow
def test_every_contestant_with_local_steps_learns_within_its_budget(trained, name):
    run = local_report.first_trial(ADAMW, local_report.OURS if name == "sketches" else name, 0.8, local_steps=2)
    result = trained(replace(run, contestant="sketched deltas") if name == "sketches" else run)
    assert result["loss"] < result["curve"][0] - 0.05 and 0.6 < result["bits"] < 0.85


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.parametrize("contestant", ["dense", "lowrank"])
@pytest.mark.slow
def test_muon_learns_on_the_other_families(trained, family, contestant):
    workload = replace(ADAMW.workload, family=family, steps=10, recipe="torch's")
    result = trained(replace(ADAMW, workload=workload, contestant=contestant, rule="muon"))
    assert result["loss"] < result["curve"][0] - 0.3


def test_a_result_is_used_again_only_while_its_code_is_the_same(tmp_path):
    calls, source = [], tmp_path / "rule.py"
    ledger = Ledger(
        tmp_path / "runs.jsonl",
        lambda run: calls.append(run) or {"loss": len(calls)},
        lambda run: digest.__wrapped__(("*.py",), tmp_path),
    )
    losses = []
    for code in ("RATE = 1\n", '"""Words."""\n\nRATE = 1  # More words.\n', "RATE = 2\n"):
        source.write_text(code)
        losses.append(ledger[ADAMW]["loss"])
    assert losses == [1, 1, 2]


def test_a_search_finds_the_best_rates_and_keeps_to_its_trials(tmp_path):
    tried = []

    def bowl(run):
        tried.append(run)
        return {"loss": abs(run.lr - 1.5e-3) + abs(run.embedding_lr - 2e-2)}

    best = studies.tuned_adamw(Ledger(tmp_path / "runs.jsonl", bowl, lambda run: ""), ADAMW)
    assert (best.lr, best.embedding_lr) == (1.5e-3, 2e-2) and len(tried) == studies.ADAMW_TRIALS


def test_gaps_are_paired_by_seed_and_turned_into_tokens_by_a_power_law(tmp_path):
    def power_law(run):
        tokens = run.workload.steps / (1.25 if run.contestant == "lowrank" else 1)
        loss = (3 + run.seed) * tokens**-0.1
        return {"loss": loss, "curve": [loss], "bits": 1}

    results = Ledger(tmp_path / "runs.jsonl", power_law, lambda run: "")
    found = compare(results, replace(ADAMW, contestant="lowrank"), ADAMW, studies.SEEDS)
    assert str(found) == "+2.26% ± 0.00" and extra_tokens(results, ADAMW, found.gap) == pytest.approx(0.25)


def test_widened_matmuls_round_as_the_stock_ones_do_and_leave_no_trace(monkeypatch):
    torch.manual_seed(0)
    left, right, bias = torch.randn(48, 96).bfloat16(), torch.randn(96, 40).bfloat16(), torch.randn(40).bfloat16()

    def products():
        batched, into = torch.bmm(left[None], right[None])[0], torch.mm(left, right, out=left.new_empty(48, 40))
        return torch.stack([left @ right, batched, into, torch.addmm(bias, left, right, beta=2, alpha=0.5)])

    stock, in_fp32, calls = products(), bf16._in_fp32, []
    monkeypatch.setattr(bf16, "_in_fp32", lambda *args, **options: calls.append(args) or in_fp32(*args, **options))
    with bf16.widened_matmuls():
        widened = products()
        left.float() @ right.float()
    assert torch.equal(products(), stock) and len(calls) == 4
    torch.testing.assert_close(widened, stock)
    assert (widened == stock).float().mean() > 0.99
