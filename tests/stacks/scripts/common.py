"""What the scripts share. None of them knows of lowrank: they are what people write for AdamW."""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

STEPS, SAVED_AT, RATE = 12, 9, 2e-3
TEXT = " ".join("".join(topics.values()).encode("ascii", "ignore").decode().split())[:60_000]


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("variant")
    parser.add_argument("--resume", type=Path, help="the folder of another run")
    return parser.parse_args()


def record(folder, step, loss, norm=None, rank=0):
    """With the bytes that this node has sent so far, by the kernel's count."""
    if dist.get_rank() == rank:
        sent = sum(each.bytes_sent for name, each in psutil.net_io_counters(True, False).items() if name != "lo")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log.jsonl").open("a") as file:
            print(json.dumps({"step": step, "loss": loss, "norm": norm, "sent": sent}), file=file)


def keep_weights(folder, moment, *parts):
    """Each rank's, whole, the first time that it is asked."""
    named = [each for part in parts for each in part.named_parameters()]
    weights = {name: getattr(p, "full_tensor", p.clone)().detach() for name, p in named}
    if not (path := folder / f"{moment}-{dist.get_rank()}.pt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({name.replace("_checkpoint_wrapped_module.", ""): each for name, each in weights.items()}, path)


def windows(count):
    return torch.tensor(list(TEXT.encode()[: 32 * count])).view(count, 32)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=258, bos_token_id=256, eos_token_id=257, **sizes))


def tokenizer():
    """A token for each byte."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    inner = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", pad_token="</s>")
