"""A program ends with its own status, even if the thread that gave it the store's last answer is slow to return."""

import subprocess
import sys

import pytest

from tests.sites.test_identity import Job

pytestmark = pytest.mark.slow
BUSY_MACHINE = """
import socket, sys, threading, time

def send_and_linger(self, data, send=socket.socket.send):
    sent, until = send(self, data), time.monotonic() + 1.5
    is_foreign = threading.current_thread().name.startswith("Dummy")
    while is_foreign and time.monotonic() < until:
        time.sleep(0.001)
    return sent

socket.socket.send = send_and_linger
from lowrank_tools.cli import main
from tests.sites.test_identity import Job
"""


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("sys.exit(main(['status', 'store']))", 0),
        ("sys.exit(main(['status', '.']))", 2),
        ("job = Job('another').train(30)", 0),
    ],
    ids=["a reader", "a reader that finds no run", "a site with requests under way"],
)
def test_a_program_ends_with_its_own_status(program, status, tmp_path):
    Job(str(tmp_path / "store")).train(4).synchronize().die()
    program = f"{BUSY_MACHINE}import os; os.chdir({str(tmp_path)!r})\n{program}"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert ended.returncode == status, ended.stderr
    assert "Traceback" not in ended.stderr and "Task" not in ended.stderr and "panicked" not in ended.stderr
