"""Llama presets, and the recipe (loss, parameter groups, schedule) that `lowrank train` and the benchmarks share."""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lowrank_core import LowRankError

from .config_file import read_config

MOST_OF_A_DEVICE = 0.7
"""That a whole model may take until it has been sharded."""


@dataclass(frozen=True)
class Preset:
    width: int
    intermediate: int
    heads: int
    layers: int
    vocabulary: int = 32000
    sequence_length: int = 256
    batch_size: int = 512
    lr: float = 1e-3
    embedding_lr_factor: float = 1.0
    betas: tuple[float, float] = (0.9, 0.99)
    micro_batch_size: int = 32


# 60m to 7b are the shapes of the GaLore and TSR-Adam papers.
PRESETS = {
    "micro": Preset(64, 176, 2, 2, 1024, 64, 16, 6.75e-3, 8.0, (0.8, 0.99)),
    "tiny": Preset(128, 352, 4, 2, 1024, 64, 16, 4.5e-3, 4.0, (0.8, 0.99)),
    "10m": Preset(384, 1024, 6, 4, 4096, 128, 32, 1e-3, 2.0),
    "60m": Preset(512, 1376, 8, 8),
    "130m": Preset(768, 2048, 12, 12),
    "350m": Preset(1024, 2736, 16, 24, lr=6e-4),
    "1b": Preset(2048, 5461, 32, 24, lr=4e-4),
    "7b": Preset(4096, 11008, 32, 32, sequence_length=2048, lr=3e-4, micro_batch_size=1),
}


def llama_config(preset: Preset, vocabulary: int | None = None, **overrides: Any) -> Any:
    from transformers import LlamaConfig

    settings = {"bos_token_id": None, "eos_token_id": None, "use_cache": False, "tie_word_embeddings": False}
    return LlamaConfig(
        vocab_size=vocabulary or preset.vocabulary,
        hidden_size=preset.width,
        intermediate_size=preset.intermediate,
        num_attention_heads=preset.heads,
        num_hidden_layers=preset.layers,
        **settings | overrides,
    )


def model_config(source: str) -> Any:
    """From a preset's name, a transformers config file, or a folder that holds one."""
    from transformers import CONFIG_MAPPING

    if source.lower() in PRESETS:
        return llama_config(PRESETS[source.lower()])
    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise LowRankError(
            f"The model {source!r} is not a config file, a model's folder or one of {', '.join(PRESETS)}."
        )
    values = read_config(path)
    if not isinstance(kind := values.get("model_type"), str) or kind not in CONFIG_MAPPING:
        raise LowRankError(
            f"model_type in {path} is {kind!r}, which transformers does not know. Custom code is not run."
        )
    try:
        return CONFIG_MAPPING[kind].from_dict(values)
    except Exception as error:
        raise LowRankError(f"{path} is not a valid {kind} config: {error}") from None


def build_llama(config: Any, seed: int) -> nn.Module:
    from transformers import LlamaForCausalLM

    torch.manual_seed(seed)
    return LlamaForCausalLM(config)


def build_fresh(config: Any, device: torch.device) -> nn.Module:
    """In fp32, on the device if there is room: each rank of a machine would otherwise have a copy in host memory."""
    with _place_for(config, device):
        return _from_config(config)


def load_pretrained(folder: str, config: Any, device: torch.device) -> nn.Module:
    """The same for stored weights. On their way to the device they stay mapped from their files, as they were saved."""
    from transformers import AutoModelForCausalLM

    place, options = _place_for(config, device), {"use_safetensors": True, "trust_remote_code": False}
    stored = torch.float32 if place.type == "cpu" else "auto"
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=stored, **options)
    model.config.dtype = torch.float32
    return model.to(place, torch.float32)


def _from_config(config: Any) -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _place_for(config: Any, device: torch.device) -> torch.device:
    if device.type == "cpu":
        return device
    with torch.device("meta"):
        size = sum(param.nbytes for param in _from_config(copy.deepcopy(config)).parameters())
    free, _ = torch.get_device_module(device).mem_get_info(device)
    return device if size <= MOST_OF_A_DEVICE * free else torch.device("cpu")


def next_token_loss(model: Any, windows: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=windows[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def training_loss(model: Any, windows: torch.Tensor, config: Any) -> torch.Tensor:
    """Return the loss of the next tokens, plus whatever a mixture's own loss adds for its routers."""
    inputs = windows[:, :-1]
    if not getattr(config, "output_router_logits", False) or inputs.shape[1] < 2:
        return next_token_loss(model, windows)
    output = model(input_ids=inputs, labels=inputs)
    by_token = F.cross_entropy(output.logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction="none")
    return by_token.mean() + (output.loss - by_token.view_as(inputs)[:, :-1].mean())  # Its own lacks the last token.


def sees_later_tokens(model: Any) -> bool:
    """Return whether the prediction at the first place has a gradient with respect to the tokens after it."""
    embedded: list[torch.Tensor] = []
    layer = model.get_input_embeddings()
    with layer.register_forward_hook(lambda layer, args, output: embedded.append(output)), torch.enable_grad():
        logits = model.eval()(input_ids=torch.arange(3, 7, device=layer.weight.device)[None]).logits
        (gradient,) = torch.autograd.grad(logits[0, 0].square().sum(), embedded[0])
    first, *later = gradient.reshape(4, -1).norm(dim=1).tolist()
    return max(later) > 1e-5 * first


def parameter_groups(model: nn.Module, lr: float, embedding_lr_factor: float) -> list[dict[str, Any]]:
    """Hidden matrices; embeddings and head, at a multiple of the rate; norms, at that rate and with no decay."""
    groups: dict[str, dict[str, Any]] = {
        "hidden": {"params": [], "lr": lr},
        "embedding": {"params": [], "lr": lr * embedding_lr_factor},
        "norm": {"params": [], "lr": lr * embedding_lr_factor, "weight_decay": 0.0},
    }
    for name, param in model.named_parameters():
        kind = "norm" if "norm" in name else "embedding" if "embed_tokens" in name or "lm_head" in name else "hidden"
        groups[kind]["params"].append(param)
    return list(groups.values())


def lr_factor(step: int, steps: int) -> float:
    """A linear warm-up over a tenth of the run, then a cosine down to a tenth of the rate."""
    warm_up = max(1, steps // 10)
    if step < warm_up:
        return (step + 1) / warm_up
    return 0.1 + 0.45 * (1 + math.cos(math.pi * min(1.0, (step - warm_up) / max(1, steps - warm_up))))
