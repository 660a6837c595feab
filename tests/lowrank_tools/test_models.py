"""What `lowrank train` makes of other people's models."""

import pytest
import torch
import transformers

from lowrank_tools.training import models
from lowrank_tools.training.probe import batch

SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}


def build(kind, **options):
    torch.manual_seed(0)
    return models.build_fresh(transformers.AutoConfig.for_model(kind, **SIZES, **options), torch.device("cpu"))


def test_a_mixture_is_trained_on_every_token_and_on_its_routers_loss():
    model, windows = build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), batch(0, 4)
    expected = models.next_token_loss(model, windows) + 0.5 * model(input_ids=windows[:, :-1]).aux_loss
    loss = models.training_loss(model, windows, model.config)
    ours, its = (torch.autograd.grad(each, model.parameters()) for each in (loss, expected))
    torch.testing.assert_close((loss, ours), (expected, its))


@pytest.mark.parametrize(
    ("kind", "options", "sees_them"),
    [("bert", {}, True), ("bert", {"is_decoder": True}, False), ("mixtral", {}, False), ("gpt2", {}, False)],
)
def test_a_model_that_sees_the_tokens_it_predicts_is_told_from_a_causal_one(kind, options, sees_them):
    model = build(kind, **options)
    assert models.sees_later_tokens(model) == sees_them and all(each.grad is None for each in model.parameters())
