"""An expert that gets no token for hundreds of steps, beside the same expert under AdamW."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank

EXPERTS, WIDTH, IDLE = 3, 32, range(40, 340)
RECIPE = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.01}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts, self.wanted = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH)), torch.randn(EXPERTS, WIDTH, WIDTH)

    def forward(self, step):
        """Expert 0 has a pause on all nodes, and expert 1 on the first. Expert 2 gets its first token late."""
        inputs = torch.randn(EXPERTS, 16, WIDTH, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        is_used = [step not in IDLE, step not in IDLE or dist.get_rank() > 0, step >= IDLE.stop]
        return ((inputs @ (self.experts - self.wanted)).square().mean((1, 2)) * torch.tensor(is_used)).sum()


def history(settings):
    """Return the experts after each step."""
    model, weights = DistributedDataParallel(Mixture()), []
    if settings is None:
        optimizer = torch.optim.AdamW(model.parameters(), **RECIPE)
    else:
        optimizer = fsdp_lowrank.wrap(model, **RECIPE, **settings)
    for step in range(IDLE.stop + 60):
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.append(model.module.experts.detach().clone())
    return torch.stack(weights), model.module.wanted


def rms(values):
    return values.square().mean((-2, -1)).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"bits": 2}, {"bits": 2, "rule": "adam"}, {"local_steps": 4, "bits": 2}], ids=str)
def test_it_only_decays_learns_from_any_node_and_wakes_calmly(ranks, settings):
    (ours, wanted), (adamw, _) = (ranks(2).run(history, each)[0] for each in (settings, None))
    settled, last, rate = IDLE.start + 100, IDLE.stop - 1, RECIPE["lr"]
    decay = (1 - rate * RECIPE["weight_decay"]) ** (last - settled)
    drift = rms(ours[last] - decay * ours[settled])[[0, 2]]
    # An outer step lengthens the decay. Under the rule `adam`, bases that a stack shares make an idle expert tremble.
    assert (drift < (1e-4 if settings.keys() == {"bits"} else 1.2 * (1 - decay))).all()
    # The rule `adam` takes a waking expert's gradient for a drift, and lengthens its first steps.
    assert (rms(ours[last:].diff(dim=0)) < (4.5 if "rule" in settings else 3) * rate).all()
    for expert, begin, end in ((1, IDLE.start, last), (0, last, -1), (2, last, -1)):
        learnt, by_adamw = (rms(each[begin] - wanted) - rms(each[end] - wanted) for each in (ours, adamw))
        assert learnt[expert] > 0.4 * by_adamw[expert]
