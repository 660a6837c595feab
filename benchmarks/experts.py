"""A mixture of 16 experts beside AdamW, and three ways to give a stack of experts its bases."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from benchmarks.harness.ledger import METHOD, Ledger, digest
from benchmarks.harness.panel import bf16
from benchmarks.harness.panel.comparison import compare
from benchmarks.harness.panel.contestant import Contestant, Run
from benchmarks.harness.panel.ours import Ours
from benchmarks.harness.panel.studies import SEEDS, search
from benchmarks.harness.panel.training import CURVE_WINDOWS, train
from benchmarks.harness.panel.workload import Groups, Workload
from benchmarks.harness.tables import RESULTS, markdown, publish
from lowrank_core.method.eigen import frame
from lowrank_core.planning.selection import Parameter

EXPERTS, WIDTH, EXPERT_WIDTH = 16, 64, 48
ADAMW_TRIALS = 5
CODE = (*METHOD, "benchmarks/experts.py", "benchmarks/harness/panel/*.py")


@dataclass(frozen=True)
class ManyExperts(Workload):
    def model(self, seed: int) -> nn.Module:
        config: Any = super().model(seed).config
        config.num_local_experts, config.intermediate_size = EXPERTS, EXPERT_WIDTH
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


START = Run(ManyExperts("mixtral", WIDTH, "code", 1024, 300, 2048), "dense", 8e-3, 4.8e-2, beta1=0.65)
"""These are AdamW's best on the panel's mixture of four."""


def _as_one_matrix() -> AbstractContextManager[object]:
    return mock.patch.object(Parameter, "muon_shape", Parameter.matrix_shape)


@contextmanager
def _with_one_side_shared() -> Iterator[None]:
    """A layer's experts turn one basis for the side that faces the residual stream, by their mean statistics."""
    stock = frame.turned

    def turned(basis: Tensor, correlations: Tensor, energy: Tensor) -> Tensor:
        if len(basis) % EXPERTS or basis.shape[1] != WIDTH:
            return stock(basis, correlations, energy)
        means = (each.unflatten(0, (-1, EXPERTS)).mean(1) for each in (correlations, energy))
        return stock(basis[::EXPERTS], *means).repeat_interleave(EXPERTS, 0)

    with mock.patch.object(frame, "turned", turned):
        yield


BASES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "Bases for each expert": nullcontext,
    "One tall matrix": _as_one_matrix,
    "One side shared": _with_one_side_shared,
}


@torch.no_grad()
def _loads(model: nn.Module, windows: Tensor) -> list[list[float]]:
    """Return each layer's tokens by expert, as multiples of an even share."""
    choices = [logits.topk(2).indices.flatten() for logits in model(input_ids=windows[:, :-1]).router_logits]
    return [(each.bincount(minlength=EXPERTS) * EXPERTS / len(each)).tolist() for each in choices]


def open_results(novels: Path, path: Path) -> Ledger:
    def trained(run: Run) -> dict[str, Any]:
        corpus, models = run.workload.corpus(novels, run.seed), []

        def contestant(model: nn.Module, groups: Groups, run: Run) -> Contestant:
            models.append(model)
            return (Ours if run.contestant in BASES else Contestant)(model, groups, run)

        with BASES.get(run.contestant, nullcontext)():
            row = train(run, contestant, corpus)  # type: ignore[arg-type]
        return row | {"loads": _loads(models[0], corpus.valid.take(range(CURVE_WINDOWS)))}

    return Ledger(path, trained, lambda run: digest(CODE))


def _row(results: Ledger, name: str, run: Run, adamw: Run) -> dict[str, object]:
    """The two ways that lowrank does not ship get one seed."""
    seeds = SEEDS[:1] if name in list(BASES)[1:] else SEEDS
    comparison = compare(results, run, adamw, seeds)
    layers = torch.tensor([layer for seed in seeds for layer in results[replace(run, seed=seed)]["loads"]])
    return {
        "": name,
        "Bits": f"{comparison.bits:.3g}",
        "Loss on seed 0": f"{results[run]['loss']:.3f}",
        "Against AdamW": "" if run == adamw else comparison,
        "Busiest expert": f"{layers.amax(1).mean():.2f}",
        "Spread of the load": f"{layers.std(1).mean():.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    parser.add_argument("--results", type=Path, default=RESULTS / "experts.jsonl", help="runs in it are not repeated")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results = open_results(args.data, args.results)
    with bf16.widened_matmuls(not bf16.has_instructions()):
        adamw = search(results, START, ("lr", "beta1"), ADAMW_TRIALS)
        runs = {"AdamW": adamw} | {name: replace(adamw, contestant=name, rule="eigen") for name in BASES}
        publish("experts", markdown([_row(results, name, run, adamw) for name, run in runs.items()]))


if __name__ == "__main__":
    main()
