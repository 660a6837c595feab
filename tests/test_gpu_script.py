import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_smoke_run_makes_every_table_without_deepspeed_and_leaves_the_docs_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(deepspeed=None, hjson=None)\n")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    before = (ROOT / "docs/gpu.md").read_text(encoding="utf-8")
    done = subprocess.run([ROOT / "scripts/gpu", "--smoke"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    assert re.findall(r"^(\w+)\n\| ", done.stdout, re.MULTILINE) == re.findall(r"<!-- gpu: (\w+) -->", before)
    assert "| 1 passed" in done.stdout and done.stdout.count("| `micro`") == 6 and "| lowrank, Muon |" in done.stdout
    assert (ROOT / "docs/gpu.md").read_text(encoding="utf-8") == before
