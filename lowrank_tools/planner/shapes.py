"""A model's shapes, read off a copy that holds no weights."""

import functools
from dataclasses import dataclass

import torch

from lowrank_core import LowRankError
from lowrank_core.planning.selection import Describer, Parameter, distinct_parameters
from lowrank_tools.training.model_source import checked_config
from lowrank_tools.training.models import PRESETS

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelShape:
    name: str
    parameters: tuple[Parameter, ...]
    width: int
    layers: int
    vocabulary: int
    sequence_length: int
    in_blocks: int
    """Parameters inside the repeated blocks."""
    multiplied: float
    """Weights that each token is multiplied by: not the input embedding, nor the experts that it skips."""
    experts: int = 1
    """Of a layer."""
    experts_a_token: int = 1
    in_experts: int = 0
    """Parameters of the experts among which tokens are routed."""

    @property
    def numel(self) -> int:
        return sum(parameter.numel for parameter in self.parameters)

    @property
    def active(self) -> int:
        """Return the parameters less those of the experts that a token skips."""
        return self.numel - self.in_experts + self.in_experts * self.experts_a_token // self.experts


@functools.cache
def describe_model(source: str) -> ModelShape:
    """`source` is a preset, a transformers config file, a folder that holds one, or a name on the hub."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM

    config = checked_config(source, from_the_hub=True)
    builder = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
    try:
        with torch.device("meta"):
            model = builder.from_config(config, trust_remote_code=False)
        text = config.get_text_config()
        width, layers, vocabulary = text.hidden_size, text.num_hidden_layers, text.vocab_size
    except Exception as error:
        raise LowRankError(f"No language model can be built from {source}: {error}") from None
    describe = Describer(model)
    parameters = tuple(describe(names, param.shape) for names, param in distinct_parameters(model))
    in_blocks = sum(p.numel for p in parameters if any(part.isdigit() for part in p.name.split(".")))
    experts = next(filter(None, (getattr(text, key, None) for key in _EXPERT_COUNTS)), 1)
    used = getattr(text, "num_experts_per_tok", None) or 1
    in_experts = sum(p.numel for p in parameters if ".experts." in p.name)
    multiplied = in_blocks - in_experts * (1 - used / experts) + width * vocabulary
    preset = PRESETS.get(source.lower())
    length = preset.sequence_length if preset else min(2048, getattr(text, "max_position_embeddings", 2048))
    return ModelShape(
        source, parameters, width, layers, vocabulary, length, in_blocks, multiplied, experts, used, in_experts
    )
