"""Stored loss curves at each rule's default settings, which catch a drift of the numerics.

`python -m tests.backends.test_golden` records them again, for a change that is meant to move them.
"""

import json
from pathlib import Path

import pytest
import torch.distributed as dist

from benchmarks.harness.cluster import Cluster
from lowrank_tools.training import models
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import batch

CURVES = Path(__file__).with_name("golden.json")
ADAM, CLIP = {"rule": "adam"}, {"max_grad_norm": 1.0}
RUNS = {
    "eigen, zero2, 2 nodes": (2, Setup("zero2")),
    "eigen, fsdp1, 3 nodes": (3, Setup("fsdp1", CLIP)),
    "ddp, 1 rank": (1, Setup("ddp", ADAM)),
    "zero2, 2 nodes": (2, Setup("zero2", ADAM | CLIP)),
    "fsdp1, 3 nodes": (3, Setup("fsdp1", ADAM | CLIP)),
    "zero3, 2x2, bf16": (4, Setup("zero3", ADAM | {"node_size": 2}, dtype="bf16")),
    "fsdp2, 2x2": (4, Setup("fsdp2", ADAM | CLIP | {"node_size": 2})),
    "the published recipe": (2, Setup("ddp", {"preset": "tsr-adam", "rank": 8, "refresh_every": 5})),
}


def curve(setup):
    model = models.build_llama(models.llama_config(models.PRESETS["micro"], 128), 0)
    trainee, losses = prepare(model, setup), []
    for step in range(10 if trainee.optimizer.settings.rule == "eigen" else 20):  # Signs amplify last bits sooner.
        tokens = batch(step, 24).chunk(dist.get_world_size())[dist.get_rank()]
        losses.append(float(trainee.backward(lambda model, tokens=tokens: models.next_token_loss(model, tokens))))
        trainee.step()
    return losses


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if world > 2 else ()) for name, (world, _) in RUNS.items()]
)
def test_the_loss_follows_its_stored_curve(ranks, name):
    """The margin is for other processors and orders of summation, whose last bits the wire's rounding amplifies."""
    world, setup = RUNS[name]
    assert ranks(world).run(curve, setup)[0] == pytest.approx(json.loads(CURVES.read_text())[name], rel=3e-3)


if __name__ == "__main__":
    lines = []
    for name, (world, setup) in RUNS.items():
        with Cluster(world) as cluster:
            lines.append(f"  {json.dumps(name)}: {json.dumps(cluster.run(curve, setup)[0])}")
    CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
