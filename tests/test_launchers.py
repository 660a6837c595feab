"""The examples and the installed package, started as users start them."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from benchmarks.harness.cluster import Cluster
from lowrank_core.metrics import read_metrics
from lowrank_tools.cli import main
from lowrank_tools.training.launch import free_port
from tests.huggingface import fresh

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def example(name, folder, switched_on, *flags):
    os.chdir(folder)
    sys.path.insert(0, str(ROOT / "examples"))
    with fresh(), redirect_stdout(StringIO()) as printed:
        if switched_on:
            assert main(["run", *flags, str(name)]) == 0
        else:
            runpy.run_path(str(name), run_name="__main__")
    return printed.getvalue()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepspeed_loop", r"loss [23]\.\d+, 3\d× fewer"),
        ("fsdp_loop", r"loss [23]\.\d+, 3\d× fewer"),
        ("trainer_deepspeed", r"'lowrank_saving': '?(29\.[5-9]|3\d)"),
        ("trainer_fsdp", r"'lowrank_saving': '?(29\.[5-9]|3\d)"),
        ("accelerate_loop", r"loss [23]\.\d+, trained by WrappedOptimizer"),
    ],
)
@pytest.mark.slow
def test_examples(tmp_path, name, expected):
    """Forty steps barely pay for the first two, so one refresh more or less takes the saving across 30."""
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    with Cluster(2) as cluster:  # Its own, since the examples switch lowrank on for good.
        assert re.search(
            expected, cluster.run(example, ROOT / f"examples/{name}.py", tmp_path, "accelerate" in name)[0]
        )


@pytest.mark.slow
def test_lowrank_run_switches_a_deepspeed_script_that_names_adamw(tmp_path):
    source = (ROOT / "examples/deepspeed_loop.py").read_text(encoding="utf-8")
    source = source.replace("import ds_lowrank", "").replace(
        "configs/zero2.json", str(ROOT / "configs/zero2-adamw.json")
    )
    (tmp_path / "theirs.py").write_text(source, encoding="utf-8")
    with Cluster(2) as cluster:
        assert re.search(
            r"5\d× fewer", cluster.run(example, tmp_path / "theirs.py", tmp_path, True, "--set", "compression=52")[0]
        )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("lowrank_core", "ds_lowrank", "fsdp_lowrank", "lowrank_tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        run("git", *command.split(), cwd=folder)
    return folder


def install(source, target):
    """On the path ahead of the checkout's editable install. Gives the environment that uses it."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source, cwd=target.parent)
    assert (target / "lowrank_tools/train.py").exists()
    return {
        "PYTHONPATH": str(target),
        "CC": "/nonexistent",
        "CXX": "/nonexistent",
        "TORCH_EXTENSIONS_DIR": str(target / "ops"),
    }


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_with_no_compiler(repository, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository, cwd=tmp_path)
    environment = install(next(tmp_path.glob("*.whl")), tmp_path / "site")
    printed = run(tmp_path / "site/bin/lowrank", "demo", "--steps", 10, cwd=tmp_path, **environment)
    assert re.search(r"lowrank +[56]\.\d+ +\d+ kB\nadamw +[56]\.\d+ +26\.6 MB", printed), printed


@pytest.mark.slow
def test_the_deepspeed_launcher_runs_it_from_a_git_url(repository, text, tmp_path):
    environment = install(f"git+{repository.as_uri()}", tmp_path / "site")
    launcher = ["deepspeed", "--num_accelerators", 2, "--master_port", free_port(), "--module", "lowrank_tools.train"]
    flags = ["--config", ROOT / "configs/zero2.json", "--model", "micro", "--steps", 10, "--eval-sequences", 16]
    assert "less than dense training" in run(*launcher, text, *flags, cwd=tmp_path, **environment)
    assert read_metrics(tmp_path / "runs/train").facts["workers"] == 2
