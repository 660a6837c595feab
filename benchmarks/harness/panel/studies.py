"""The panel, and which runs each table of the quality benchmark is made of."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.harness.ledger import Ledger
from benchmarks.harness.search import best_trial

from .contestant import Run
from .workload import Workload

TIGHT_BITS = 0.32
BUDGETS = (None, TIGHT_BITS)
SEEDS = (0, 1, 2)
ADAMW_TRIALS, MUON_TRIALS, RIVAL_TRIALS = 8, 3, 5
SHORTER = 0.7
"""AdamW also trains for this share of the steps, which tells what a difference in loss is worth in tokens."""


def _start(workload: Workload, lr: float, embedding_lr: float) -> Run:
    return Run(workload, "dense", lr, embedding_lr, beta1=0.8)


TUNING = {
    "Llama": _start(Workload("llama", 96, "prose", 1024, 400, 2048), 6e-3, 4.8e-2),
    "Wide GPT-2": _start(Workload("gpt2", 256, "code", 1024, 200, 1024, "torch's"), 4e-4, 1.2e-2),
    "Large vocabulary": _start(Workload("llama", 64, "prose", 32000, 200, 512), 3e-3, 9.6e-2),
    "Large batch": _start(Workload("llama", 64, "code", 1024, 200, 8192), 8e-3, 3.2e-2),
    "Small GPT-2": _start(Workload("gpt2", 96, "prose", 512, 600, 2048), 3e-3, 1.2e-2),
    "Long run": _start(Workload("llama", 64, "prose", 1024, 2300, 2048), 4e-3, 8e-3),
}
HELD_OUT = {
    "Experts": _start(Workload("mixtral", 64, "code", 1024, 300, 2048), 8e-3, 4.8e-2),
    "GPT-2, large vocabulary": _start(Workload("gpt2", 96, "prose", 32000, 200, 512, "torch's"), 4e-3, 1.2e-2),
}
PANEL = TUNING | HELD_OUT
"""Each workload, with the rates at which AdamW's search begins."""
WIDTHS = {
    width: _start(Workload("llama", width, "prose", 1024, 300, 1024), lr, 2.4e-2)
    for width, lr in ((64, 8e-3), (128, 3e-3), (256, 1.5e-3))
}
RIVALS_ON = "Llama"
VARIANTS: list[dict[str, Any]] = [{"refresh_every": 16}, {"wire_bits": 2}]
VARIANTS += [{"rule": "adam"} | change for change in ({}, {"residual": False}, {"equalize": False})]


class Entry(NamedTuple):
    """A contestant of the table of rivals."""

    start: dict[str, Any]
    """How its first trial differs from tuned AdamW."""
    knobs: Sequence[str]
    rate: float = 1
    """Its first rate, as a multiple of AdamW's."""


_RATES, _RATE_AND_BETA, _RATE_AND_MOMENTUM = ("lr", "embedding_lr"), ("lr", "beta1"), ("lr", "muon_momentum")
_POWERSGD = {"contestant": "powersgd", "beta1": 0.5}
ENTRIES = {
    "lowrank, Muon": Entry({"contestant": "lowrank", "rule": "muon", "muon_momentum": 0.95}, _RATE_AND_MOMENTUM, 2),
    "lowrank": Entry({"contestant": "lowrank", "rule": "eigen"}, _RATE_AND_BETA),
    "PowerSGD": Entry(_POWERSGD, _RATE_AND_BETA),
    "PowerSGD, Muon": Entry(_POWERSGD | {"rule": "muon", "muon_momentum": 0.6}, _RATE_AND_MOMENTUM, 2),
    "PowerSGD, SOAP": Entry(_POWERSGD | {"rule": "soap"}, _RATE_AND_BETA),
    "Top-k": Entry({"contestant": "top-k", "beta1": 0.5}, _RATE_AND_BETA),
    "DiLoCo": Entry({"contestant": "diloco", "outer_momentum": 0.3, "outer_lr": 0.8}, ("outer_momentum", "outer_lr")),
    "GaLore": Entry({"contestant": "galore"}, _RATES, 4),
    "TSR-Adam": Entry({"contestant": "lowrank", "settings": json.dumps({"preset": "tsr-adam"})}, _RATES, 4),
    "Dense 1 bit": Entry({"contestant": "1 bit", "beta1": 0.5}, _RATE_AND_BETA),
    "Dense 2 bits": Entry({"contestant": "2 bits", "beta1": 0.65}, _RATE_AND_BETA),
}
CEILINGS = {
    "Dense Muon": Entry({"rule": "muon", "muon_momentum": 0.9}, _RATE_AND_MOMENTUM, 2),
    "Dense SOAP": Entry({"rule": "soap"}, _RATE_AND_BETA, 2),
}
"""What a better optimizer gains when nothing is compressed."""
CLOSEST = {
    TIGHT_BITS: ("PowerSGD", "PowerSGD, SOAP", "Top-k", "DiLoCo"),
    None: ("PowerSGD", *CEILINGS),
}
"""Those that the default rule is compared with on all seeds, by the budget."""
OTHER_RIVALS = ("lowrank", "PowerSGD, Muon", "Dense 1 bit", "Dense 2 bits", "GaLore", "TSR-Adam")
"""These meet on one seed, at the default budget."""


def search(results: Ledger, start: Run, knobs: Sequence[str], trials: int) -> Run:
    return best_trial(lambda run: results[run]["loss"], start, knobs, trials)


def tuned_adamw(results: Ledger, start: Run) -> Run:
    return search(results, start, ("beta1", *_RATES), ADAMW_TRIALS)


def shortened(run: Run) -> Run:
    return replace(run, workload=replace(run.workload, steps=round(SHORTER * run.workload.steps)))


def seeds_of(run: Run) -> Sequence[int]:
    """Each of these two costs as much as several of the others."""
    with_one_seed = [PANEL[name].workload for name in ("Long run", "GPT-2, large vocabulary")]
    return SEEDS[:1] if run.workload in with_one_seed else SEEDS


def over_seeds(run: Run) -> list[Run]:
    return [replace(run, seed=seed) for seed in seeds_of(run)]


def _first_trial(adamw: Run, entry: Entry) -> Run:
    return replace(adamw, lr=float(f"{adamw.lr * entry.rate:.3g}"), **entry.start)


def with_rule(results: Ledger, adamw: Run, rule: str) -> Run:
    """Muon's rule looks for the rate of the hidden matrices. The others keep AdamW's hyperparameters."""
    if rule != "muon":
        return replace(adamw, contestant="lowrank", rule=rule)
    first = _first_trial(adamw, ENTRIES["lowrank, Muon"])
    return search(results, first, ["lr"], MUON_TRIALS)


def tuned_entry(results: Ledger, adamw: Run, name: str, bits: float | None = None) -> Run:
    """All have the same number of trials."""
    entry = (ENTRIES | CEILINGS)[name]
    return search(results, replace(_first_trial(adamw, entry), bits=bits), entry.knobs, RIVAL_TRIALS)
