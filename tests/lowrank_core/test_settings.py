import pytest
import torch
from torch import nn

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_tools.training.probe import Probe, batch


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"refresh_evry": 8}, "Did you mean 'refresh_every'"),
        ({"rank": 0}, "'rank' is 0. It must be a whole number, 1 or more"),
        ({"rank": True}, "whole number"),
        ({"rank": "64"}, "whole number"),
        ({"lr": float("nan")}, "'lr' is nan"),
        ({"lr": "auto"}, "Only Trainer and Accelerate"),
        ({"betas": [0.9]}, "two numbers"),
        ({"wire_bits": 3}, "2, 4, 8, 16 or 32"),
        ({"rank": 4, "compression": 30}, "Remove one"),
        ({"compression": 1e6}, "reaches at most"),
        ({"dense": ["lm_haed"]}, "matches no trainable parameter"),
        ({"dense": "up", "compress": "blocks.0.*"}, "matches both"),
        ({"compress": "norm"}, "only vectors"),
        ({"node_size": 2}, "does not divide"),
    ],
)
def test_bad_settings_name_the_cause(settings, message):
    with pytest.raises(LowRankError, match=message):
        fsdp_lowrank.wrap(Probe(), **settings)


def ranks_of(model, **settings):
    return {name: plan.rank for name, plan in fsdp_lowrank.wrap(model, **settings).engine.plan.matrices.items()}


def test_finds_matrices_counts_tied_weights_once_and_obeys_patterns():
    hidden = {f"blocks.0.{name}": 4 for name in ("experts", "up.weight", "down.weight")}
    assert ranks_of(Probe(layers=1), rank=4, embedding_rank=7) == hidden | {"embedding.weight": 7}
    assert ranks_of(Probe(layers=1), rank=4, dense=["head"]) == hidden
    assert ranks_of(nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 8)), rank=2, compress="0.weight") == {"0.weight": 2}


def test_a_model_with_nothing_to_compress_says_so():
    with pytest.warns(UserWarning, match="all gradients are sent dense"):
        fsdp_lowrank.wrap(nn.Linear(8, 8))


def test_groups_and_schedulers_steer_each_parameter():
    model = Probe()
    first, second = model.blocks[0].up.weight, model.blocks[1].up.weight
    optimizer = fsdp_lowrank.wrap(model, [{"params": [first]}, {"params": [second], "weight_decay": 0.5}], lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: float(step > 0), lambda step: 1.0])
    before = first.clone(), second.clone()
    (0 * model(batch(0, 4))).backward()
    optimizer.step()
    scheduler.step()
    assert torch.equal(first, before[0])
    torch.testing.assert_close(second, before[1] * 0.95)
    for _ in range(3):  # After a zero gradient, rows wait for their next sketch.
        model(batch(0, 4)).backward()
        optimizer.step()
    assert (first - before[0]).abs().mean() > 0.01
    with pytest.raises(LowRankError, match="only lr, betas, eps, weight_decay and rule can differ"):
        fsdp_lowrank.wrap(other := Probe(), [{"params": other.parameters(), "rank": 3}])


@pytest.mark.parametrize("settings", [{"preset": "tsr-adam", "rank": 16}, {"residual": False}, {"wire_bits": 2}])
def test_variants_learn_and_skip_a_non_finite_step(settings):
    model, losses = Probe(), []
    optimizer = fsdp_lowrank.wrap(model, lr=0.01, **settings)
    for step in range(60):
        losses.append(model(batch(step, 32)))
        (losses[-1] * (float("nan") if step in (0, 3) else 1)).backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0] and optimizer.stats.skipped_steps == 2


@pytest.mark.parametrize("local_steps", [None, 4])
def test_bits_is_the_same_budget_in_every_dtype_and_compression_is_another_way_to_say_it(local_steps):
    def planned(dtype, **budget):
        return fsdp_lowrank.wrap(torch.nn.Linear(512, 512, dtype=dtype), local_steps=local_steps, **budget).engine.plan

    plans = [
        planned(torch.float32, bits=0.4),
        planned(torch.bfloat16, bits=0.4),
        planned(torch.bfloat16, compression=40),
    ]
    assert len({plan.average_bytes for plan in plans}) == 1
    assert 8 * plans[0].average_bytes / 512**2 == pytest.approx(0.4, rel=0.03)
    with pytest.raises(LowRankError, match=r"'bits' is 0\.001, but with these settings the model needs at least"):
        planned(torch.float32, bits=0.001)
    with pytest.raises(LowRankError, match="Both 'bits' and 'compression'"):
        planned(torch.float32, bits=1, compression=30)
