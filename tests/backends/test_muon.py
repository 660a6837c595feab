"""The rule "muon", on every back end."""

import copy
from unittest import mock

import pytest
import torch

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model, audit_error_feedback, distance_from_reference
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.probe import Probe, batch
from tests.layouts import DISTINCT, cases, everything, identical, probe, train

MUON = {"rule": "muon", "wire_bits": None, "refresh_every": None, "max_grad_norm": 0.3}


def in_chunks(setup):
    with as_for_a_large_model():
        return distance_from_reference(setup)


@cases("2", "3", "2x2")
def test_follows_the_reference(ranks, backend, world, node_size):
    settings = {"rule": "muon", "node_size": node_size, "max_grad_norm": 0.3, "offload": world == 3}
    settings["dense"] = ["blocks.0.up", "blocks.1.experts"] if world % 2 == 0 else []
    assert ranks(world).run(in_chunks, Setup(backend, settings, accumulation=2))[0] < TOLERANCE


@cases("2x2", backends=["fsdp2"])
def test_all_that_went_in_was_sent_or_is_in_the_residual(ranks, backend, world, node_size):
    audit = ranks(world).run(audit_error_feedback, Setup(backend, MUON | {"node_size": node_size}))[0]
    assert audit.error < 1e-4 and audit.replicas_agree


def distance_from_torch(options, settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Tanh(), torch.nn.Linear(9, 9))
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    common = {"lr": 0.01, "weight_decay": 0.5}
    muon = torch.optim.Muon([twin[0].weight, twin[2].weight], **common | {"adjust_lr_fn": "match_rms_adamw"} | options)
    adamw = torch.optim.AdamW([twin[0].bias, twin[2].bias], **common)
    trainee = probe("ddp", 1, model, rule="muon", rank=9, equalize=False, eps=1e-8, **common, **settings)
    trainee.optimizer.param_groups[0].update(options)
    for inputs in torch.randn(8, 200, 9):
        trainee.backward(lambda model, inputs=inputs: (model(inputs) - inputs).square().mean())
        trainee.step()
        (twin(inputs) - inputs).square().mean().backward()
        muon.step()
        adamw.step()
        twin.zero_grad()
    expected = twin.state_dict()
    return max(float((w - expected[n]).norm() / (expected[n] - start[n]).norm()) for n, w in trainee.weights().items())


@pytest.mark.parametrize("settings", [{"compress": ["weight"]}, {}], ids=["full rank", "dense"])
@pytest.mark.parametrize(
    "options", [{}, {"adjust_lr_fn": None, "nesterov": False, "momentum": 0.5, "ns_steps": 2}], ids=["plain", "options"]
)
@pytest.mark.filterwarnings("ignore:No trainable matrix")
def test_with_nothing_left_out_it_is_the_muon_of_torch(ranks, options, settings):
    """The margin is for torch's iteration, which is in bf16."""
    assert ranks(1).run(distance_from_torch, options, settings)[0] < 0.03


def resumed_exactly(backend, node_size, folder):
    straight = probe(backend, node_size, dtype="bf16", **MUON)
    train(straight, range(5))
    straight.save(folder, {})
    train(straight, range(5, 8))
    resumed = probe(backend, node_size, Probe(seed=1), "bf16", **MUON)
    resumed.load(folder)
    train(resumed, range(5, 8))
    assert identical(everything(resumed), everything(straight))
    return resumed.optimizer.engine.strategy.replicated_state()


@cases("2x2", backends=DISTINCT)
def test_resume_and_replicas_are_bit_identical_in_bf16(ranks, tmp_path, backend, world, node_size):
    states = ranks(world).run(resumed_exactly, backend, node_size, tmp_path / "save")
    assert all(identical(state, states[rank % node_size]) for rank, state in enumerate(states))


def leg(backend, node_size, source, steps, target):
    trainee = probe(backend, node_size, Probe(seed=int(source is not None)), rule="muon", dense=["blocks.0.up"])
    if source:
        trainee.load(source)
    losses = train(trainee, steps)
    trainee.save(target, {})
    return losses


@pytest.mark.slow
def test_resizing_and_changing_the_back_end_continue_the_same_run(ranks, tmp_path):
    straight, losses = ranks(1).run(leg, "ddp", 1, None, range(12), tmp_path / "straight")[0], []
    for index, (world, backend, node_size) in enumerate(
        [(4, "zero3", 2), (3, "fsdp1", 3), (2, "zero2", 1), (4, "fsdp2", 4)]
    ):
        source, steps = tmp_path / str(index - 1) if index else None, range(3 * index, 3 * index + 3)
        results = ranks(world).run(leg, backend, node_size, source, steps, tmp_path / str(index))
        losses += torch.tensor(results).mean(0).tolist()
    assert losses == pytest.approx(straight, rel=1e-3)


def state_elements(node_size):
    engine = probe("ddp", node_size, rule="muon").optimizer.engine
    return sum(
        field.numel() for batch in engine.strategy.matrices for state in batch.states for field in state.padded.values()
    )


def test_the_ranks_of_a_node_share_the_state(ranks):
    whole, halves = (ranks(2).run(state_elements, node_size) for node_size in (1, 2))
    assert max(halves) < 0.55 * whole[0]


def loading_with_the_other_rule(folder, saved, now):
    trainee = probe("ddp", rule=saved)
    train(trainee, [0])
    trainee.save(folder, {})
    with pytest.raises(LowRankError) as caught:
        probe("ddp", rule=now).load(folder)
    return str(caught.value)


@pytest.mark.parametrize("rules", [("adam", "muon"), ("muon", "adam")])
def test_a_checkpoint_of_the_other_rule_is_refused_by_name(ranks, tmp_path, rules):
    assert all("'rule'" in message for message in ranks(2).run(loading_with_the_other_rule, tmp_path / "save", *rules))


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.position_table = torch.nn.Parameter(torch.zeros(1, 50, 40))
        block = {"mix": torch.nn.Linear(40, 40), "depthwise": torch.nn.Conv1d(40, 40, 4, groups=40)}
        self.blocks = torch.nn.ModuleList([torch.nn.ModuleDict(block | {"norm": torch.nn.LayerNorm([4, 40])})])
        self.blocks[0].register_parameter("expert_bias", torch.nn.Parameter(torch.zeros(8, 40)))
        self.pooler, self.to_labels = torch.nn.Linear(40, 40), torch.nn.Linear(40, 8)


def test_muon_takes_only_maps_between_hidden_features():
    assert fsdp_lowrank.wrap(Parts(), rule="muon").engine.plan.muon == {"blocks.0.mix.weight", "pooler.weight"}


def test_a_run_that_gave_its_head_to_muon_goes_on_so(tmp_path):
    with mock.patch("lowrank_core.planning.selection.Describer._is_hidden", return_value=True):
        older = fsdp_lowrank.wrap(Parts(), rule="muon")
    fsdp_lowrank.save_checkpoint(tmp_path, older)
    fsdp_lowrank.load_checkpoint(tmp_path, optimizer := fsdp_lowrank.wrap(Parts(), rule="muon"))
    assert optimizer.engine.plan.muon == older.engine.plan.muon > {"to_labels.weight"}


def test_each_group_may_have_its_own_rule():
    model = Probe()
    groups = [{"params": model.blocks[0].parameters(), "rule": "muon"}, {"params": model.blocks[1].parameters()}]
    optimizer = fsdp_lowrank.wrap(model, groups)
    model(batch(0, 4)).backward()
    optimizer.step()
    assert "momentum_buffer" in optimizer.state[model.blocks[0].up.weight]
    assert "exp_avg" in optimizer.state[model.blocks[1].up.weight]
