"""What has happened in a run, besides its steps: resumes, changes of the budget, and sites that came or went."""

from typing import Any, NamedTuple

from lowrank_core.metrics import Metrics

RESUME, BUDGET, SITES = "Resume", "Change of budget", "Site came or went"


class Event(NamedTuple):
    step: int
    kind: str
    text: str


def run_step(row: dict[str, Any]) -> int:
    """A site that is slow, or came late, has taken fewer steps than the run."""
    return row["run_step"] if type(row.get("run_step")) is int else row["step"]


def budgets(metrics: Metrics) -> dict[int, float]:
    """Return the budget after each step at which it was set."""
    written = [row["budgets"] for row in metrics.rows if isinstance(row.get("budgets"), dict)]
    last = written[-1] if written else {}
    return {int(step): bits for step, bits in last.items() if step.isdecimal() and type(bits) in (int, float)}


def events(metrics: Metrics) -> list[Event]:
    run_steps = {row["step"]: run_step(row) for row in metrics.rows}
    found = [Event(run_steps.get(step, step), RESUME, "Resumed from a checkpoint") for step in metrics.resumes]
    found += [
        Event(step, BUDGET, f"The budget became {bits:g} bits") for step, bits in budgets(metrics).items() if step
    ]
    before: set[str] | None = None
    for row in (row for row in metrics.rows if isinstance(row.get("site_names"), list)):
        now = set(map(str, row["site_names"]))
        for names, verb in ((now - (before or set()), "came" if before else "began"), ((before or now) - now, "went")):
            if names:
                found.append(Event(run_step(row), SITES, f"{', '.join(sorted(names))} {verb}"))
        before = now
    return sorted(found)
