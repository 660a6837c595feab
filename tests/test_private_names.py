"""Fails when a library drops or renames a private name that one of our `_*.py` modules uses."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    "lowrank_core/_torch.py": {"torch": ["_C/_distributed_c10d.pyi", "nn/modules/module.py"]},
    "fsdp_lowrank/_torch.py": {
        "torch": [
            "distributed/fsdp/**/*.py",
            "distributed/tensor/_api.py",
            "nn/parallel/distributed.py",
            "nn/utils/clip_grad.py",
            "optim/lr_scheduler.py",
        ]
    },
    "fsdp_lowrank/_huggingface.py": {"accelerate": ["accelerator.py"], "transformers": ["trainer.py"]},
    "ds_lowrank/_deepspeed.py": {
        "deepspeed": [
            "runtime/engine.py",
            "runtime/config.py",
            "runtime/zero/partition_parameters.py",
            "ops/__init__.py",
        ]
    },
}


def borrowed_names(path):
    """Attributes that it reads or patches, methods that it overrides, and names that it gives as strings."""
    tree = ast.parse(path.read_text())
    own = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} - own
    names |= {
        item.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for item in node.body
        if isinstance(item, ast.FunctionDef)
    }
    names |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return {name for name in names - {"_lowrank"} if re.fullmatch(r"_[a-z]\w+|ds_[a-z_]+|(save|load)_\w+", name)}


@pytest.mark.parametrize("module", SOURCES)
def test_upstream_still_has_each_private_name(module):
    words = set()
    for package, patterns in SOURCES[module].items():
        folder = Path(importlib.util.find_spec(package).origin).parent
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            words |= set(re.findall(r"\w+", path.read_text(encoding="utf-8")))
    names = borrowed_names(ROOT / module)
    assert names and not names - words


def test_every_private_module_is_watched():
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("*lowrank*/_[a-z]*.py")} == SOURCES.keys()
