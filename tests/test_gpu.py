"""NCCL, CUDA streams and bf16: `pytest -m gpu`."""

from unittest import mock

import pytest
import torch

from benchmarks.harness.cluster import Cluster
from lowrank_core.planning import parcels
from lowrank_tools.training.audit import TOLERANCE, distance_from_reference
from lowrank_tools.training.backends import BACKENDS, Setup, has_deepspeed
from tests.layouts import everything, identical, probe, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
AVAILABLE = [backend for backend in BACKENDS if has_deepspeed() or not backend.startswith("zero")]


@pytest.fixture
def gpus():
    with Cluster(min(4, torch.cuda.device_count()), gpus=True) as cluster:
        yield cluster


def overlapped(setup, side_stream):
    with (
        mock.patch.object(parcels, "PARCEL_BYTES", 100),
        torch.cuda.stream(torch.cuda.Stream() if side_stream else None),
    ):
        return distance_from_reference(setup)


@pytest.mark.parametrize("backend", AVAILABLE)
def test_follows_the_reference_over_nccl_on_any_stream(gpus, backend):
    for node_size in {1, 2 if gpus.size % 2 == 0 else 1}:
        for side_stream in (False, True):
            setup = Setup(backend, {"node_size": node_size, "max_grad_norm": 0.3, "offload": side_stream})
            assert gpus.run(overlapped, setup, side_stream)[0] < TOLERANCE


def in_bf16(backend, folder):
    low, full, resumed = (probe(backend, dtype=dtype, lr=2e-3, wire_bits=None) for dtype in ("bf16", "fp32", "bf16"))
    losses = [sum(train(trainee, range(60))[-10:]) for trainee in (low, full)]
    low.save(folder, {})
    resumed.load(folder)
    assert identical(everything(low), everything(resumed))
    return losses, [tensor.cpu() for tensor in low.optimizer.engine.shared_state()]


@pytest.mark.parametrize("backend", AVAILABLE)
def test_bf16_follows_fp32_with_identical_replicas(gpus, backend, tmp_path):
    results = gpus.run(in_bf16, backend, tmp_path / "save")
    assert results[0][0][0] == pytest.approx(results[0][0][1], rel=0.03)
    assert all(identical(state, results[0][1]) for _, state in results)
