"""The order of collectives: none before the device is set, none of the devices across nodes, and one for all ranks."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fsdp_lowrank
from lowrank_core.engine import parts
from lowrank_core.patches import Patches
from lowrank_tools.cli import main
from lowrank_tools.training.audit import as_for_a_large_model
from lowrank_tools.training.probe import Probe, batch
from tests.fake_cuda.device import DEVICE, fake_cuda
from tests.layouts import probe, train
from tests.scripts import Script

SET_DEVICE, ON_HOSTS = "set_device", "a send or a receive among hosts"
UNEDITED = """
import torch
from tests.backends.test_order import take_a_step
take_a_step(lambda model: torch.optim.AdamW(model.parameters()), {device!r})
"""


class Recorder(TorchDispatchMode):
    """It sees the collectives of every process group, whoever launches them: each one's name, group and size."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            is_even = "alltoall" not in operator.__name__
            size = sum(each.numel() for each in tree_leaves(args) if isinstance(each, torch.Tensor)) * is_even
            self.events.append((operator.__name__, group.group_name, dist.get_process_group_ranks(group), size))
        return operator(*args, **kwargs or {})


@contextmanager
def recording_everything():
    def note(event, stock, *args):
        recorder.events.append(event(*args))
        return stock(*args)

    with Patches() as patches, Recorder() as recorder:
        for owner in (torch.cpu, torch.cuda, CPU_Accelerator):
            patches.around(owner, "set_device")(lambda *args: note(lambda *given: (SET_DEVICE, given[-1]), *args))
        for name in ("send", "recv"):
            patches.around(dist.ProcessGroupGloo, name)(lambda *args: note(lambda *given: (ON_HOSTS,), *args))
        yield recorder.events


def take_a_step(optimizer_for, device):
    """A script that puts its model on its device, and never makes that the current one."""
    model = nn.Linear(40, 40, bias=False, device=device)
    optimizer = optimizer_for(model)
    model(torch.ones(40, device=device))
    model.weight.grad = torch.ones(40, 40, device=device)
    optimizer.step()
    optimizer.detach()


def first_events_on_a_gpu(route, folder):
    script = folder / f"script_{dist.get_rank()}.py"
    script.write_text(UNEDITED.format(device=str(DEVICE)))
    with fake_cuda() as faults, recording_everything() as events:
        if route == "wrap":
            take_a_step(lambda model: fsdp_lowrank.wrap(model, node_size=2), DEVICE)
        elif route == "enable":
            with fsdp_lowrank.enable(node_size=2):
                take_a_step(lambda model: torch.optim.AdamW(model.parameters()), DEVICE)
        else:
            assert main(["run", "--set", "node_size=2", str(script)]) == 0
    return events[0], (ON_HOSTS,) in events, dict(faults)


@pytest.mark.parametrize("route", ["wrap", "enable", "run"])
def test_a_script_that_never_sets_its_device_has_it_set_before_any_collective(ranks, route, tmp_path):
    assert (
        ranks(4).run(first_events_on_a_gpu, route, tmp_path) == [((SET_DEVICE, torch.device("cuda", 3)), True, {})] * 4
    )


def first_events(kind):
    script = Script("plain" if kind in ("fsdp1", "imposed") else kind)
    if kind == "fsdp1":
        script.model = FullyShardedDataParallel(script.module, device_id=torch.device("cpu"), use_orig_params=True)
    with recording_everything() as events:
        if kind == "imposed":  # As under `lowrank run`.
            with mock.patch("ds_lowrank.engine.LowRankEngine.imposed", {}):
                Script("zero2").with_adamw()
        else:
            script.with_lowrank()
    return events[0], len(events) > 5


@pytest.mark.parametrize("kind", ["zero2", "zero3", "imposed", "ddp", "hybrid", "flat", "fsdp1"])
@pytest.mark.slow
def test_every_back_end_sets_the_device_before_any_collective(ranks, kind):
    for rank, (first, has_collectives) in enumerate(ranks(4).run(first_events, kind)):
        device = rank if kind in ("zero2", "zero3", "imposed") else torch.device("cpu")
        assert first == (SET_DEVICE, device) and has_collectives


def as_over_nccl():
    """NCCL's collectives are launched by whoever asks for them, and not by a thread of lowrank's."""
    stack = ExitStack()
    stack.enter_context(as_for_a_large_model())
    stack.enter_context(mock.patch.object(parts, "over_gloo", lambda group, device: False))
    return stack


def groups_of_a_whole_run(backend, settings, folder):
    """The ranks begin with other weights, and one node's are changed, so that both kinds of repair take place.

    ZeRO-3 itself compares the order of modules among all ranks, in its first steps. That is left out.
    """
    trace_check = "deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"
    with as_over_nccl(), mock.patch(trace_check), Recorder() as recorder:
        trainee = probe(backend, 2, Probe(seed=dist.get_rank()), check_every=2, **settings)
        trainee.optimizer.engine.shards[-1].weight().add_(dist.get_rank() // 2)
        train(trainee, range(5))
        trainee.save(folder, {})
        trainee.load(folder)
        trainee.close()
    return {tuple(ranks) for _, _, ranks, _ in recorder.events}


@pytest.mark.parametrize(
    "backend", ["ddp", *(pytest.param(each, marks=pytest.mark.slow) for each in ("zero2", "zero3", "fsdp2", "fsdp1"))]
)
@pytest.mark.parametrize(
    "settings", [{}, {"local_steps": 2, "rank": None, "refresh_every": None}], ids=["every", "local"]
)
def test_no_collective_of_the_devices_leaves_its_node(ranks, backend, settings, tmp_path):
    for rank, groups in enumerate(ranks(4).run(groups_of_a_whole_run, backend, settings, tmp_path / "save")):
        node = (rank - rank % 2, rank - rank % 2 + 1)
        assert node in groups and groups <= {node, (rank,)}


def launches_of_two_models(kinds):
    """One loss goes through both, and a script's own collective comes between the passes and the steps."""
    with as_over_nccl():
        scripts = [Script(kind, Probe(seed=index)).with_lowrank() for index, kind in enumerate(kinds)]
    with Recorder() as recorder:
        for step in range(5):
            for micro_batch in range(2):
                tokens = batch(100 * step + 10 * micro_batch + dist.get_rank(), 4)
                if kinds[0].startswith("zero"):
                    losses = [script.model(tokens) for script in scripts]
                    for script, loss in zip(scripts, losses):
                        script.model.backward(loss)
                else:
                    sum(script.model(tokens) for script in scripts).backward()
            dist.all_reduce(torch.zeros(1))
            for script in scripts:
                script.step()
    return [(name, group, size) for name, group, members, size in recorder.events if len(members) > 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kinds",
    [
        ("ddp", "hybrid"),
        *(pytest.param(each, marks=pytest.mark.slow) for each in [("flat", "ddp"), ("zero3", "zero2")]),
    ],
    ids="+".join,
)
def test_ranks_with_the_same_passes_launch_all_collectives_in_one_order(ranks, kinds):
    first, second, third, fourth = ranks(4).run(launches_of_two_models, kinds)
    assert first == second and third == fourth and len({group for _, group, _ in first}) >= 3


def order_of_dropping():
    with as_over_nccl():
        scripts = [Script("plain", Probe(seed=index)).with_lowrank() for index in range(6)]
    for script in scripts:
        script.module.blocks[0].gain.sum().backward()
    with Recorder() as recorder:
        nn.ModuleList(script.module for script in scripts).zero_grad()
    for script in scripts:
        script.train([0])
    return list(dict.fromkeys(group for _, group, _, _ in recorder.events))


@pytest.mark.slow
def test_what_reaches_several_optimizers_at_once_reaches_them_in_one_order(ranks):
    first, second, *_ = ranks(4).run(order_of_dropping, seconds=60)
    assert first == second and len(first) == 6


@pytest.mark.parametrize(("package", "given", "expected"), [("fsdp_lowrank", None, "1"), ("ds_lowrank", "0", "0")])
@pytest.mark.slow
def test_nccl_is_asked_to_keep_that_order_unless_the_user_has_chosen(package, given, expected):
    name = "NCCL_LAUNCH_ORDER_IMPLICIT"
    environment = {key: value for key, value in (os.environ | {name: given}).items() if value is not None}
    program = f"import os, {package}; assert os.environ[{name!r}] == {expected!r}"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
