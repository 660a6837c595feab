"""All that needs a GPU, for a machine with one, no network and perhaps no DeepSpeed. `scripts/gpu` runs it."""

import argparse
import importlib
import sys
import time
from pathlib import Path

from .harness.deadline import GRACE_SECONDS, Command, run_until
from .harness.tables import markdown, publish

PARTS = {
    "example": ("gpu_launches", "examples"),
    "tests": ("gpu_launches", "tests"),
    "step": ("gpu_step", "table"),
    "tuning": ("gpu_pretraining", "tuning"),
    "pretraining": ("gpu_pretraining", "pretraining"),
}
"""The module and the function that yield each one's rows. Only the part's own process imports them."""
SECONDS = 590
SPARE_SECONDS = 30
"""A part plans to end this long before it would be stopped."""


def measure(part: str, smoke: bool, deadline: float, output: Path | None) -> None:
    """Print each row as it comes, and keep the table so far in `output`. With none, a whole table goes to the docs."""
    import torch

    if not (smoke or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU. --smoke runs without one.")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    machine = f"On {card}, with torch {torch.__version__}.\n"
    print(f"\n{part}: {machine}", end="", flush=True)
    module, function = PARTS[part]
    rows: list[dict[str, str]] = []
    for row in getattr(importlib.import_module(f"benchmarks.harness.{module}"), function)(smoke, deadline):
        rows.append(row)
        print(markdown(rows) if len(rows) == 1 else markdown([row]).splitlines(True)[-1], end="", flush=True)
        if output is not None:
            (output / f"{part}.md").write_text(f"{markdown(rows)}\n{machine}", encoding="utf-8")
    if output is None and not smoke:
        publish(f"gpu: {part}", f"{markdown(rows)}\n{machine}")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(PARTS)} (default: all, in this order)")
    parser.add_argument("--output", type=Path, help="a folder for the tables; the docs are then left alone")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the most for one part (default: %(default)s)")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on CPU if need be; the docs are left alone")
    parser.add_argument("--until", type=float, help=argparse.SUPPRESS)  # It marks a part's own process.
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if args.until is not None:
        measure(args.parts[0], args.smoke, args.until, args.output)
        return 0

    flags, failed = ["--smoke"] * args.smoke, False
    if args.output is not None:
        args.output.mkdir(parents=True, exist_ok=True)
        flags += ["--output", str(args.output.resolve())]
    for part in args.parts or PARTS:
        deadline = time.monotonic() + args.seconds - GRACE_SECONDS - 1
        own_process = [sys.executable, "-m", "benchmarks.gpu", part, *flags, "--until", str(deadline - SPARE_SECONDS)]
        status = run_until(deadline, [Command(own_process)])
        if status is None:
            print(f"The part {part!r} was stopped, to end within {args.seconds:g} s. Its rows are above.", flush=True)
        failed |= status != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
