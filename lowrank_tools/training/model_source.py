"""Finds a model's config, on the hub too, and refuses absurd sizes before anything is built from them."""

import re
from pathlib import Path
from typing import Any

from lowrank_core import LowRankError

from .config_file import read_config
from .models import PRESETS, model_config

LIMITS = {
    1024: ("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    4096: ("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"),
    1 << 17: ("hidden_size", "n_embd", "d_model", "dim", "head_dim"),
    1 << 20: ("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim"),
    1 << 22: ("vocab_size",),
}
EXPERTS, MOST_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts"), 4096
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?[A-Za-z][\w.-]*", re.ASCII)


def checked_config(source: str, from_the_hub: bool = False) -> Any:
    """From a preset's name, a config file, a folder that holds one, or a name on the Hugging Face hub."""
    if source.lower() in PRESETS:
        return model_config(source)
    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if from_the_hub and not Path(source).exists() and path.suffix != ".json" and _HUB_NAME.fullmatch(source):
        path = _download_config(source)
    if not path.is_file():
        return model_config(source)
    _check_sizes(read_config(path), source)
    return model_config(str(path))


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        raise LowRankError(
            f"The model {name!r} is no file, no folder and none of {', '.join(PRESETS)}, and the Hugging Face hub did "
            f"not give its config.json ({type(error).__name__}). Check the name; for a gated model, run hf auth login."
        ) from None


def _check_sizes(config: dict[str, Any], source: str) -> None:
    ranges = {key: (1, most) for most, keys in LIMITS.items() for key in keys} | dict.fromkeys(
        EXPERTS, (0, MOST_EXPERTS)
    )
    for key, value in config.items():
        if isinstance(value, dict):
            _check_sizes(value, source)
        elif key in ranges and isinstance(value, int | float) and not ranges[key][0] <= value <= ranges[key][1]:
            least, most = ranges[key]
            raise LowRankError(f"{key} in {source} is {value}. It must be from {least} to {most:,}.")
