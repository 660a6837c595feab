"""What a user sees of a rule, beyond its formulas: the start of a run, spikes, and rows that have no gradient."""

import zlib
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import fsdp_lowrank
from lowrank_tools.training.audit import TOLERANCE
from lowrank_tools.training.cores_audit import Follower
from lowrank_tools.training.probe import Probe, batch, train_step
from tests.layouts import cases, probe

KEPT_ROWS = 90


class Masked(nn.Module):
    """Only the last tokens are trained, and most positions never occur."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions, self.head = nn.Embedding(101, 48), nn.Embedding(64, 48), nn.Linear(48, 101)

    def forward(self, tokens):
        inputs = tokens[:, :-1]
        embedded = self.tokens(inputs)
        hidden = torch.where(inputs[..., None] < KEPT_ROWS, embedded.detach(), embedded) + self.positions(
            torch.arange(8)
        )
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), tokens[:, 1:].flatten())


def rows_that_moved(backend, node_size, settings):
    trainee = probe(backend, node_size, Masked(), weight_decay=0.0, refresh_every=None, **settings)
    for step in range(12):
        train_step(trainee, batch(step, 24))
    before = Masked().state_dict()
    moved = {name: (weight != before[name]).any(-1) for name, weight in trainee.weights().items()}
    return [moved[f"{name}.weight"].nonzero().flatten().tolist() for name in ("tokens", "positions")]


@cases("2", "2x2", backends=("zero2", "zero3", "fsdp2", "fsdp1"))
@pytest.mark.slow
def test_rows_that_never_had_a_gradient_stay_as_they_are(ranks, backend, world, node_size):
    settings = {"wire_bits": 2, "equalize": backend != "fsdp1"} if node_size == 1 else {"wire_bits": 4}
    tokens, positions = ranks(world).run(rows_that_moved, backend, node_size, settings)[0]
    assert tokens == list(range(KEPT_ROWS, 101)) and positions == list(range(8))


def loss_after_a_spike(size, rule):
    trainee, losses = probe("ddp", wire_bits=None, rule=rule), []
    for step in range(40):
        is_spike = step == 20 and size > 1
        losses.append(train_step(trainee, batch(step, 24).flip(1) if is_spike else batch(step, 24), size**is_spike))
    return sum(losses[-10:])


@pytest.mark.parametrize("rule", ["eigen", "adam"])
def test_without_clipping_a_spike_is_soon_forgotten(ranks, rule):
    calm, spiked = (ranks(1).run(loss_after_a_spike, size, rule)[0] for size in (1, 300))
    assert spiked < 1.1 * calm


def factors_under_the_eigen_rule():
    trainee, factors = probe("ddp"), []
    for step, weight in enumerate([1, 1, 1, *7 * [100]]):
        train_step(trainee, batch(step, 24), weight)
        factors.append(trainee.optimizer.engine.last_update[0])
    return factors


def test_the_eigen_rule_counts_a_large_spike_as_the_peak_and_soon_takes_a_lasting_one_whole(ranks):
    factors = ranks(1).run(factors_under_the_eigen_rule)[0]
    assert factors[:3] == [1, 1, 1] and 0.005 < factors[3] < 0.02 and factors[-3:] == [1, 1, 1]


def factors_while_the_gradient_grows():
    trainee, factors = probe("ddp", rule="adam"), []
    follower = Follower(Probe(), trainee.optimizer)
    for step, weight in enumerate([0, 1, 1, 100, 100, 100, 100, 100]):
        train_step(trainee, batch(step, 24), weight)
        follower.follow(weight * follower.model(batch(step, 24)))
        factors.append(trainee.optimizer.engine.expected_clip)
    return factors, follower.distance(trainee.weights())


def test_a_gradient_that_stays_larger_is_soon_taken_whole(ranks):
    factors, distance = ranks(1).run(factors_while_the_gradient_grows)[0]
    assert factors[:3] == [1, 1, 1] and factors[3] < 1 and factors[-2:] == [1, 1] and distance < TOLERANCE


def loss_after_40_steps(dense):
    words = torch.tensor([zlib.crc32(word.encode()) % 32000 for word in " ".join(topics.values()).split()])
    torch.manual_seed(0)
    windows = words[: len(words) // 32 * 32].view(-1, 32)
    valid, *batches = windows[torch.randperm(len(windows))].split([32, *[8] * 40, len(windows) - 352])[:-1]
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32000, **sizes))
    usual = {"lr": 6e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
    optimizer = torch.optim.AdamW(model.parameters(), **usual) if dense else fsdp_lowrank.wrap(model, **usual)
    for tokens in batches:
        model(tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model(valid, labels=valid).loss.item()


@pytest.mark.slow
def test_the_start_keeps_up_with_adamw_under_a_real_vocabulary(ranks):
    (adamw,), (ours,) = (ranks(1).run(loss_after_40_steps, dense) for dense in (True, False))
    assert ours < 1.03 * adamw
