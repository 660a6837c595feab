"""Imports point down only, and private names of other libraries stay in their own modules."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = {
    "lowrank_core": {
        "ds_lowrank",
        "fsdp_lowrank",
        "lowrank_tools",
        "benchmarks",
        "deepspeed",
        "transformers",
        "accelerate",
    },
    "ds_lowrank": {"fsdp_lowrank", "lowrank_tools", "benchmarks"},
    "fsdp_lowrank": {"ds_lowrank", "lowrank_tools", "benchmarks", "deepspeed"},
    "lowrank_tools": {"benchmarks"},
}
DOCUMENTED = ("_replace", "_asdict", "_fields", "_current_frames")
"""Python's manual has these, of named tuples and of `sys`, despite the underscore."""


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_down(package):
    for path in (ROOT / package).rglob("*.py"):
        modules = [alias.name for node in nodes(path) if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in nodes(path) if isinstance(node, ast.ImportFrom) and not node.level]
        assert not {module.split(".")[0] for module in modules} & FORBIDDEN[package], path


@pytest.mark.parametrize("package", FORBIDDEN)
def test_private_attributes_of_other_objects_are_used_only_in_the_private_modules(package):
    for path in (ROOT / package).rglob("[a-z]*.py"):
        for node in nodes(path):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                is_own = ast.unparse(node.value) in ("self", "super()")
                assert is_own or node.attr in DOCUMENTED, f"{path}:{node.lineno}"


@pytest.mark.slow
def test_fsdp_users_need_only_torch():
    program = "import sys, fsdp_lowrank; assert not {'deepspeed', 'transformers', 'accelerate'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
