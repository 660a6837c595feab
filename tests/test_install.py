"""The package as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lowrank_core import __version__

ROOT = Path(__file__).parents[1]
PACKAGES = ("lowrank_core", "ds_lowrank", "fsdp_lowrank", "lowrank_tools")
JOB = f"""
import sys
from lowrank_tools.cli import main
assert main("plan micro --link 1Gbps --devices-per-node 1 --tokens-per-device 128 --write-config ds.json".split()) == 0
assert main("train text.txt --model micro --steps 2 --eval-sequences 2 --config ds.json --output run".split()) == 0
assert main("report run --output report.html".split()) == 0
loaded = [module for name, module in sys.modules.items() if name.split(".")[0] in {PACKAGES}]
assert all(module.__file__.startswith(sys.argv[1]) for module in loaded)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_plans_trains_and_reports(text, tmp_path, route):
    source, site, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip"]
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
            run("git", *command.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-compile", "--target", site, requirement)
    shutil.copy(text, tmp_path / "text.txt")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}}
    assert __version__ in run(site / "bin/lowrank", "--version", **away)
    run(sys.executable, "-c", JOB, site, **away)
    assert (tmp_path / "run/model/model.safetensors").exists() and (tmp_path / "report.html").exists()
