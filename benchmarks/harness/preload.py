"""The slow imports, done once in the process that a cluster's ranks are forked from."""

import importlib
import os
from contextlib import suppress

import torch

# On a machine with GPUs these imports start CUDA, which does not survive a fork. Ranks then import for themselves.
if not torch.backends.cuda.is_built():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    for module in (
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
        "lowrank_tools.train",
        "ds_lowrank",
    ):
        with suppress(ImportError):
            importlib.import_module(module)
