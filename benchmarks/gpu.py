"""All that needs a GPU, for a machine with one, no network and perhaps no DeepSpeed. `scripts/gpu` runs it."""

import argparse
import subprocess
import sys
from collections.abc import Callable

import torch

from .harness import gpu_pretraining, gpu_step
from .harness.tables import DOCS, markdown, publish

Rows = list[dict[str, str]]


def tests(smoke: bool) -> Rows:
    chosen = ["-k", "side_stream and fsdp2 and 2x2"] if smoke else []
    command = [sys.executable, "-m", "pytest", "-q", "--all", "tests/test_gpu.py", *chosen]
    with subprocess.Popen(command, cwd=DOCS.parent, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        last = ""
        for last in process.stdout:
            print(last, end="", flush=True)
    if process.returncode:
        raise SystemExit("The GPU tests failed. Mend that before trusting any figure.")
    return [{"`tests/test_gpu.py`": last.strip().partition(" in ")[0]}]


PARTS: dict[str, Callable[[bool], Rows]] = {
    "tests": tests,
    "step": gpu_step.table,
    "pretraining": gpu_pretraining.table,
}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(PARTS)} (default: all, in this order)")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on CPU if need be; the docs are left alone")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if not (args.smoke or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --smoke runs without one")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    for part in args.parts or PARTS:
        table = f"{markdown(PARTS[part](args.smoke))}\nOn {card}, with torch {torch.__version__}.\n"
        if args.smoke:
            print(f"\n{part}\n{table}", flush=True)
        else:
            publish(f"gpu: {part}", table)


if __name__ == "__main__":
    main()
