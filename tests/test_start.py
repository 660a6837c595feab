"""Runs the three tasks of docs/start.md from the page's own text, and compares what they print with the page."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from benchmarks.harness.sites import SECRET
from lowrank_core.metrics import read_metrics
from lowrank_tools.training.launch import free_port
from tests.test_launchers import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow
TASKS = (ROOT / "docs/start.md").read_text(encoding="utf-8").split("\n## ")[1:]
ARGUMENTS = "--output_dir out --use_cpu --max_steps 12 --logging_steps 6 --learning_rate 2e-3 --disable_tqdm true"
ON_CPU = "from ds_lowrank._deepspeed import avoid_compiling\navoid_compiling()\n"
TITAN_ON_CPU = f"""
import runpy, sys, torch.distributed as dist
dist.init_process_group("gloo")
sys.path.insert(0, {str(ROOT / "tests/stacks/scripts")!r})
sys.argv = ["titan.py", "titan/out", " ".join(["1x1x1", *sys.argv[1:]])]
runpy.run_path(sys.path[0] + "/titan.py", run_name="__main__")
"""


class Task:
    def __init__(self, text, folder, **variables):
        self._blocks = iter(re.findall(r"```bash\n(.*?)```(?:(?:(?!```).)*```text\n(.*?)```)?", text, re.DOTALL))
        self._folder, self._variables = folder, {"HEAD": "127.0.0.1", "PORT": free_port(), "GPUS": 1} | variables
        shutil.copy(ROOT / "examples/toy.py", folder)
        (folder / "train.py").write_text(ON_CPU + (ROOT / "examples/train.py").read_text(encoding="utf-8"))

    def run_next(self, *machines, compares=True):
        """Run the next block at once for each of these sets of variables. The page shows what the first prints."""
        commands, shown = next(self._blocks)

        def run(own):
            variables = {key: str(value) for key, value in (self._variables | own).items()}
            environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"} | variables
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 400}
            done = subprocess.run(["bash", "-ec", commands], cwd=self._folder, env=environment, **options)
            assert done.returncode == 0, done.stdout[-4000:]
            return done.stdout

        with ThreadPoolExecutor() as pool:
            printed, *_ = pool.map(run, machines or [{}])
        for line in shown.splitlines() if compares else ():
            assert re.search(".*".join(map(re.escape, line.split("..."))), printed), (line, printed[-3000:])
        return printed


def test_a_trainer_job_on_cloud_ethernet(tmp_path):
    """The page has the plan for another model, which benchmarks.projections writes."""
    task = Task(TASKS[0], tmp_path, MODEL="350m", ARGUMENTS=ARGUMENTS)
    assert "Wrote ds.json" in task.run_next(compares=False)
    task.run_next({"MACHINE": 0}, {"MACHINE": 1})
    assert (tmp_path / "out/checkpoint-12/model.safetensors").exists()


@pytest.mark.stacks
def test_torchtitan_on_two_islands(tmp_path):
    (tmp_path / "torchtitan").mkdir()
    (tmp_path / "torchtitan/train.py").write_text(TITAN_ON_CPU)
    (tmp_path / "job.toml").touch()
    cluster = {"MACHINES": 2, "GPUS": 2, "ISLAND": 2}
    task = Task(TASKS[1], tmp_path, CONFIG="job.toml", HF_DATASETS_CACHE=tmp_path / "cache", **cluster)
    task.run_next({"MACHINE": 0}, {"MACHINE": 1})
    task.run_next()
    first, *_, last = read_metrics(tmp_path / "runs/titan").rows
    assert last["step"] == 12 and last["loss"] < first["loss"] and "auto" in (tmp_path / "report.html").read_text()


def test_two_sites_with_a_bucket(tmp_path):
    """A folder stands for the bucket. tests/sites runs on an S3 server too."""
    task = Task(TASKS[2], tmp_path, STORE=tmp_path / "store", LOWRANK_SECRET=SECRET)
    task.run_next(*({"SITE": site, "ARGUMENTS": f"{ARGUMENTS} --output_dir {site}"} for site in ("paris", "lima")))
    assert "lima" in task.run_next()
    exported, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("exported", "paris/checkpoint-12"))
    assert exported.keys() >= saved.keys()
