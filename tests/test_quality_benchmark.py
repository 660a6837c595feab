"""The quality benchmark can be trusted: every contestant runs, keeps its budget, and is tied to its code."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import fsdp_lowrank
from benchmarks.harness.ledger import Ledger, digest
from benchmarks.harness.panel import bf16, for_the_planner, for_the_races, local_report, report, studies
from benchmarks.harness.panel.comparison import compare, extra_tokens
from benchmarks.harness.panel.contestant import Run
from benchmarks.harness.panel.results import CONTESTANTS, code_of
from benchmarks.harness.panel.soap import Soap
from benchmarks.harness.panel.threaded_nodes import ThreadedNodes
from benchmarks.harness.panel.training import train
from benchmarks.harness.panel.workload import SEQUENCE_LENGTH, Workload
from benchmarks.harness.tables import DOCS
from benchmarks.quality import PARTS
from lowrank_core.settings import read_settings
from lowrank_tools.data.corpus import Corpus
from lowrank_tools.data.tokens import cache_tokens
from lowrank_tools.training.probe import Probe, batch
from tests.layouts import with_frozen_as_buffers

ADAMW = Run(Workload("llama", 64, "prose", 300, 20, 256), "dense", 3e-3, 1e-2, bf16=False)
FIXED_BITS = {"Dense 1 bit": 1, "Dense 2 bits": 2, "Dense Muon": 32, "Dense SOAP": 32}
RULES = ("adam", "eigen", "muon")
ENTRIES = studies.ENTRIES | studies.CEILINGS | {"lowrank, adam": studies.Entry({"contestant": "lowrank"}, ())}


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    whole = Corpus(cache_tokens([text], [], tmp_path_factory.mktemp("tokens"), None, 300), SEQUENCE_LENGTH, 0)
    whole.valid.count = 4
    return lambda run: train(run, CONTESTANTS[run.contestant], whole, compiled=False)


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.slow
def test_every_contestant_learns_within_its_budget(trained, name):
    result = trained(replace(ADAMW, bits=1.5, **ENTRIES[name].start))
    assert result["loss"] < result["curve"][0] - 0.05
    if name in FIXED_BITS:
        assert FIXED_BITS[name] <= result["bits"] < FIXED_BITS[name] + 0.4
    else:  # In so short a run, the first bases of GaLore and TSR-Adam weigh more.
        assert 1.0 < result["bits"] < (2.1 if name in ("GaLore", "TSR-Adam") else 1.7)


@pytest.mark.parametrize("name", local_report.ENTRIES)
@pytest.mark.slow
def test_every_contestant_with_local_steps_learns_within_its_budget(trained, name):
    result = trained(local_report.first_trial(ADAMW, name, 0.8, local_steps=2))
    assert result["loss"] < result["curve"][0] - 0.05 and 0.6 < result["bits"] < 0.85


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.parametrize("contestant", ["dense", "lowrank"])
@pytest.mark.slow
def test_muon_learns_on_the_other_families(trained, family, contestant):
    workload = replace(ADAMW.workload, family=family, steps=10, recipe="torch's")
    result = trained(replace(ADAMW, workload=workload, contestant=contestant, rule="muon"))
    assert result["loss"] < result["curve"][0] - 0.3


def distance_of_threads_from_ranks(settings, steps=5):
    model, twin, rank = Probe(), with_frozen_as_buffers(Probe()), dist.get_rank()
    trained = list(twin.parameters())
    optimizer = fsdp_lowrank.wrap(model, **settings)
    threads = ThreadedNodes(twin, [{"params": trained}], read_settings(settings), nodes=4)
    for step in range(steps):
        parts = batch(step, 16).chunk(4)
        model(parts[rank]).backward()
        optimizer.step()
        optimizer.zero_grad()
        by_node = [torch.autograd.grad(twin(part), trained) for part in parts]
        threads.step({param: torch.stack(gradients) for param, gradients in zip(trained, zip(*by_node))})
    assert threads.engines[rank].stats.bytes_by_kind["refresh"] == optimizer.stats.bytes_by_kind["refresh"]
    optimizer.detach()
    return max(float((twin.state_dict()[name] - value).abs().max()) for name, value in model.state_dict().items())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_four_nodes_on_threads_get_the_very_weights_of_four_ranks(ranks, rule):
    settings = {"rule": rule, "lr": 0.01, "rank": 5, "wire_bits": None if rule == "eigen" else 2, "max_grad_norm": 0.3}
    assert ranks(4).run(distance_of_threads_from_ranks, settings) == [0.0] * 4


@pytest.mark.parametrize("name", ["powersgd", "top-k", "1 bit"])
def test_a_rivals_nodes_keep_residuals_of_their_own_and_lose_no_gradient(name):
    model = torch.nn.Linear(64, 96, bias=False)
    groups = [{"params": params} for params in ([model.weight], [], [])]
    rival = CONTESTANTS[name](model, groups, replace(ADAMW, bits=1.0))
    gradients = torch.randn(4, 96, 64, generator=torch.Generator().manual_seed(0))
    rival.steps = 1
    arrived = rival.compress(model.weight, gradients.clone()).view(96, 64)
    residuals = rival.residuals[model.weight]
    torch.testing.assert_close(arrived + residuals.mean(0), gradients.mean(0))
    assert not torch.allclose(residuals[0], residuals[1]) and (residuals.mean(0).norm() < gradients.mean(0).norm())


def test_soap_takes_the_same_steps_in_any_coordinates():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.linalg.qr(torch.randn(2, 6, 6, generator=generator, dtype=torch.float64)).Q
    plain, rotated = (torch.nn.Parameter(torch.zeros(6, 6, dtype=torch.float64)) for _ in range(2))
    optimizer = Soap([{"params": [plain, rotated], "lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.1}])
    for gradient in torch.randn(25, 6, 6, generator=generator, dtype=torch.float64):
        plain.grad, rotated.grad = gradient, left @ gradient @ right
        optimizer.step()
    torch.testing.assert_close(rotated, left @ plain @ right)
    assert plain.norm() > 0.5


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


def test_the_eigen_rules_code_counts_only_for_its_own_runs():
    eigen, adam = (replace(ADAMW, contestant="lowrank", rule=rule) for rule in ("eigen", "adam"))
    assert code_of(replace(eigen, settings='{"rule": "adam"}')) == code_of(adam) != code_of(eigen)


def test_a_search_finds_the_best_beta_and_rates_and_keeps_to_its_trials(tmp_path):
    tried = []

    def bowl(run):
        tried.append(run)
        return {"loss": abs(run.beta1 - 0.8) + abs(run.lr - 6e-3) + abs(run.embedding_lr - 8e-2)}

    best = studies.tuned_adamw(Ledger(tmp_path / "runs.jsonl", bowl, lambda run: ""), replace(ADAMW, beta1=0.9))
    assert (best.beta1, best.lr, best.embedding_lr) == (0.8, 6e-3, 8e-2) and len(tried) == studies.ADAMW_TRIALS


def test_gaps_are_paired_by_seed_and_turned_into_tokens_by_a_power_law(tmp_path):
    def power_law(run):
        tokens = run.workload.steps / (1.25 if run.contestant == "lowrank" else 1)
        loss = (3 + run.seed) * tokens**-0.1
        return {"loss": loss, "curve": [loss], "bits": 1}

    results = Ledger(tmp_path / "runs.jsonl", power_law, lambda run: "")
    found = compare(results, replace(ADAMW, contestant="lowrank"), ADAMW, studies.SEEDS)
    assert str(found) == "+2.26% ± 0.00" and extra_tokens(results, ADAMW, found.gap) == pytest.approx(0.25)


@pytest.mark.slow
def test_every_part_fills_a_table_of_the_docs_and_the_planner_keeps_the_rows_of_other_parts(tmp_path, monkeypatch):
    def made_up(run):
        loss = (3 + run.seed) * run.workload.steps**-0.1 * (1 if run.contestant == "dense" else 1.02)
        return {"loss": loss, "curve": [loss], "bits": run.bits or 1, "parameters": 1000}

    tables, results = {}, Ledger(tmp_path / "runs.jsonl", made_up, lambda run: "")
    (planners := tmp_path / "measured.json").write_text("[]")
    monkeypatch.setattr(for_the_planner, "FILE", planners)
    monkeypatch.setattr(for_the_races, "TOKENS_FILE", tmp_path / "tokens.json")
    for module in (report, local_report):
        monkeypatch.setattr(module, "publish", tables.__setitem__)
    monkeypatch.setattr(local_report, "FIGURES", tmp_path)
    for name in [*PARTS, "adam"]:
        PARTS[name](results)
    pages = "".join(page.read_text(encoding="utf-8") for page in DOCS.rglob("*.md"))
    assert all(f"<!-- {name} -->" in pages for name in tables)
    assert all("+2.00%" in tables[f"quality: {name}"] for name in ("adam", "eigen", "muon", "rivals", "held out"))
    every_step = [row for row in json.loads(planners.read_text()) if not row["local_steps"]]
    assert [(row["rule"], row["gap"]) for row in every_step] == [(rule, 0.02) for rule in sorted(2 * RULES)]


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
