"""Streams, NCCL, pinned memory and tensor cores: `pytest -m gpu`. They need neither DeepSpeed nor a second GPU.

With no GPU, the same tests take the accelerator's path through the code on CPU ranks.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fsdp_lowrank
from benchmarks.harness.cluster import Cluster
from lowrank_core import devices
from lowrank_core.comm import collectives
from lowrank_tools.training import audit
from lowrank_tools.training.backends import Setup, has_deepspeed, prepare
from lowrank_tools.training.probe import SETTINGS, Probe, batch
from lowrank_tools.training.whole_state import replicas_agree, whole_weights
from tests.layouts import DISTINCT, everything, identical, train

GPUS = torch.cuda.device_count()
AVAILABLE = [backend for backend in DISTINCT if has_deepspeed() or not backend.startswith("zero")]
QUICK = ("zero3", "fsdp2")
DEVICE = "cuda" if GPUS else "cpu"
CLUSTERS = {
    "own_gpus": (min(4, GPUS), "own"),
    "shared_nccl": (4, "one over NCCL"),
    "2x2": (4, "one over Gloo"),
    "3x2": (6, "one over Gloo"),
}
pytestmark = [pytest.mark.gpu, pytest.mark.slow]
backends = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in AVAILABLE]
)


@pytest.fixture(scope="module")
def clusters():
    with ExitStack() as stack:
        made = {}

        def cluster(kind):
            if kind not in made or not made[kind].processes:
                size, gpus = CLUSTERS[kind]
                made[kind] = stack.enter_context(Cluster(size, gpus=gpus if GPUS else None, timeout=60))
            return made[kind]

        yield cluster


@pytest.fixture(params=CLUSTERS if GPUS else ["2x2"])
def cluster(request, clusters):
    """A GPU for each rank over NCCL, or nodes of two ranks that share one GPU."""
    return clusters(request.param)


@contextmanager
def on_the_accelerators_path(side_stream=False):
    streams = devices.stream_api(torch.device(DEVICE))
    with (
        audit.as_for_a_large_model(),
        mock.patch.object(devices, "CPU", devices.ACCELERATOR),
        streams.stream(streams.Stream() if side_stream else None),
    ):
        yield


def placed(setup):
    node_size = 2 if dist.get_world_size() % 2 == 0 else 1
    return replace(setup, settings={"node_size": node_size} | setup.settings, device=DEVICE)


def audited(method, setup, side_stream):
    with on_the_accelerators_path(side_stream):
        return method(placed(setup))


@backends
def test_follows_the_reference_on_a_side_stream_with_offload(cluster, backend):
    setup = Setup(backend, {"max_grad_norm": 0.3, "offload": True}, accumulation=2)
    result = cluster.run(audited, audit.audit_against_reference, setup, True)[0]
    assert result.error < audit.TOLERANCE and result.replicas_agree


@backends
@pytest.mark.parametrize("dtype", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
def test_tensor_cores_and_accumulation_lose_no_gradient(cluster, backend, dtype):
    setup = Setup(backend, {"max_grad_norm": 0.3}, dtype=dtype, accumulation=2)
    result = cluster.run(audited, audit.audit_error_feedback, setup, False)[0]
    assert result.error < (audit.BF16_TOLERANCE if dtype == "bf16" else 5e-3) and result.replicas_agree


def losses_under_eigen(setup):
    with on_the_accelerators_path(side_stream=True):
        trainee = prepare(Probe(), placed(setup))
        losses = train(trainee, range(12))
        return losses, replicas_agree(trainee.optimizer.engine)


@pytest.mark.parametrize("backend", [name for name in QUICK if name in AVAILABLE])
def test_the_eigen_rule_learns_in_bf16_as_on_an_exact_wire_and_keeps_replicas_alike(cluster, backend):
    settings = {"rule": "eigen", "rank": 11, "lr": 0.02, "max_grad_norm": 0.3, "offload": True}
    exact, _ = cluster.run(losses_under_eigen, Setup(backend, settings | {"wire_bits": 32}))[0]
    rounded, agree = cluster.run(losses_under_eigen, Setup(backend, settings, dtype="bf16"))[0]
    assert agree and rounded[0] - rounded[-1] > 0.8 * (exact[0] - exact[-1]) > 0.5


@backends
@pytest.mark.slow
def test_muon_follows_the_reference_and_keeps_replicas_alike_on_tensor_cores(cluster, backend):
    setup = Setup(backend, {"rule": "muon", "max_grad_norm": 0.3})
    exact = cluster.run(audited, audit.audit_against_reference, setup, True)[0]
    rounded = cluster.run(audited, audit.audit_error_feedback, replace(setup, dtype="bf16"), False)[0]
    assert exact.error < audit.TOLERANCE and rounded.error < audit.BF16_TOLERANCE and rounded.replicas_agree


def in_bf16(backend, folder):
    settings = SETTINGS | {"lr": 2e-3, "wire_bits": None, "offload": True}
    with on_the_accelerators_path():
        low, full, resumed = (
            prepare(Probe(), placed(Setup(backend, settings, dtype=dtype))) for dtype in ("bf16", "fp32", "bf16")
        )
    losses = [sum(train(trainee, range(20))[-5:]) for trainee in (low, full)]
    low.save(folder, {})
    resumed.load(folder)
    assert identical(everything(low), everything(resumed)) and replicas_agree(low.optimizer.engine)
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("backend", [backend for backend in QUICK if backend in AVAILABLE])
def test_bf16_follows_fp32_and_resumes(cluster, backend, tmp_path):
    low, full = cluster.run(in_bf16, backend, tmp_path / "save")[0]
    assert low == pytest.approx(full, rel=0.03)


def local_steps(backend):
    """A sync that raced with a step would give other weights in a second run."""
    settings, runs = {"lr": 0.01, "local_steps": 3, "compression": 20, "offload": True}, []
    for side_stream in (False, True):
        with on_the_accelerators_path(side_stream):
            trainee = prepare(Probe(), placed(Setup(backend, settings, dtype="bf16")))
            losses = train(trainee, range(10))
            trainee.optimizer.synchronize()
            runs.append(whole_weights(trainee.optimizer.engine))
            assert replicas_agree(trainee.optimizer.engine) and losses[-1] < losses[0] - 0.3
            trainee.close()
    return identical(*runs)


@pytest.mark.parametrize("backend", [backend for backend in QUICK if backend in AVAILABLE])
def test_local_steps_are_reproducible_on_streams_and_with_offload(cluster, backend):
    assert all(cluster.run(local_steps, backend))


def on_the_world_group():
    group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    values = torch.arange(ranks * 6, dtype=torch.bfloat16, device=DEVICE).view(ranks, 6)
    assert torch.equal(collectives.all_gather(values[rank], group), values)
    assert torch.equal(collectives.reduce_scatter(values.clone(), group), ranks * values[rank])
    torch.testing.assert_close(collectives.reduce_scatter(values.clone(), group, mean=True), values[rank])
    arrived = collectives.all_to_all(values.flatten(), [6] * ranks, [6] * ranks, group)
    assert torch.equal(arrived, values[rank].repeat(ranks))
    own_row = values[rank].clone()
    collectives.broadcast(own_row, group)
    assert torch.equal(own_row, values[0])
    whole = torch.zeros_like(values)
    whole[rank] = values[rank]
    collectives.all_gather_into(whole.view(-1), whole[rank], group)
    return torch.equal(whole, values)


def test_each_collective(cluster):
    assert all(cluster.run(on_the_world_group))


def norm_and_waits():
    model = Probe().to(DEVICE)
    optimizer, tokens = fsdp_lowrank.wrap(model, rank=5, offload=True), batch(0, 4).to(DEVICE)
    model(tokens).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model(tokens).backward()
    with pytest.warns(UserWarning, match="synchronizing") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
    return norm.device.type, sum("called a synchronizing" in str(wait.message) for wait in waits)


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_on_own_gpus_the_norm_is_on_the_device_and_a_step_waits_for_it_once(clusters):
    assert clusters("own_gpus").run(norm_and_waits)[0] == ("cuda", 1)
