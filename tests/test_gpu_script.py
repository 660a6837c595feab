import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.harness import gpu_launches
from benchmarks.harness.deadline import Command, capture_each_until, capture_until

ROOT = Path(__file__).parents[1]
MISSING = ("deepspeed", "hjson", "filetype", "backports", "pyarrow", "hypothesis", "matplotlib", "accelerate", "psutil")


def on_a_bare_machine(folder, *arguments):
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({MISSING}))\n")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return subprocess.run(
        [ROOT / "scripts/gpu", *arguments], env=environment, cwd=folder, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_smoke_run_makes_every_table_on_a_bare_machine_and_leaves_the_docs_alone(tmp_path):
    before = (ROOT / "docs/measured/gpu.md").read_text(encoding="utf-8")
    done = on_a_bare_machine(tmp_path, "--smoke", "--output", "new/tables")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    parts = re.findall(r"<!-- gpu: (\w+) -->", before)
    assert re.findall(r"^(\w+): On CPU", done.stdout, re.MULTILINE) == parts and parts[0] == "example"
    written = "".join((tmp_path / f"new/tables/{part}.md").read_text(encoding="utf-8") for part in parts)
    assert re.findall(r"^\|.*", written, re.MULTILINE) == re.findall(r"^\|.*", done.stdout, re.MULTILINE)
    assert re.search(r"\| loss [23]\.\d+, 3\d× fewer", written) and "| 1 passed" in written
    assert written.count("| `micro`") == 8 and "| lowrank, 0.32 bits |" in written and "| lowrank, `adam` |" in written
    assert (ROOT / "docs/measured/gpu.md").read_text(encoding="utf-8") == before


def test_a_part_that_runs_out_of_time_is_stopped_and_fails(tmp_path):
    done = on_a_bare_machine(tmp_path, "step", "--smoke", "--seconds", "6.5")
    assert done.returncode == 1 and "'step' was stopped" in done.stdout


@pytest.mark.slow
def test_a_command_that_will_not_stop_is_killed_with_its_children_and_its_output_is_kept():
    stubborn = Command(["bash", "-c", "trap '' INT; sleep 600 & echo $!; wait"])
    status, printed = capture_until(time.monotonic() + 1, [stubborn])
    assert status is None
    give_up_at = time.monotonic() + 60  # A process that has been killed still needs its turn on a core to end.
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(int(printed)).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < give_up_at, "The child is still running."
            time.sleep(0.05)


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts a job in the background with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_ctrl_c_stops_commands_that_run_side_by_side(tmp_path, ctrl_c_interrupts):
    first = f"touch {tmp_path}/begun; sleep 60; touch {tmp_path}/first"
    second = f"until [ -e {tmp_path}/begun ]; do sleep 0.1; done; kill -INT $PPID; sleep 60; touch {tmp_path}/second"
    with pytest.raises(KeyboardInterrupt):
        capture_each_until(time.monotonic() + 600, [Command(["bash", "-c", each]) for each in (first, second)])
    assert [each.name for each in tmp_path.iterdir()] == ["begun"]


@pytest.mark.slow
def test_the_launch_as_two_machines_trains_the_example():
    commands = gpu_launches.as_two_machines("examples/fsdp_loop.py")
    status, printed = capture_until(time.monotonic() + 300, commands)
    assert status == 0 and printed.count("× fewer bytes") == 2 and "2 × 1 ranks" in printed
    assert len({command.environment["NCCL_HOSTID"] for command in commands}) == 2
