"""A small Llama and text to train it on, so that the examples need no download."""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def make_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def make_data() -> list[dict[str, torch.Tensor]]:
    """Python's reference manual, in windows of 32 bytes."""
    tokens = torch.tensor(list("".join(topics.values()).encode()[: 32 * 640]))
    return [{"input_ids": window, "labels": window} for window in tokens.view(-1, 32)]
