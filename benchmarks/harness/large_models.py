"""The shapes of published models that are no presets of `lowrank train`."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000}
QWEN3_30B_A3B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936}
QWEN3_30B_A3B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def with_experts(count: int) -> dict[str, Any]:
    """Return 30B-A3B with the same parameters, and as many active, cut into another number of experts."""
    experts = {"num_experts": count, "num_experts_per_tok": count // 16, "moe_intermediate_size": 768 * 128 // count}
    return QWEN3_30B_A3B | experts


@contextmanager
def saved_config(config: dict[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)
