"""Measures a script's steps from outside: their time, tokens and loss. With the `metrics` setting, it writes them."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import metrics
from .comm.collectives import world_rank, world_size
from .engine.engine import Engine
from .layout.shard import Layout
from .layout.tokens import TokenCount
from .links.gauge import Reading
from .log import logger
from .settings import Settings
from .stats import Pace, Stats

TOTALS = ("seconds", "tokens", "waiting_seconds")


class Meter:
    def __init__(self, destination: str | None) -> None:
        self._file = metrics.claim(Path(destination)) if destination and world_rank() == 0 else None
        self._tokens = TokenCount()
        self._began, self._is_in_step = time.perf_counter(), False
        self._losses: list[Tensor] = []
        self._step: int | None = None
        """The step of the file's last row."""
        self._totals = dict.fromkeys(TOTALS, 0.0)
        """These are the file's, which go on across resumes."""
        self._sums: Counter[str] = Counter()
        self._sums_when_asked: dict[str, Counter[str]] = {}
        self._written: dict[str, Any] = {}

    def watch(self, model: nn.Module, layout: Layout) -> None:
        layout.patches.before_forward(model, self._before_forward, with_kwargs=True)
        if self._file:
            layout.patches.around(torch.autograd, "backward")(self._backward)

    def take_loss(self, loss_scale: float) -> float | None:
        """The sum of what this rank has called `backward` on. Ask just after the step has waited for the device."""
        losses, self._losses = self._losses, []
        return float(torch.stack(losses).sum()) / loss_scale if losses else None

    def step_begins(self, stats: Stats) -> None:
        """Call it before the step's bytes are counted."""
        self._bytes_before = _bytes_of(stats)

    def step_ended(self, engine: Engine, loss: float | None, lr: float | Tensor) -> None:
        now, stats = time.perf_counter(), engine.stats
        tokens = self._tokens.take() * world_size() // engine.layout.tensor_parallel
        stats.last_step = pace = Pace(now - self._began, tokens, engine.link.waits.take())
        self._began, self._is_in_step = now, False
        self._add_up(engine, pace)
        step = stats.steps + stats.skipped_steps
        figures = world_rank(), step, pace.seconds, pace.waiting_seconds, stats.grad_norm
        logger.debug("Rank %d took step %d in %.3f s, and waited %.3f s for other nodes. The norm was %.4g.", *figures)
        if self._file is None:
            return
        if self._step != step - 1:
            self._start(engine, step - 1)
        self._step = step
        self._totals = {name: total + getattr(pace, name) for name, total in self._totals.items()}
        row = {"step": step, "loss": loss, "lr": float(lr), "tokens_per_second": pace.tokens_per_second}
        row |= self._totals | self.row(stats, with_captured=step % metrics.CAPTURED_EVERY == 0)
        self._write(metrics.append_metrics, row)

    def logs(self, stats: Stats, reader: str) -> dict[str, float]:
        """Return figures for a training log. Most are of the steps since this `reader` last asked."""
        since = self._since(reader)
        logs = {"bytes_saved": stats.dense_bytes - stats.bytes_sent, "grad_norm": stats.grad_norm, "sites": stats.sites}
        logs |= {"waiting_seconds": since["waiting_seconds"], **_link_figures(since)}
        if since["tokens"]:
            logs["tokens_per_second"] = since["tokens"] / since["seconds"]
        if since["bytes_sent"]:
            logs["saving"] = since["dense_bytes"] / since["bytes_sent"]
        if stats.captured:
            logs["captured"] = sum(stats.captured.values()) / len(stats.captured)
        return {f"lowrank_{name}": value for name, value in logs.items()}

    def row(self, stats: Stats, with_captured: bool, reader: str = "metrics") -> dict[str, Any]:
        """Return what the optimizer knows of a row of metrics. What seldom changes is given only when it has."""
        written = self._written.setdefault(reader, {})
        row = metrics.from_stats(stats, with_captured) | _link_figures(self._since(reader))
        seldom = {"budgets": dict(stats.budgets), "site_names": stats.site_names}
        news = {name: value for name, value in seldom.items() if value and value != written.get(name)}
        written |= news
        return row | news

    def _add_up(self, engine: Engine, pace: Pace) -> None:
        gauge = engine.link.gauge
        added = {name: size - self._bytes_before[name] for name, size in _bytes_of(engine.stats).items()}
        sent, plan = added["bytes_sent"] - added["gathers"], engine.plan
        gauge.end_step(pace.seconds, pace.waiting_seconds, sent, is_in_background=bool(engine.settings.local_steps))
        self._sums.update(added | pace._asdict() | {"steps": 1, "bits": plan.planned_bits})
        if gauge.agreed is not None:
            self._sums.update(gauge.agreed._asdict())

    def _since(self, reader: str) -> Counter[str]:
        before, self._sums_when_asked[reader] = self._sums_when_asked.get(reader, Counter()), self._sums.copy()
        return self._sums - before

    def add_validation_loss(self, loss: float) -> None:
        if self._step is not None:
            self._write(metrics.append_metrics, {"step": self._step, "valid_loss": loss})

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        self._tokens.add(args, kwargs)
        if not self._is_in_step:
            self._began, self._is_in_step = time.perf_counter(), True

    def _backward(
        self, stock: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Activation checkpointing calls it too, but with gradients."""
        if isinstance(tensors, Tensor) and tensors.numel() == 1 and grad_tensors is None:
            self._losses.append(tensors.detach().float().reshape(()))
        stock(tensors, grad_tensors, *args, **kwargs)

    def _start(self, engine: Engine, step: int) -> None:
        """The run begins, or was resumed. Its totals go on from those in the file."""
        facts = {"optimizer": "lowrank", "backend": engine.layout.name, "workers": world_size()}
        facts |= {"nodes": engine.layout.topology.nodes, "ranks": engine.plan.ranks}
        defaults = asdict(Settings())
        facts["settings"] = {key: value for key, value in asdict(engine.settings).items() if value != defaults[key]}
        self._written.pop("metrics", None)

        def start(file: Path) -> None:
            metrics.start_metrics(file, step, facts)
            last = (metrics.read_metrics(file).rows or [{}])[-1]
            self._totals = {name: last.get(name) or 0 for name in TOTALS}

        self._write(start)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        """A full disk must not stop one rank alone."""
        try:
            if self._file is not None:
                write(self._file, *arguments)
        except OSError as error:
            warnings.warn(f"{self._file} cannot be written ({error.strerror}). Training goes on.", stacklevel=1)


def _bytes_of(stats: Stats) -> dict[str, float]:
    return {"bytes_sent": stats.bytes_sent, "dense_bytes": stats.dense_bytes, "gathers": stats.bytes_by_kind["gathers"]}


def _link_figures(sums: Counter[str]) -> dict[str, float]:
    reading = Reading(*(sums[name] for name in Reading._fields))
    figures = {"bits": sums["bits"] / sums["steps"]} if sums["steps"] else {}
    figures |= {"link_mbits": 8e-6 * reading.rate, "link_headroom": reading.headroom}
    return {name: float(f"{value:.4g}") for name, value in figures.items() if math.isfinite(value)}
