"""A few of the tests again, on the oldest DeepSpeed that lowrank allows."""

import os
import sys

import pytest

from lowrank_core.announce import SUPPORTED
from tests.test_launchers import ROOT, run

CHOSEN = [
    "tests/backends/test_invariants.py::test_follows_the_reference[zero3-2x2]",
    "tests/backends/test_letting_go.py::test_a_second_optimizer_trains_as_on_a_fresh_model[lowrank-False-zero2]",
    "tests/backends/test_huggingface.py::test_trainer_trains_logs_clips_saves_and_resumes[zero2]",
    "tests/ds_lowrank/test_deepspeed.py::test_fp16_skips_overflows_and_its_scale_recovers[zero2-2]",
]


@pytest.mark.stacks
def test_it_follows_the_reference_and_resumes(tmp_path):
    oldest = SUPPORTED["deepspeed"][0]
    options = "--no-deps", "--no-build-isolation", "--no-compile", "--target", tmp_path
    run(sys.executable, "-m", "pip", "install", *options, f"deepspeed=={oldest}", cwd=tmp_path)
    assert (tmp_path / f"deepspeed-{oldest}.dist-info").is_dir()
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    assert f"{len(CHOSEN)} passed" in run(sys.executable, "-m", "pytest", "-q", *CHOSEN, cwd=ROOT, PYTHONPATH=path)
