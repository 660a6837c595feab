"""The contestants by name, and the ledger of their runs."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from benchmarks.harness.ledger import EIGEN, STEP, Ledger, digest
from lowrank_tools.training.models import lr_factor

from . import local_rivals, rivals
from .contestant import Contestant, Run
from .local_steps import LocalSteps
from .nodes import Nodes
from .ours import Ours, settings_of
from .threaded_nodes import plan_for
from .training import VALIDATION_WINDOWS, train
from .workload import SEQUENCE_LENGTH, Workload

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
}
_HERE = "benchmarks/harness/panel"
_TRAINING = tuple(f"{_HERE}/{name}.py" for name in ("workload", "contestant", "training"))
_SOAP = (f"{_HERE}/soap.py", "lowrank_core/method/adam.py")
_WIRE = (f"{_HERE}/wire.py", "lowrank_core/codecs/levels.py")
_OURS = (f"{_HERE}/ours.py", f"{_HERE}/threaded_nodes.py", *STEP)
_RIVALS = (
    f"{_HERE}/rivals.py",
    *(f"lowrank_core/method/{name}.py" for name in ("equalize", "refresh", "adam", "clipping")),
    *_WIRE,
)
_NODES = (
    *(f"{_HERE}/{name}.py" for name in ("nodes", "local_steps", "local_rivals")),
    *(f"lowrank_core/{name}.py" for name in ("method/muon", "method/outer", "planning/syncs")),
    *_WIRE,
)


def code_of(run: Run) -> str:
    own = {"dense": (), "lowrank": _OURS}.get(run.contestant, _RIVALS)
    if issubclass(CONTESTANTS[run.contestant], Nodes):
        own = _NODES
    is_eigen = run.contestant == "lowrank" and settings_of(run).rule == "eigen"
    return digest((*_TRAINING, *own, *(_SOAP if run.rule == "soap" else ())), without=() if is_eigen else EIGEN)


def open_results(novels: Path, path: Path) -> Ledger:
    def trained(run: Run) -> dict[str, Any]:
        return train(run, CONTESTANTS[run.contestant], run.workload.corpus(novels, run.seed))

    def origin(run: Run) -> str:
        plan = f" with {_plan_digest(run)}" if run.contestant == "lowrank" else ""
        return f"{code_of(run)}{plan} on {_inputs_digest(run.workload, run.seed, novels)}"

    return Ledger(path, trained, origin)


@functools.cache
def _plan_digest(run: Run) -> str:
    """Digest the plan itself, so that a row outlives a change to the ranks of other models."""
    plan = plan_for(run.workload.model(0), settings_of(run))
    facts: list[object] = [plan.rules, plan.bits, plan.dense_bits, plan.norm_bits, plan.fixed_bytes]
    for name, matrix in plan.matrices.items():
        facts += [name, matrix.rank, matrix.sketch_width, matrix.refresh_every, matrix.adaptive]
        facts += [f"{matrix.step_scale:.6g}", f"{matrix.average_bytes:.6g}", matrix.slabs]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]


@functools.cache
def _inputs_digest(workload: Workload, seed: int, novels: Path) -> str:
    """Digest the windows and the schedule themselves, so that a row outlives changes to the code that gives them."""
    corpus = workload.corpus(novels, seed)
    train = corpus.train.take(range(workload.steps * workload.batch_tokens // SEQUENCE_LENGTH))
    valid = corpus.valid.take(range(min(VALIDATION_WINDOWS, corpus.valid.count)))
    schedule = " ".join(f"{lr_factor(step, workload.steps):.6f}" for step in range(workload.steps))
    return hashlib.sha256(train.numpy().tobytes() + valid.numpy().tobytes() + schedule.encode()).hexdigest()[:8]
