"""The contestants by name, and the ledger of their runs."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from benchmarks.harness.ledger import METHOD, Ledger, digest

from . import local_rivals, rivals
from .contestant import Contestant, Run
from .local_steps import LocalSteps
from .nodes import Nodes
from .ours import Ours
from .training import train
from .workload import Workload

CONTESTANTS: dict[str, type[Contestant]] = {
    "dense": Contestant,
    "lowrank": Ours,
    "powersgd": rivals.PowerSGD,
    "1 bit": rivals.OneBit,
    "2 bits": rivals.TwoBits,
    "top-k": rivals.TopK,
    "galore": rivals.GaLore,
    "diloco": rivals.DiLoCo,
    "local steps": LocalSteps,
    "streaming diloco": local_rivals.StreamingDiLoCo,
    "muloco": local_rivals.MuLoCo,
    "sparseloco": local_rivals.SparseLoCo,
    "sketched deltas": local_rivals.SketchedDeltas,
}
_HERE = "benchmarks/harness/panel"
_TRAINING = (
    *(f"{_HERE}/{name}.py" for name in ("workload", "contestant", "training")),
    "lowrank_tools/data/corpus.py",
    "lowrank_tools/training/models.py",
)
_RIVALS = (
    f"{_HERE}/rivals.py",
    *(f"lowrank_core/{name}.py" for name in ("codecs/levels", "method/equalize", "method/refresh", "method/adam")),
)
_NODES = (
    *(f"{_HERE}/{name}.py" for name in ("nodes", "local_steps", "local_rivals")),
    *(f"lowrank_core/{name}.py" for name in ("codecs/levels", "method/muon", "method/outer", "planning/syncs")),
)


def code_of(run: Run) -> str:
    if issubclass(CONTESTANTS[run.contestant], Nodes):
        return digest((*_TRAINING, *_NODES))
    own = {"dense": (), "lowrank": (f"{_HERE}/ours.py", *METHOD)}.get(run.contestant, _RIVALS)
    return digest((*_TRAINING, *own))


def open_results(novels: Path, path: Path) -> Ledger:
    def trained(run: Run) -> dict[str, Any]:
        return train(run, CONTESTANTS[run.contestant], run.workload.corpus(novels, run.seed))

    def origin(run: Run) -> str:
        return f"{code_of(run)} on {_tokens_digest(run.workload, novels)}"

    return Ledger(path, trained, origin)


@functools.cache
def _tokens_digest(workload: Workload, novels: Path) -> str:
    corpus = workload.corpus(novels, 0)
    return hashlib.sha256(corpus.train.tokens.tobytes() + corpus.valid.tokens.tobytes()).hexdigest()[:8]
