"""The engine on real ranks, each with a fake GPU that is not the first: `pytest --all tests/fake_cuda`.

The script never sets its device. A run must show no fault, wait for the device once in a step, and end on the weights
of the same run on the CPU.
"""

import os
import threading
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdp_lowrank
from benchmarks.harness.sites import SECRET
from lowrank_core import devices
from lowrank_core.comm import background, buckets
from lowrank_core.engine import offload
from lowrank_core.planning import syncs
from lowrank_core.strategies.every_step import exchange
from lowrank_tools.training.audit import as_for_a_large_model

from . import device as fake
from .streams import RACE, REUSE, WRONG_DEVICE, thread

STEPS, SETTLED = 7, 2
LOCAL = {"local_steps": 3, "sync_delay": 2}
RUNS = {
    "adam": {"rank": 4, "rule": "adam"},
    "muon": {"rank": 4, "rule": "muon"},
    "eigen": {"rank": 4, "rule": "eigen"},
    "published": {"rank": 4, "preset": "tsr-adam", "embedding_refresh_every": 100},
    "local adam": LOCAL,
    "local muon": LOCAL | {"rule": "muon"},
    "local sgd": LOCAL,
}


class Model(nn.Module):
    def __init__(self, device, dtype):
        super().__init__()
        torch.manual_seed(dist.get_rank())  # Every rank but the first has to be given other weights.
        sizes = [(50, 36), *[(36, 36)] * 4, (36,)]
        self.weights = nn.ParameterList(nn.Parameter((torch.randn(size) / 6).to(device, dtype)) for size in sizes)
        self.register_buffer("shift", torch.randn(36).to(device, dtype))

    def forward(self, inputs):
        first, *layers, bias = self.weights
        hidden = inputs @ first + self.shift
        for layer in layers:
            hidden = hidden + (hidden @ layer + bias).tanh()
        return (hidden - inputs[:, :36]).float().square().mean()


class CarefulSGD(torch.optim.SGD):
    """It reads a setting that torch refuses to give while the two ways of choosing TF32 disagree."""

    def step(self):
        assert not torch.backends.cuda.matmul.allow_tf32
        super().step()


class Script:
    def __init__(self, stack, device, run, node_size, offloads, dtype):
        self.device, self.dtype, self.model = device, dtype, Model(device, dtype)
        settings = RUNS[run] | {"node_size": node_size, "offload": offloads, "max_grad_norm": 1.0}
        if run == "local sgd":
            stack.enter_context(fsdp_lowrank.enable(**settings))
            self.optimizer = CarefulSGD(self.model.parameters(), lr=0.05, momentum=0.5, foreach=False)
        else:
            self.optimizer = fsdp_lowrank.wrap(self.model, lr=0.01, **settings)

    def step(self, step):
        """Returns where the training thread has waited for the device."""
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        micro_batches = [torch.randn(8, 50, generator=generator).to(self.device, self.dtype) for _ in range(2)]
        before = len(thread.waits)
        for inputs in micro_batches:
            (fake.backward if self.device == fake.DEVICE else torch.Tensor.backward)(self.model(inputs))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return thread.waits[before:]


def as_on_an_accelerator():
    """The CPU takes the GPU's path through the code too, with blocks so small that every matrix has several."""
    stack, tactics = ExitStack(), devices.Tactics(block_elements=700, cheap_matmuls=True)
    stack.enter_context(as_for_a_large_model())
    stack.enter_context(mock.patch.multiple(devices, CPU=tactics, ACCELERATOR=tactics))
    stack.enter_context(mock.patch.object(syncs, "LARGE", 1000))
    stack.enter_context(mock.patch("lowrank_core.strategies.local_steps.updates.multiplies_bf16", lambda device: True))
    return stack


def train_on(device, *options, plant=nullcontext):
    """It also evaluates, saves, loads and ends, whose waits do not count."""
    with as_on_an_accelerator() as stack:
        script = Script(stack, device, *options)
        with plant():
            waits = [script.step(step) for step in range(STEPS)][SETTLED:]
        with script.optimizer.shared_weights():
            script.model.weights[0].cpu()
        script.optimizer.load_state_dict(script.optimizer.state_dict())
        script.step(STEPS)
        script.optimizer.detach()
        return [weight.detach().to("cpu", copy=True) for weight in script.model.weights], waits


def on_both(*options):
    expected, _ = train_on(fake.HOST, *options)
    with fake.fake_cuda() as faults:
        weights, waits = train_on(fake.DEVICE, *options)
    return dict(faults), waits, weights, expected


def worlds():
    """Three nodes take two hops, and nodes of one rank reduce nothing."""
    for run in RUNS:
        for offloads in (False, True):
            for nodes, node_size, dtype in ((2, 2, torch.bfloat16), (3, 1, torch.float32), (1, 2, torch.float32)):
                name = f"{run}-{'offload' if offloads else 'resident'}-{nodes} nodes of {node_size}"
                is_quick = name == "eigen-offload-1 nodes of 2"
                marks = () if is_quick else pytest.mark.slow
                yield pytest.param(nodes * node_size, (run, node_size, offloads, dtype), id=name, marks=marks)


@pytest.mark.parametrize(("world", "options"), list(worlds()))
def test_no_fault_one_wait_a_step_and_the_cpus_weights(ranks, world, options):
    for faults, waits, weights, expected in ranks(world).run(on_both, *options):
        assert not faults, "\n".join(faults)
        assert all(len(of_a_step) == 1 for of_a_step in waits), waits
        torch.testing.assert_close(weights, expected, atol=2e-2 if options[-1] == torch.bfloat16 else 1e-4, rtol=0)


def as_a_site(folder, name):
    """A site reads its offers on the training thread, so its waits are not counted."""
    site = {"store": str(folder), "site": name, "founder": "paris", "site_timeout": 0.2, "wire_bits": 32}
    with (
        mock.patch.dict(os.environ, LOWRANK_SECRET=SECRET),
        mock.patch.dict(RUNS, site=LOCAL | site),
        mock.patch.object(torch, "manual_seed", lambda seed, stock=torch.manual_seed: stock(seed + len(name))),
        fake.fake_cuda() as faults,
    ):
        weights, _ = train_on(fake.DEVICE, "site", 2, True, torch.bfloat16)
    return list(faults), weights


@pytest.mark.slow
def test_neither_a_founder_nor_a_site_that_loads_its_snapshots_has_a_fault(ranks, tmp_path):
    for name in ("paris", "lima"):
        (faults, weights), (more_faults, same_weights) = ranks(2).run(as_a_site, tmp_path, name)
        assert faults + more_faults == [] and all(map(torch.equal, weights, same_weights))


def on_the_first_device(self, *shape):
    return torch.zeros(shape, dtype=self.dtype, device="cuda:0")


def reading_each_chunk(self, chunk, vote, stock=exchange.Exchange._project):
    projected = stock(self, chunk, vote)
    for blocks in projected.encoded().values():
        blocks.sum().item()
    return projected


PLANTS = {
    "cuda:0": ("adam", "lowrank_core.engine.workspace.Workspace.zeros", on_the_first_device),
    "a host tensor": (
        "local adam",
        "lowrank_core.strategies.local_steps.syncs.upload",
        lambda values, *_: torch.tensor(values),
    ),
    "a thread with no device": ("adam", f"{background.__name__}.make_current", lambda device: None),
    "a read": ("adam", f"{exchange.__name__}.Exchange._project", reading_each_chunk),
    "gradients not recorded": ("adam", f"{buckets.__name__}.used_on_this_stream", lambda tensor: tensor),
    "an early send": ("adam", "lowrank_core.devices.record_event", lambda stream, device: mock.Mock()),
    "an early upload": ("adam", f"{offload.__name__}.Offload.end_pass", lambda self: None),
}


def with_a_planted_fault(name, node_size):
    run, target, replacement = PLANTS[name]
    with fake.fake_cuda() as faults, mock.patch(target, replacement):
        _, waits = train_on(fake.DEVICE, run, node_size, True, torch.float32)
    return {fault.partition(":")[0] for fault in faults} | ({"wait"} if max(map(len, waits)) > 1 else set())


@pytest.mark.parametrize(
    ("name", "world", "node_size", "kind"),
    [
        ("cuda:0", 2, 1, WRONG_DEVICE),
        ("a host tensor", 2, 1, WRONG_DEVICE),
        ("a thread with no device", 2, 1, WRONG_DEVICE),
        ("a read", 2, 1, "wait"),
        ("gradients not recorded", 2, 2, REUSE),
        ("an early send", 2, 1, RACE),
        ("an early upload", 2, 1, RACE),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_found(ranks, name, world, node_size, kind):
    assert kind in ranks(world).run(with_a_planted_fault, name, node_size)[0]


def synchronize_while_the_other_node_is_away(flag):
    """DeepSpeed's timer does this after every step. The second node goes on only once the first has."""
    with fake.fake_cuda() as faults, as_on_an_accelerator() as stack:
        script, pause = Script(stack, fake.DEVICE, "local adam", 1, False, torch.float32), threading.Event()
        while dist.get_rank() and not flag.exists():
            pause.wait(0.01)
        script.step(0)
        torch.cuda.synchronize()
        is_travelling = not script.optimizer.engine.strategy.syncs.in_flight[0].transfer.done()
        flag.touch()
        script.optimizer.detach()
    return is_travelling, dict(faults)


def test_a_device_wide_synchronize_does_not_wait_for_a_sync(ranks, tmp_path):
    assert ranks(2).run(synchronize_while_the_other_node_is_away, tmp_path / "flag", seconds=60)[0] == (True, {})
