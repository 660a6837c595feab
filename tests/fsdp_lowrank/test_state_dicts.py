"""The optimizer's state as scripts and `torch.distributed.checkpoint` save it."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fsdp_lowrank
from fsdp_lowrank import LowRankError
from lowrank_tools.training.probe import SETTINGS, Probe
from tests.scripts import Script

OWN = {key: SETTINGS[key] for key in ("rank", "refresh_every", "wire_bits")}


class Flattened:
    """As torchtitan hands its state over."""

    def __init__(self, script):
        self._owners = script.model, script.optimizer
        self._options = StateDictOptions(flatten_optimizer_state_dict=True)

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self._owners, options=self._options)))

    def load_state_dict(self, state):
        weights, optimizer = state["model"], state["optimizer"]
        set_state_dict(*self._owners, model_state_dict=weights, optim_state_dict=optimizer, options=self._options)


def leg(kind, way, source, steps, target, rule=None):
    """`way` is how the script gets its optimizer."""
    enabled = fsdp_lowrank.enable(rule=rule, **OWN) if way == "enable" else nullcontext()
    with enabled, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        script = Script(kind, Probe(seed=int(source is not None)))
        script.with_lowrank(node_size=None) if way == "wrap" else script.with_adamw()
        if source:
            dcp.load({"app": Flattened(script)}, checkpoint_id=source)
        losses = script.train(steps)
        dcp.save({"app": Flattened(script)}, checkpoint_id=target)
    return losses, " ".join(str(warning.message) for warning in said)


def run(cluster, *arguments):
    losses, said = zip(*cluster.run(leg, *arguments))
    return torch.tensor(losses).mean(0).tolist(), said[0]


@pytest.mark.slow
def test_flattened_state_resumes_on_other_numbers_of_ranks_and_before_the_first_forward(ranks, tmp_path):
    legs = [(4, "hybrid", "enable", 3), (2, "ddp", "wrap", 3), (3, "flat", "enable", 0), (4, "hybrid", "enable", 3)]
    straight, losses = run(ranks(2), "ddp", "wrap", None, range(9), tmp_path / "straight")[0], []
    for index, (world, kind, way, count) in enumerate(legs):
        source, steps = tmp_path / str(index - 1) if index else None, range(len(losses), len(losses) + count)
        more, said = run(ranks(world), kind, way, source, steps, tmp_path / str(index))
        assert "residual" not in said and "fresh" not in said
        losses += more
    assert losses == pytest.approx(straight, rel=1e-4)


def test_adamws_checkpoint_resumes_under_enable_with_a_warning_and_ours_is_no_larger(ranks, tmp_path):
    stock, _ = run(ranks(4), "hybrid", "adamw", None, range(4), tmp_path / "longer")
    run(ranks(4), "hybrid", "adamw", None, range(3), tmp_path / "stock")
    losses, said = run(ranks(4), "hybrid", "enable", tmp_path / "stock", range(3, 5), tmp_path / "ours", "adam")
    assert losses[0] == stock[3] and "fresh optimizer" in said
    run(ranks(4), "hybrid", "enable", tmp_path / "stock", range(3, 5), tmp_path / "eigen")
    run(ranks(4), "hybrid", "enable", None, range(2), tmp_path / "eigen from the start")

    def numbers(name):
        stored = dcp.FileSystemReader(tmp_path / name).read_metadata().state_dict_metadata.values()
        return sum(each.size.numel() * each.properties.dtype.itemsize for each in stored if hasattr(each, "size"))

    assert numbers("ours") < 1.5 * numbers("stock")
    assert numbers("eigen") == pytest.approx(numbers("eigen from the start"), rel=0.01)


def saved_by_rank_0(consolidates, path):
    def begin(seed):
        return Script("ddp", Probe(seed=seed)).with_adamw()

    with fsdp_lowrank.enable(node_size=2, **OWN), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (straight := begin(0)).train(range(3))
        if consolidates:
            straight.optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save([straight.module.state_dict(), straight.optimizer.state_dict()], path)
        dist.barrier()
        resumed = begin(1)
        for holder, state in zip((resumed.module, resumed.optimizer), torch.load(path, weights_only=True)):
            holder.load_state_dict(state)
        losses = [script.train(range(3, 6)) for script in (straight, resumed)]
    return losses, resumed.optimizer.stats.steps, " ".join(str(warning.message) for warning in said)


@pytest.mark.parametrize(
    ("consolidates", "warning"), [(True, "residuals of nodes [1]"), (False, "residuals of nodes [0, 1]")]
)
def test_a_script_that_saves_on_rank_0_alone_resumes(ranks, tmp_path, consolidates, warning):
    (straight, resumed), counted, said = ranks(4).run(saved_by_rank_0, consolidates, tmp_path / "saved.pt")[0]
    assert counted == 6 and warning in said
    assert resumed[0] == straight[0] and resumed == pytest.approx(straight, rel=0.05)


def test_adamw_loads_our_state_dict_and_wrap_refuses_adamws():
    model = torch.nn.Linear(40, 40)
    ours = fsdp_lowrank.wrap(model, lr=0.5)
    adamw = torch.optim.AdamW(model.parameters())
    adamw.load_state_dict(ours.state_dict())
    model(torch.ones(40)).sum().backward()
    adamw.step()
    assert adamw.param_groups[0]["lr"] == 0.5 and [state["step"] for state in adamw.state.values()] == [1, 1]
    adamw.zero_grad()
    with pytest.raises(LowRankError, match="load the weights only"):
        fsdp_lowrank.wrap(model).load_state_dict(adamw.state_dict())
