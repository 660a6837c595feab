"""A model, a text and a recipe to train it by."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from benchmarks.harness.python_source import write_source
from lowrank_tools.data.corpus import Corpus
from lowrank_tools.data.tokens import cache_tokens

TOKENS = Path("runs/tokens")
SEQUENCE_LENGTH, HEAD_WIDTH, LAYERS = 64, 32, 2
EXPERTS, EXPERTS_A_TOKEN = 4, 2
SOURCE_CHARACTERS = 24_000_000

Groups = list[dict[str, Any]]


class Recipe(NamedTuple):
    betas: tuple[float, float]
    weight_decay: float
    max_grad_norm: float | None


RECIPES = {"usual": Recipe((0.9, 0.95), 0.1, 1.0), "torch's": Recipe((0.9, 0.999), 0.01, None)}


@dataclass(frozen=True)
class Workload:
    family: str
    width: int
    text: str
    vocabulary: int
    steps: int
    batch_tokens: int
    recipe: str = "usual"

    def files(self, novels: Path) -> tuple[list[Path], list[Path]]:
        """To train on and to validate on. The code is torch's own, of which a part is held out."""
        if self.text == "prose":
            return [novels / "train.txt.gz"], [novels / "valid.txt.gz"]
        source = TOKENS / f"torch-{torch.__version__}.jsonl"
        if not source.exists():
            TOKENS.mkdir(parents=True, exist_ok=True)
            write_source(source, SOURCE_CHARACTERS, torch.__path__)
        return [source], []

    def corpus(self, novels: Path, seed: int) -> Corpus:
        return Corpus(cache_tokens(*self.files(novels), TOKENS, None, self.vocabulary), SEQUENCE_LENGTH, seed)

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        heads = self.width // HEAD_WIDTH
        common = {"vocab_size": self.vocabulary, "hidden_size": self.width, "num_hidden_layers": LAYERS}
        common |= {"num_attention_heads": heads, "max_position_embeddings": SEQUENCE_LENGTH, "use_cache": False}
        own: dict[str, dict[str, Any]] = {
            "llama": {"intermediate_size": self.width * 11 // 4},
            "gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
            "mixtral": {
                "intermediate_size": 2 * self.width,
                "num_key_value_heads": heads,
                "num_local_experts": EXPERTS,
                "num_experts_per_tok": EXPERTS_A_TOKEN,
                "output_router_logits": True,
            },
        }
        config = transformers.AutoConfig.for_model(
            self.family, bos_token_id=None, eos_token_id=None, **common, **own[self.family]
        )
        # On a CPU, plain attention is the faster one for windows this short.
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def parameter_groups(model: Any, recipe: Recipe, lr: float, embedding_lr: float) -> Groups:
    """Hidden matrices; embeddings and head; vectors, at the embeddings' rate and with no decay."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    embeddings = {module.weight for module in (*tables, model.get_output_embeddings())}
    matrices = [param for param in model.parameters() if param.ndim > 1]
    groups: Groups = [
        {"params": [param for param in matrices if param not in embeddings], "lr": lr},
        {"params": [param for param in matrices if param in embeddings], "lr": embedding_lr},
        {"params": [param for param in model.parameters() if param.ndim < 2], "lr": embedding_lr, "weight_decay": 0.0},
    ]
    return [{"betas": recipe.betas, "weight_decay": recipe.weight_decay} | group for group in groups]
